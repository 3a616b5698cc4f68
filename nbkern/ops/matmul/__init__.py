"""`nbkern.matmul`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.call import Operation, run
from nbkern.ops.matmul.config import GemmConfig
from nbkern.ops.matmul.panels import matmul_axes
from nbkern.ops.matmul.planner import plan_matmul

_MATMUL = Operation("matmul", ("a", "b"), plan_matmul, matmul_axes)


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """The matrix product `a @ b`, with the shapes, broadcasting and type promotion of `numpy.matmul`.

    Args:
        a, b: NumPy, PyTorch, CuPy, Numba, DLPack or nbkern arrays, or lists, in any layout.
        out: An array of the result's shape to fill and return. It may be strided, or overlap an input.
        dtype: The result's type. Operands are never narrowed to it, and a wider one receives the wide sum.
        tf32: Whether float32 operands may be rounded to TF32, for the tensor cores.
        config: Overrides parts of the kernel's configuration; `explain` shows what is chosen otherwise.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        `out`, or a new C-contiguous array of the same kind as the operands.
    """
    return run(_MATMUL, (a, b), out, (dtype, tf32, config), stream)
