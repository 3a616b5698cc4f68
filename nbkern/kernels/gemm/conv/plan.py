"""The plans of the convolutions' own kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from nbkern.plan.block import WARP, BlockPlan, ScratchPlan
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import EpiloguePlan, ProloguePlan
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import Slab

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


@dataclass(frozen=True)
class Edges:
    images: StridedAccess
    filters: StridedAccess
    probe_dtype: DType
    sums: DType
    result_dtype: DType
    epilogue: EpiloguePlan | None

    TILING = Tiling(1, 1, 1)


@dataclass(frozen=True)
class Windowed:
    """A block takes a slab of channels, and a warp 16 of those filters, whose weights stay in its registers."""

    dtype: DType
    taps: tuple[int, int]  # across and along
    rolled: int  # rows of taps that share what is loaded of a line: all, or else 1
    depth: int  # the channels that a warp's filters read: those of one group, or else their own
    weights: Literal["chunks", "pairs", "elements", "diagonal"]  # as they are loaded. The last is for groups of one
    slab: int
    result_dtype: DType
    epilogue: EpiloguePlan | None

    SIDE, VEC = 16, 4  # the pixels and the filters of a warp's product; the filters of a thread
    RUN = SIDE // 2  # adjacent pixels, which ldmatrix reads together
    WIDEST, MOST_PIXELS, MOST_TAPS = 64, 256, 9
    TILING = Tiling(1, VEC, 1)

    @property
    def stages(self) -> int:
        """A second window costs a resident block, and the room in L1 through which wider groups load their weights."""
        return 2 if self.weights == "diagonal" else 1

    @property
    def pitch(self) -> int:
        """From pixel to pixel in shared memory, with which a run's lie in different banks."""
        return self.slab + 8

    @property
    def block(self) -> BlockPlan:
        warps, resident_warps = self.slab // self.SIDE, 16 if self.depth == self.SIDE and self.stages == 1 else 12
        window = ScratchPlan("window", Slab(self.MOST_PIXELS * self.pitch, self.dtype), self.stages)
        return replace(BlockPlan.uniform(warps * WARP, resident_warps // warps), scratch=(window,))


@dataclass(frozen=True)
class Overlaps:
    result_dtype: DType
    vectorized: bool  # the results
    epilogue: EpiloguePlan | None

    VEC = 4
    TILING = Tiling(1, VEC, 1)
