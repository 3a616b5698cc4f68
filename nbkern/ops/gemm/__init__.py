"""`nbkern.matmul`, and the planning that every product shares."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.functions.marked import as_returned, bind, with_operands
from nbkern.ops.functions.roles import EPILOGUE, PROLOGUE
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.panels import matmul_axes
from nbkern.ops.gemm.planner import ProductKeywords, plan_matmul
from nbkern.ops.on_dask import DaskArrayError, lazy

_MATMUL = Operation("matmul", ("a", "b"), plan_matmul, ProductKeywords, matmul_axes, takes_packed=("b",))
_FUSED = replace(_MATMUL, planner=with_operands(plan_matmul), axes=None)  # not cut into panels


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    epilogue: Any = None,
    prologue: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """The matrix product `a @ b`, with the shapes, broadcasting and type promotion of `numpy.matmul`.

    Args:
        a, b: NumPy, PyTorch, CuPy, Numba, DLPack or nbkern arrays, or lists, in any layout. Dask's give a lazy result.
        out: An array of the result's shape to fill and return. It may be strided, or overlap an input.
        epilogue: An `@nbkern.epilogue` function, called with its operands. It runs on each unrounded sum.
        prologue: The same for an `@nbkern.prologue` function, which runs on each element of `a`.
        dtype: The result's type. Operands are never narrowed to it, and a wider one receives the wide sum.
        tf32: Whether float32 operands may be rounded to TF32, for the tensor cores.
        config: Overrides parts of the kernel's configuration; `explain` shows what is chosen otherwise.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        `out`, or a new C-contiguous array of the same kind as the operands; a tuple if the epilogue returns one.
    """
    try:
        if epilogue is None and prologue is None:
            return run(_MATMUL, (a, b), out, (dtype, tf32, config), stream)
        (after, operands), (before, more) = bind(epilogue, EPILOGUE), bind(prologue, PROLOGUE)
        settings = dtype, tf32, config, after, before
        return as_returned(run(_FUSED, (a, b), out, settings, stream, None, {**operands, **more}), after)
    except DaskArrayError:
        pass
    return lazy().matmul(a, b, out, epilogue, prologue, dtype, tf32, config, stream)
