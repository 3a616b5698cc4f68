"""The loaders of a product's operands: a file for each kind, with a function that gives the kernel's parameter."""

from typing import Any

from nbkern.kernels.gemm.operands.dense import dense_loader
from nbkern.kernels.gemm.operands.gathered import gathered_loader
from nbkern.kernels.gemm.operands.paired import paired_loader
from nbkern.kernels.gemm.plan import SIDES, Gemm
from nbkern.tile.experimental import Place

_LOADERS = {"dense": dense_loader, "gathered": gathered_loader, "paired": paired_loader}


def operand_parameters(plan: Gemm) -> dict[str, Any]:
    return {side: _LOADERS[plan.load(side).kind](plan, side) for side in SIDES}


def source_for(operand: Any, place: Place) -> Any:
    """What one task loads its tiles from: the parameter itself, unless that works something out for each task."""
    return operand.source_for(place) if hasattr(operand, "source_for") else operand
