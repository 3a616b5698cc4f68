"""A matrix as it lies in memory."""

from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.tile.experimental import GlobalTiles, StridedAccess, StridedArray


def dense_loader(plan: Gemm, side: Side) -> GlobalTiles | StridedArray:
    if isinstance(plan, HopperGemm):
        return GlobalTiles.describe(plan.access(side))
    return StridedArray.describe(StridedAccess(plan.load(side).source_dtype))
