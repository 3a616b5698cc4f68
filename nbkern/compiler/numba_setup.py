"""Makes numba-cuda compile with no GPU and with any NumPy, and leaves both as they were."""

import dis
import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.interpreter import Interpreter
from numba.cuda.descriptor import cuda_target


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    missing = object()
    before = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is missing else setattr(owner, name, before)


_used_in_binop = Interpreter._var_used_in_binop


@functools.lru_cache(16)
def _stored_from_copies(code: CodeType) -> set[str]:
    pairs = itertools.pairwise(it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG")
    stores = (store.argval for copy, store in pairs if copy.opname == "COPY" and "STORE_FAST" in store.opname)
    return {name[0] if isinstance(name, tuple) else name for name in stores}  # Python 3.13 joins two instructions


def _keeps_temporary(interpreter: Any, variable: str, expression: Any) -> bool:
    """Unless this holds, Numba drops the temporary that a variable is assigned from. After `:=`, it is still used."""
    copied = _stored_from_copies(interpreter.func_id.code)
    return variable.partition(".")[0] in copied or _used_in_binop(interpreter, variable, expression)


@contextmanager
def numba_targeting(capability: tuple[int, int]) -> Iterator[None]:
    real_device, thread = dispatcher.get_current_device, threading.get_ident()

    def current_device() -> Any:  # numba-cuda asks for it whenever it compiles an overload
        return SimpleNamespace(compute_capability=capability) if threading.get_ident() == thread else real_device()

    with (
        global_compiler_lock,
        _replaced(dispatcher, "get_current_device", current_device),
        _replaced(Interpreter, "_var_used_in_binop", _keeps_temporary),
    ):
        load_numba()
        yield


def load_numba() -> None:
    """Makes numba-cuda import its typing and lowering now. Plain `@cuda.jit` kernels gain from that too."""
    with global_compiler_lock, ExitStack() as stack:
        if "row_stack" not in vars(np):  # gone in NumPy 2.5, but numba-cuda's array support names it on import
            stack.enter_context(_replaced(np, "row_stack", np.vstack))
        cuda_target.typing_context.refresh()
        cuda_target.target_context.refresh()
