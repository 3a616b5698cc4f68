"""The plans of the direct kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.plan.block import BlockPlan
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import EpiloguePlan, ProloguePlan
from nbkern.plan.schedule import Tiling

RANK = 3  # of every image; the planner adds the axes that one lacks
THREADS = 128


@dataclass(frozen=True)
class Stencil:
    """What a thread does in one step, for a segment of adjacent pixels of the result."""

    dtype: DType
    groups: int
    inputs: int  # channels of each of those groups
    outputs: int
    width: int = 1  # adjacent taps. Neighbouring pixels share most of theirs, which are loaded once
    stride: int | None = None  # with one tap, it is given at each launch
    prologue: ProloguePlan | None = None

    VEC = 4  # channels
    RESIDENT_BLOCKS = 4
    MOST_WEIGHT_BYTES = 192  # in a thread's registers
    WIDEST, LONGEST_STRIDE = 7, 2

    def along(self, taps: int, stride: int, dilation: int) -> Stencil:
        """With as many of an axis's taps at a time as it can take."""
        most = min(self.WIDEST, self.MOST_WEIGHT_BYTES // (self.inputs * self.written * max(self.dtype.itemsize, 4)))
        width = next((width for width in range(most, stride, -1) if taps % width == 0), None)
        return (
            replace(self, width=width, stride=stride)
            if width and dilation == 1 and stride <= self.LONGEST_STRIDE
            else self
        )

    @property
    def read(self) -> int:
        return self.groups * self.inputs

    @property
    def written(self) -> int:
        return self.groups * self.outputs

    @property
    def pixels(self) -> int:
        return 8 if self.dtype.bits == 16 or (self.dtype.bits == 32 and self.read == 1) else 4

    @property
    def tiling(self) -> Tiling:
        """A thread's segment."""
        return Tiling(self.pixels, self.written, 1)

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(THREADS, self.RESIDENT_BLOCKS // (2 if self.dtype.bits == 64 else 1))


@dataclass(frozen=True)
class Direct:
    stencil: Stencil
    result_dtype: DType
    vectorized: bool  # the results
    epilogue: EpiloguePlan | None
