"""The one way to tell that something which a user's code reads has changed.

A guard compares one identity for a number, tuple, function or attribute; all the items of a list, set or dictionary, or
only the one that a constant key names; every attribute of an object that the code may compare or print; and the bytes
of a NumPy table. The cache runs the guards too, before it trusts a key and after it compiles.
"""

from __future__ import annotations

import types
import uuid
from typing import Any

from nbkern.errors import CompileError
from nbkern.launch.cache.fingerprint import Walk, fingerprint

_first_seen: dict[Any, tuple[str | None, Walk]] = {}  # of the functions that Numba compiles once, and never lets go


class Snapshot:
    """A value, and all that its code can read, as they are now. Taking one costs a millisecond; asking it, far less."""

    def __init__(self, value: Any, entry: types.FunctionType | None = None) -> None:
        """`entry` is a function that is given all its arguments, so that its defaults are no constants."""
        walk = Walk(entry)
        self.fingerprint = walk.run(value)  # the same in every process, or None
        if walk.is_cut_short:  # perhaps only behind a cache, whose entries tell enough
            walk = Walk(entry, trusts_caches=True)
            self.fingerprint = walk.run(value)
        self.version = self.fingerprint or uuid.uuid4().hex
        self.functions, self.variables = walk.functions, walk.variables  # those that its code names
        self.unguarded = walk.unguarded  # in words, something that it reads and `holds` cannot vouch for
        self.holds, self.held_while_compiling = walk.guards.hold, walk.guards.hold_but_for_growth
        for function in walk.compiled_once:
            _refuse_if_changed(function)


def _refuse_if_changed(function: Any) -> None:
    if function not in _first_seen:
        walk = Walk()
        _first_seen[function] = walk.run(function), walk
    digest, walk = _first_seen[function]
    if not walk.guards.hold() and (digest is None or digest != fingerprint(function)):
        raise CompileError(
            f"Something that {function.__name__} reads has changed, but Numba compiles an njit or overloaded function "
            "only once. Define it again, or make it a plain function or a @cuda.jit(device=True) one."
        )
