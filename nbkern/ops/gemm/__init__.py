"""`nbkern.matmul`, and the planning that every product shares.

`planner` checks a call and makes a `problem` of its `operands/` and `batches`. `dispatch` decides what is fused,
`choice` ranks the `variants` by `cost`, and `tiled`, `dots` or `gemv` plans the launches.
"""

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

    Batch axes broadcast, an operand may be a vector, sizes may be zero, and integers wrap. See `docs/matmul.md`.

    Args:
        a, b: NumPy, PyTorch, CuPy, Numba, DLPack or nbkern arrays, or lists, in any layout. They are brought to NumPy's
            common type. bfloat16 ranks as float16 does, and the two together give float32. FP8 needs
            `nbkern.scaled_matmul`. Dask arrays give a lazy result.
        out: An array to fill and return. It may be strided, or overlap an input. Unlike in NumPy, it must have exactly
            the result's shape.
        epilogue: An `nbkern.epilogue` function, called with its operands. It runs on each unrounded sum.
        prologue: The same for an `nbkern.prologue` function, which runs on each element of `a`.
        dtype: The result's type, by default that of `out` or else the common type. Operands are never narrowed to it,
            and a wider one receives the wide sum: int8 operands with `dtype=np.int32` do not wrap at 8 bits, and bools
            give counts. A type of a lower kind, such as an integer for floats, raises `TypeError`.
        tf32: Whether float32 operands may be rounded to TF32, which has 10 bits of mantissa.
        config: An `nbkern.GemmConfig` that overrides the choice of kernel.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        `out`, or a new C-contiguous array of the same kind as the operands. A tuple, if the epilogue returns one.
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
