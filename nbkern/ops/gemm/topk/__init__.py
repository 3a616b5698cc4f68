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
    """Each row's k best of the unrounded `epilogue(a @ b + bias)`, without storing the product.

    The best comes first, and ties go to the lower index. NaN counts as the largest. The two zeros are equal, and both
    come back as 0.0.

    Args:
        a, b: As for `nbkern.matmul`, but `b` cannot be a vector. The product must be real and floating.
        k: From 1 to 128, and no more than `b` has columns. A new k compiles no kernel of its own.
        bias: Broadcasts to `a @ b`. An infinity of the right sign sends a column to the end.
        epilogue: An `nbkern.epilogue` function with one result, which is not reduced. It may run more than once on a
            sum.
        largest: Whether the largest are the best. Otherwise the smallest are.
        softmax: Whether each row's k values are then normalized among themselves. The indices do not change.
        out: An array to fill with the values.
        tf32, stream: As for `nbkern.matmul`.

    Returns:
        `(values, indices)`, each (..., M, k). The values are float32, or float64 for a float64 product, and the indices
        int32.
    """
    own, operands = bind(epilogue, EPILOGUE)
    settings = k, largest, softmax, tf32, biased, own
    try:
        return run(_TOPK, (a, b), out, settings, stream, None, {"bias": bias, **operands})
    except DaskArrayError:
        pass
    return lazy().gemm_topk(a, b, k, bias, epilogue, largest, softmax, out, tf32, stream)
