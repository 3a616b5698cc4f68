"""Makes numba-cuda compile with no GPU and with any NumPy, and leaves both as they were."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock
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


@contextmanager
def numba_targeting(capability: tuple[int, int]) -> Iterator[None]:
    real_device, thread = dispatcher.get_current_device, threading.get_ident()

    def current_device() -> Any:  # numba-cuda asks for it whenever it compiles an overload
        return SimpleNamespace(compute_capability=capability) if threading.get_ident() == thread else real_device()

    with global_compiler_lock, _replaced(dispatcher, "get_current_device", current_device):
        load_numba()
        yield


def load_numba() -> None:
    """Makes numba-cuda import its typing and lowering now. Plain `@cuda.jit` kernels gain from that too."""
    with global_compiler_lock, ExitStack() as stack:
        if "row_stack" not in vars(np):  # gone in NumPy 2.5, but numba-cuda's array support names it on import
            stack.enter_context(_replaced(np, "row_stack", np.vstack))
        cuda_target.typing_context.refresh()
        cuda_target.target_context.refresh()
