"""The plans of the deformable attention kernels."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.block import WARP, BlockPlan, PipelinePlan, RolePlan
from nbkern.plan.dtypes import DType, int32
from nbkern.plan.gemm import sum_dtype
from nbkern.plan.tiles import Slab

LISTED_LEVELS = 8  # whose sizes fit in a kernel's parameters
ROUND = 4  # points; each lane of a quad locates one, for all four


@dataclass(frozen=True)
class Sampling:
    """A team of `lanes` threads serves one head of one query. Each thread has `run` neighbouring channels."""

    dtype: DType
    location_dtype: DType
    weight_dtype: DType
    run: int
    lanes: int

    @property
    def sum_dtype(self) -> DType:
        return sum_dtype(self.dtype)

    @property
    def channels(self) -> int:
        """That a team takes at a time."""
        return self.run * self.lanes

    @property
    def teams(self) -> int:
        """In a tile, which is what a block takes at a time."""
        return self.block.threads // self.lanes

    @property
    def block(self) -> BlockPlan:
        raise NotImplementedError


@dataclass(frozen=True)
class Gather(Sampling):
    threads: int = 256
    resident: int = 4

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(self.threads, self.resident)


@dataclass(frozen=True)
class Windowed(Sampling):
    stages: int
    warps: int = 16
    turns: int = 2  # teams that each thread is part of
    window_pixels: int = 784
    resident: int = 1

    @property
    def teams(self) -> int:
        return self.warps * WARP // self.lanes * self.turns

    @property
    def block(self) -> BlockPlan:
        slabs = ("pixels", Slab(self.window_pixels * self.channels, self.dtype)), ("window", Slab(4, int32))
        roles = RolePlan("consumer", self.warps), RolePlan("producer", 1)
        ring = PipelinePlan("windows", self.stages, slabs, self.warps)
        return BlockPlan(roles, (ring,), resident_blocks=self.resident, overlaps_previous=True)
