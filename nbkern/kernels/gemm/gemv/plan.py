"""The plan of the kernel that multiplies a weight by a few vectors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import REDUCER_SLAB, WARP, BlockPlan, ScratchPlan
from nbkern.plan.dtypes import DType, bfloat16, float32, uint32
from nbkern.plan.fusion import EpiloguePlan
from nbkern.plan.packing import SCALE_ROWS, Packing
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import CHUNK, Slab

LINE = SCALE_ROWS  # rows that a warp's quads hold together: half of an MMA's, which has as many columns
STEP_CHUNKS = 8  # of a row
STEP_BYTES = STEP_CHUNKS * CHUNK


@dataclass(frozen=True)
class Gemv:
    """A warp takes a band of the weight's rows and a share of K's steps, and has a ring of its own."""

    dtype: DType
    packing: Packing | None
    result_dtype: DType
    epilogue: EpiloguePlan | None
    columns: int  # for the vectors: a multiple of `LINE`
    norm: DType | None = None  # of the weight of an RMSNorm, which the vectors go through first

    NORMALIZED, NORMALIZED_ROWS = 2**14, 4  # the most elements and vectors that then fit
    strips: ClassVar[int] = 2  # of two lines, in a band
    warps: ClassVar[int] = 16
    stages: ClassVar[int] = 2

    @property
    def weights(self) -> int:
        """A gated product has two, whose lines take turns."""
        return self.epilogue.sums if self.epilogue else 1

    @property
    def lines(self) -> int:
        return 2 * self.strips

    @property
    def tiling(self) -> Tiling:
        """Of a band's results, and a step."""
        return Tiling(LINE * self.lines // self.weights, self.columns, STEP_CHUNKS * self.chunk_terms)

    @property
    def chunk_terms(self) -> int:
        return self.packing.chunk_terms if self.packing else CHUNK // self.dtype.itemsize

    @property
    def scales_sums(self) -> bool:
        """In place of the weights, where the four chunks that are multiplied together have one scale."""
        return bool(self.packing and self.packing.span >= 4 * self.chunk_terms)

    @property
    def unit(self) -> int:
        """Of the codes, where the sums are scaled: so large that no `x` overflows a sum before that."""
        return 2**15 if self.scales_sums and self.dtype == bfloat16 else 1

    @property
    def entry_bytes(self) -> int:
        """Of a scale with its zero point."""
        return self.packing.entries * self.packing.scale_dtype.itemsize if self.packing else 0

    @property
    def scale_bytes(self) -> int:
        """Of a line in one step."""
        return LINE * self.entry_bytes * self.tiling.depth // self.packing.span if self.packing else 0

    @property
    def code_bytes(self) -> int:
        """Of a stage, in which the scales follow them."""
        return self.lines * LINE * STEP_BYTES

    @property
    def stage_bytes(self) -> int:
        return round_up(self.code_bytes + self.lines * self.scale_bytes, STEP_BYTES)

    @property
    def pitch(self) -> int:
        """Of a column of a warp's sums, which end up in its ring. The padding spreads its stores over the banks."""
        return LINE * self.lines + 4

    @property
    def block(self) -> BlockPlan:
        rings = ScratchPlan("ring", Slab(self.stages * self.stage_bytes // float32.itemsize, float32), self.warps)
        words = (self.dtype.bytes_of(self.NORMALIZED) + self.NORMALIZED_ROWS * CHUNK) // uint32.itemsize
        of_norm = ScratchPlan("normalized", Slab(words, uint32), 1), ScratchPlan("reducer", REDUCER_SLAB, 1)
        return replace(BlockPlan.uniform(WARP * self.warps, 1), scratch=(rings, *of_norm * bool(self.norm)))
