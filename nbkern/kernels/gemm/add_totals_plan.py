"""The plan of the kernel that adds up each column's partial sums."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.plan.block import BlockPlan, ScratchPlan
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.tiles import Slab


@dataclass(frozen=True)
class AddTotals:
    dtype: DType

    VEC = 4
    COLUMNS = 32  # of a block
    MEMBERS = 32  # threads that share a column

    @property
    def block(self) -> BlockPlan:
        sums = ScratchPlan("sums", Slab(self.MEMBERS * self.COLUMNS, float32), 1)
        return replace(BlockPlan.uniform(sums.tile.length // self.VEC, resident_blocks=4), scratch=(sums,))
