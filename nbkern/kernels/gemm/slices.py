"""Cuts float32 matrices into bfloat16 slices, with K contiguous whichever way they lie."""

from numba import cuda

from nbkern.kernels.gemm.slices_plan import SCALE, SLICES, STEP, Slice
from nbkern.kernels.indexed import IndexedArray
from nbkern.tile import bfloat16, float32
from nbkern.tile.experimental import (
    BATCH_AXES,
    BlockPlan,
    Divisor,
    Kernel,
    PlannedBlock,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    elements,
    unravel,
)

TERMS, LINES = Slice.TERMS, Slice.LINES


def _cut(source: StridedMatrix, target: StridedMatrix, vec: int) -> None:
    """Each slice is what the earlier ones leave, rounded to nearest. A number that overflows leaves a NaN."""
    rests = [SCALE * value for term in range(0, TERMS, vec) for value in source.load_run(0, term, vec)]
    for place in range(SLICES):
        words = elements.pack(tuple(rests), bfloat16)
        target.store_words(0, place * STEP, words)
        rests = [rest - taken for rest, taken in zip(rests, elements.unpack(words, bfloat16, TERMS), strict=True)]


def build(plan: Slice) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(Slice.THREADS, resident_blocks=4))
    vec, sharers = Slice.VEC if plan.vectorized else 1, STEP // TERMS

    def cut_slices(source: IndexedArray, target: StridedArray, tiles: tuple[Divisor, ...]) -> None:
        block.enter()
        place = unravel(cuda.blockIdx.x, tiles)
        line, term = place[1] * LINES + cuda.threadIdx.x // sharers, cuda.threadIdx.x % sharers * TERMS
        lines, first = source[place[2:]], place[0] * STEP
        own = lines.row_at(lines.index(line)).moved(0, first + term)
        _cut(own, target[place[2:]].moved(line, SLICES * first + term), vec)

    source, target = IndexedArray.describe(StridedAccess(float32)), StridedArray.describe(StridedAccess(bfloat16))
    return Kernel(
        cut_slices, block.plan, {"source": source, "target": target, "tiles": (Divisor(),) * (BATCH_AXES + 1)}
    )
