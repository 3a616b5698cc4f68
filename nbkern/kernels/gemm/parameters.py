"""The parameters of the GEMM kernels."""

from typing import Any

from nbkern.plan.gemm import Gemm, sum_dtype
from nbkern.plan.strided import StridedAccess
from nbkern.tile.schedule import Schedule
from nbkern.tile.strided import StridedArray
from nbkern.tile.writer import Partials


def parameters(plan: Gemm, **arrays: Any) -> dict[str, Any]:
    """The arrays that are not given are reached by their strides."""
    operand, result = (StridedArray.describe(StridedAccess(dtype)) for dtype in (plan.dtype, plan.result_dtype))
    partials = Partials(plan.tiling, sum_dtype(plan.dtype))
    return {"a": operand, "b": operand, "c": result, "partials": partials, "schedule": Schedule(plan.tiling)} | arrays
