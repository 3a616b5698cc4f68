"""The plans of the deformable attention kernels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from nbkern.plan.block import WARP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, int32, sum_dtype
from nbkern.plan.tiles import Slab

LISTED_LEVELS = 8  # whose sizes fit in a kernel's parameters
ROUND = 4  # points, at most; each of so many lanes locates one, for them all
SQUARE_ROWS = 16  # of the queries that share a window


@dataclass(frozen=True)
class Sampling:
    """A team of `lanes` threads serves one head of one query. Each thread has vectors of `vec` channels."""

    dtype: DType
    location_dtype: DType
    weight_dtype: DType
    vec: int
    lanes: int
    is_ragged: bool  # the levels differ in their numbers of points
    round: int = field(default=ROUND, kw_only=True)  # only `Gather` takes fewer
    vectors: int = field(default=1, kw_only=True)  # of each thread; only `Gather` takes two

    @property
    def sum_dtype(self) -> DType:
        return sum_dtype(self.dtype)

    @property
    def channels(self) -> int:
        """That a team takes at a time."""
        return self.vectors * self.vec * self.lanes

    @property
    def teams(self) -> int:
        """That a block has at work at a time."""
        return self.block.roles[0].warps * WARP // self.lanes

    @property
    def block(self) -> BlockPlan:
        raise NotImplementedError


@dataclass(frozen=True)
class Gather(Sampling):
    @property
    def block(self) -> BlockPlan:
        """16-bit values want registers to be widened in, and float32 ones more warps."""
        if self.vectors > 1:
            return BlockPlan.uniform(128, 5)
        return BlockPlan.uniform(*{16: (128, 7), 32: (64, 18), 64: (128, 6)}[self.dtype.bits])


@dataclass(frozen=True)
class Windowed(Sampling):
    stages: int

    WARPS = 31  # with the producer, all that a block can have

    @property
    def window_pixels(self) -> int:
        """What the windows leave of the SM's memory is the cache of the samples that they miss."""
        return min(1200, 3400 // self.stages)

    @property
    def block(self) -> BlockPlan:
        slabs = ("pixels", Slab(self.window_pixels * self.channels, self.dtype)), ("window", Slab(4, int32))
        roles = RolePlan("consumer", self.WARPS), RolePlan("producer", 1)
        return BlockPlan(roles, (PipelinePlan("windows", self.stages, slabs, self.WARPS),), overlaps_previous=True)


@dataclass(frozen=True)
class Backward(Sampling):
    @property
    def held(self) -> Slab:
        """For the end of the values' gradient."""
        return Slab(48 * 1024 // self.sum_dtype.itemsize, self.sum_dtype)

    @property
    def block(self) -> BlockPlan:
        resident = 1 if self.dtype.bits == 64 else 2
        return replace(BlockPlan.uniform(256, resident), scratch=(ScratchPlan("held", self.held, 1),))
