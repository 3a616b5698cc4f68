"""The loaders of a product's operands: a file for each kind, whose `describe` gives the kernel's parameter."""

from typing import Any

from nbkern.kernels.gemm.operands import dense, gathered, paired
from nbkern.kernels.gemm.plan import SIDES, Gemm
from nbkern.tile.experimental import Place

_LOADERS = {"dense": dense.describe, "gathered": gathered.describe, "paired": paired.describe}


def operand_parameters(plan: Gemm) -> dict[str, Any]:
    return {side: _LOADERS[plan.load(side).kind](plan, side) for side in SIDES}


def source_for(operand: Any, place: Place) -> Any:
    """What one task loads its tiles from: the parameter itself, unless that works something out for each task."""
    return operand.source_for(place) if hasattr(operand, "source_for") else operand
