"""The plans of the kernels around grouped products."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.plan.block import BlockPlan, ScratchPlan
from nbkern.plan.dtypes import DType, int32
from nbkern.plan.tiles import Slab


@dataclass(frozen=True)
class Clear:
    """Zeroes the rows that a grouped product will not write."""

    THREADS = 512
    WORD = 32  # rows, whose bits share a word
    LONGEST_SPAN = 2**18  # rows that a block can tick off

    @property
    def block(self) -> BlockPlan:
        named = ScratchPlan("named", Slab(self.LONGEST_SPAN // self.WORD, int32), 1)
        return replace(BlockPlan.uniform(self.THREADS, resident_blocks=1), scratch=(named,))


@dataclass(frozen=True)
class Pad:
    sizes: DType
    gather: DType
    scatter: DType

    STEP = 64  # rows; no step of a product is deeper
    WARPS = 8


@dataclass(frozen=True)
class Spread:
    source: DType
    shares: DType | None
    result: DType
    vec: int

    WARPS = 4


@dataclass(frozen=True)
class AddRows:
    dtype: DType
    indices: DType
    vec: int

    THREADS, RESIDENT_BLOCKS = 256, 4
