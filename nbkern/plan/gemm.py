"""The plan of the Hopper GEMM: all that follows from its tile, stages and cluster."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.plan.block import WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import Major, Sharing, Tile, TmaAccess

_SPARE_REGISTERS = 40  # for addresses and counters, beside the sums


@dataclass(frozen=True)
class HopperGemm:
    dtype: DType
    result_dtype: DType
    a_major: Major
    b_major: Major
    tiling: Tiling
    depth: int
    stages: int
    defer: bool = True
    pdl: bool = True

    @property
    def a(self) -> TmaAccess:
        sharing = Sharing(self.tiling.cluster_columns, stride=self.tiling.cluster_rows)
        return TmaAccess(Tile(self.tiling.rows, self.depth, self.dtype, self.a_major), sharing)

    @property
    def b(self) -> TmaAccess:
        return TmaAccess(Tile(self.depth, self.tiling.columns, self.dtype, self.b_major), Sharing(self.tiling.cluster_rows))

    @property
    def c(self) -> TmaAccess:
        """The piece that a warp writes at a time."""
        return TmaAccess(Tile(16, math.gcd(self.tiling.columns, 128 // self.result_dtype.itemsize), self.result_dtype))

    @property
    def warpgroups(self) -> int:
        return 2 if self.tiling.rows % 128 == 0 else 1

    @property
    def sum_registers(self) -> int:
        return self.tiling.rows * self.tiling.columns // (128 * self.warpgroups)

    @property
    def defers_stores(self) -> bool:
        return self.defer and self.sum_registers * (1 + self.result_dtype.itemsize / 4) + _SPARE_REGISTERS <= 232

    @property
    def block(self) -> BlockPlan:
        warps = WARPGROUP * self.warpgroups
        if self.warpgroups == 1:
            roles = RolePlan("consumer", warps), RolePlan("producer", 1)
        else:
            roles = RolePlan("consumer", warps, registers=232), RolePlan("producer", WARPGROUP, registers=40)
        tiles = ("a", self.a.tile), ("b", self.b.tile)
        return BlockPlan(
            roles,
            pipelines=(PipelinePlan("operands", self.stages, tiles, warps, multicast=self.tiling.cluster > 1),),
            scratch=(ScratchPlan("result", self.c.tile, 2 * warps),),
            cluster=self.tiling.cluster,
            overlaps_previous=self.pdl,
        )
