"""The plan of the GEMM for Ampere and later."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.kernels.gemm.plan import Gemm, Promotion
from nbkern.plan.arithmetic import is_power_of_two
from nbkern.plan.block import WARP, BlockPlan, PipelinePlan
from nbkern.plan.tiles import CHUNK


@dataclass(frozen=True)
class AmpereGemm(Gemm):
    vectorized: bool = True

    VEC = 2  # of the result

    def __post_init__(self) -> None:
        tiling = self.tiling
        if not all(is_power_of_two(size) for size in (tiling.rows, tiling.columns, tiling.depth)):
            raise ValueError("a tile's rows, columns and depth must be powers of two")
        super().__post_init__()
        down, across = self.warps
        if tiling.rows < 16 * down or tiling.columns < 16 * across or tiling.depth * self.dtype.itemsize < 64:
            raise ValueError("a tile needs 16 rows and columns for each warp, and 64 bytes of depth")
        if down * across > 8:
            raise ValueError("its sums need more registers than a block has")
        for tile in (self.a_tile, self.b_tile):
            if not tile.bytes // tile.lines <= CHUNK * WARP * down * across <= tile.bytes:
                raise ValueError(f"its {WARP * down * across} threads cannot copy whole lines of {tile} together")

    @property
    def warps(self) -> tuple[int, int]:
        """Down and across the tile: four, or as many as keep each thread's sums within its registers."""
        most = Promotion.MOST_REGISTERS if self.promotion else 128
        rows, columns, down, across = self.tiling.rows, self.tiling.columns, 1, 1
        while down * across < 4 or rows * columns * self.sum_dtype.itemsize > 4 * most * WARP:
            if rows >= columns:
                rows, down = rows // 2, down * 2
            else:
                columns, across = columns // 2, across * 2
        return down, across

    @property
    def block(self) -> BlockPlan:
        warps = math.prod(self.warps)
        ring = PipelinePlan("operands", self.stages, self.stage_tiles, warps, copies="cp.async")
        return BlockPlan.uniform(WARP * warps, 8 // warps, (ring,))
