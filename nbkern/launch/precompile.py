"""`nbkern.precompile`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbkern.launch import cache
from nbkern.launch.cache import Build
from nbkern.runtime.options import overriding


def precompile(function: Callable[..., Any], argument_sets: Iterable[Sequence[Any]]) -> None:
    """Compiles the kernels that `function(*arguments)` needs for each tuple of arguments, on all cores.

    Args:
        function: It really runs, but its nbkern calls launch nothing: new results are zeros, and outputs stay as they
            were. So leave out other work that has an effect, such as an optimizer's step.
        argument_sets: Tuples of arguments.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; write precompile(nbkern.matmul, [(a, b)]).")
    missing: dict[bytes, Build] = {}

    def note(build: Build) -> None:
        if key := cache.key_if_missing(*build):
            missing[key] = build

    with overriding(note_kernel=note):
        for arguments in argument_sets:
            if not isinstance(arguments, tuple | list):
                raise TypeError(
                    f"argument_sets holds a {type(arguments).__name__}; it must hold a tuple of arguments for each "
                    "call, as in precompile(function, [(x,), (y,)])."
                )
            function(*arguments)
    if missing:
        from tqdm import tqdm  # these two are slow to import

        from nbkern.launch.cache.workers import compile_side_by_side

        finished = compile_side_by_side(missing)
        for _ in tqdm(finished, "Compiling", len(missing), unit="kernel", leave=False, disable=None):
            pass
