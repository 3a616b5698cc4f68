"""A weight times a few vectors. A block's warps share out its rows and K, and then add their sums in order.

It deals the rows evenly to the SMs, where a tile would leave most of them idle or split K into a second launch. It
starts to load the weight while the previous kernel runs, but only one step: more would delay the small kernels before
it by more than it saves.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.gemv.norm import Norm, normalized, prefetch_norm
from nbkern.kernels.gemm.gemv.plan import LINE, Gemv
from nbkern.kernels.gemm.gemv.ring import WarpRing, Weights
from nbkern.kernels.gemm.gemv.sums import Sums, load_terms, total
from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.results import Results
from nbkern.tile import (
    block_index,
    convert,
    float32,
    int32,
    lane_index,
    minimum,
    sync_block,
    thread_index,
    unrolled,
    warp_index,
)
from nbkern.tile.experimental import (
    BATCH_AXES,
    WARP,
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
)

_NO_BATCH = (0,) * BATCH_AXES
_SECTOR_TERMS = 16


@dataclass(frozen=True)
class Deal:
    """A kernel parameter. Each block takes so many lines, and the first few one more."""

    lines: Scalar = Parameter(int32)
    longer: Scalar = Parameter(int32)

    def first_row(self, block: Scalar) -> Scalar:
        return (block * self.lines + minimum(block, self.longer)) * LINE


def build(plan: Gemv) -> Kernel:
    block = PlannedBlock(plan.block)
    rings, band_rows, stages = block.scratch("ring"), plan.tiling.rows, plan.stages
    is_dense = plan.packing is None
    head_start = stages if plan.norm else 1  # further steps would hold up `x`, unless they have a norm to hide

    def gemv(
        weights: Weights, vectors: StridedArray, norm: Norm | None, results: Results, deal: Deal, shares: Divisor
    ) -> None:
        band, share = shares.divide(warp_index())
        place, x = Place(_NO_BATCH, deal.first_row(block_index()) + band * band_rows, 0), vectors[_NO_BATCH]
        rows = minimum(deal.first_row(block_index() + 1), weights.rows) - place.row
        step, apart = share if rows > 0 else weights.steps, shares.value
        ring = WarpRing(weights, rings[warp_index()], place.row, rows, convert(0, int32))
        prefetch_vectors(plan, x)
        prefetch_norm(norm)
        if is_dense:  # the previous kernel may be writing it, while a packed weight is complete before its first use
            ring.prefetch(step)
            block.enter()
        for ahead in unrolled(head_start):
            ring = ring.load(step + ahead * apart)
        block.enter()
        source = normalized(norm, x)
        sums, terms = Sums.zeros(plan), load_terms(plan, source, step)
        for ahead in unrolled(stages - head_start):
            ring = ring.load(step + (head_start + ahead) * apart)
        prefetch_operands(results, place)
        while step < weights.steps:
            sums = sums.plus(ring.wait(), terms)
            terms = load_terms(plan, source, step + apart)
            ring, step = ring.load(step + stages * apart), step + apart
        sums.lay_out(ring.close())
        sync_block()
        index = share * WARP + lane_index()
        while index < vectors.rows * band_rows and index % band_rows < rows:
            results.write(total(plan, rings, band * apart, apart, index % band_rows, index // band_rows), place)
            index += apart * WARP

    stored = plan.epilogue.stored_dtypes if plan.epilogue else (plan.result_dtype,)
    results = direct_results(stored, False, plan.epilogue, plan.tiling, float32)
    arrays = {"weights": Weights.describe(plan), "vectors": StridedArray.describe(StridedAccess(plan.dtype))}
    return Kernel(
        gemv,
        block.plan,
        {**arrays, "norm": Norm.describe(plan), "results": results, "deal": Deal(), "shares": Divisor()},
    )


def prefetch_vectors(plan: Gemv, x: StridedMatrix) -> None:
    """Into L2, a sector for each of the grid's threads."""
    row, part = block_index() % plan.columns, block_index() // plan.columns
    x.prefetch(row, minimum(part, 1 << 10) * plan.block.threads * _SECTOR_TERMS + thread_index() * _SECTOR_TERMS)


def prefetch_operands(results: Results, place: Place) -> None:
    """The epilogue's, into L1. Nothing would hide their loads at the end."""
    if epilogue := results.epilogue:
        function, rows = epilogue.function, epilogue.tiling.rows
        function.prefetch(place, rows, epilogue.tiling.columns)
        for operand, source in zip(function.plan.operands, function.sources, strict=True):
            if operand and operand.by_row and operand.by_column:
                source[place.batch].prefetch(place.row + lane_index() % 2 * (rows - 1), lane_index() // 2, "L1")
