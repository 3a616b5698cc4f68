"""A matrix as it lies in memory."""

from typing import Any

from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.tile import float32
from nbkern.tile.experimental import GlobalTiles, StridedAccess, StridedArray


class DenseLoader:
    """Describes an operand's parameters. The other kinds override what differs."""

    parts = 1  # matrices in a tile

    def tiles(self, plan: Gemm, side: Side) -> Any:
        if isinstance(plan, HopperGemm):
            return GlobalTiles.describe(plan.access(side, self.parts))
        return StridedArray.describe(StridedAccess(plan.load(side).source_dtype))

    def scales(self) -> Any:
        return StridedArray.describe(StridedAccess(float32))
