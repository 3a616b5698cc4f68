"""Times a process's first call by phase. benchmarks.overhead runs it in a new interpreter."""

import importlib
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

SIZE = 2048
ALWAYS_IMPORTED = ("numpy", "cuda.pathfinder", "cuda.bindings.driver", "cuda.bindings.nvvm", "cuda.core")
IMPORTED_TO_COMPILE = ("numba", "numba.cuda")


def phases(cache: str) -> dict[str, float]:
    seconds = {}

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start

    with phase("import PyTorch"):
        import torch
    with phase("start CUDA"):
        a, b = (torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        torch.cuda.synchronize()
    with phase("import dependencies"):
        for name in ALWAYS_IMPORTED + (IMPORTED_TO_COMPILE if cache == "empty" else ()):
            importlib.import_module(name)
    with phase("import nbkern"):
        import nbkern
    with phase("call"):
        c = nbkern.matmul(a, b)
        torch.cuda.synchronize()

    if cache == "warm" and "numba" in sys.modules:
        raise SystemExit("The call imported Numba, so it missed the cache.")
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=2**-7, atol=0.01)
    return seconds
