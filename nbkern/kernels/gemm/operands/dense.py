"""A matrix as it lies in memory."""

from typing import Any

from nbkern.kernels.gemm.mma.slicing import slicing_wgmma
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.any_cluster import AnyClusterGemm
from nbkern.kernels.gemm.plan.double import DoubleGemm
from nbkern.kernels.gemm.plan.slicing import SlicingGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.gemm.prologue import Prologue
from nbkern.kernels.indexed import IndexedArray
from nbkern.tile import WarpMma, Wgmma, float32
from nbkern.tile.experimental import (
    DoubleMma,
    FragmentLayout,
    GlobalTiles,
    MulticastTiles,
    StridedAccess,
    StridedArray,
    sum_dtype,
)


class DenseLoader:
    """Describes an operand's parameters. The other kinds override what differs."""

    parts = 1  # matrices in a tile
    wgmma = Wgmma  # that multiplies its tiles
    warp_mma = WarpMma

    def tiles(self, plan: Gemm, side: Side) -> Any:
        if isinstance(plan, HopperGemm):
            tiles = MulticastTiles if isinstance(plan, AnyClusterGemm) else GlobalTiles
            return tiles.describe(plan.access(side, self.parts))
        return StridedArray.describe(StridedAccess(plan.load(side).source_dtype))

    def hopper_mma(self, plan: HopperGemm) -> Any:
        rows, columns = plan.tiling.rows, plan.tiling.columns
        if isinstance(plan, DoubleGemm):
            return DoubleMma(rows, columns, plan.tiling.depth, *plan.warps)
        if isinstance(plan, SlicingGemm):
            return slicing_wgmma(plan)
        return self.wgmma(rows, columns, plan.warpgroups, sum_dtype(plan.dtype))

    def prologue(self, plan: Gemm, layout: FragmentLayout) -> Any:
        """What the tiles of an `a` pass on their way to the tensor cores."""
        return Prologue.describe(plan.a.transform, layout, plan.dtype)

    def repair_source(self, plan: Gemm, side: Side) -> Any:
        return (IndexedArray if side == "a" else StridedArray).describe(StridedAccess(float32))

    def scales(self) -> Any:
        return StridedArray.describe(StridedAccess(float32))
