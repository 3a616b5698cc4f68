"""`nbkern.gemm_topk`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.functions.marked import bind, with_operands
from nbkern.ops.functions.roles import EPILOGUE
from nbkern.ops.gemm.topk.planner import TopkKeywords, plan_topk
from nbkern.ops.layers.functions import biased
from nbkern.ops.on_dask import DaskArrayError, lazy

_TOPK = Operation("gemm_topk", ("a", "b"), with_operands(plan_topk), TopkKeywords)


def gemm_topk(
    a: Any,
    b: Any,
    k: int,
    *,
    bias: Any = None,
    epilogue: Any = None,
    largest: bool = True,
    softmax: bool = False,
    out: Any = None,
    tf32: bool = False,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Each row's k best of the unrounded `epilogue(a @ b + bias)`, in bounded memory.

    The best comes first, ties go to the lower index, and NaN is the largest.

    Args:
        a, b: As for `matmul`, but `b` cannot be a vector. The product must be real and floating.
        k: From 1 to 128, and no more than `b` has columns.
        bias: Broadcasts to `a @ b`.
        epilogue: An `@nbkern.epilogue` function with one result, which is not reduced.
        largest: Whether the largest are the best. Otherwise the smallest are.
        softmax: Whether each row's k values are then normalized among themselves.
        out: An array to fill with the values.
        tf32, stream: As for `matmul`.

    Returns:
        `(values, indices)`, each (..., M, k): float32, or float64 for a float64 product, and int32 columns.
    """
    own, operands = bind(epilogue, EPILOGUE)
    settings = k, largest, softmax, tf32, biased, own
    try:
        return run(_TOPK, (a, b), out, settings, stream, None, {"bias": bias, **operands})
    except DaskArrayError:
        pass
    return lazy().gemm_topk(a, b, k, bias, epilogue, largest, softmax, out, tf32, stream)
