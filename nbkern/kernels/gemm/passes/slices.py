"""Cuts float32 matrices into bfloat16 slices, with K contiguous whichever way they lie."""

from collections.abc import Iterator, Sequence

from numba import cuda

from nbkern.kernels.gemm.plan.slices import SCALE, SLICES, STEP, Slice
from nbkern.tile import bfloat16, float32
from nbkern.tile.experimental import (
    BATCH_AXES,
    BlockPlan,
    Divisor,
    Kernel,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    elements,
    unravel,
)

TERMS, LINES = Slice.TERMS, Slice.LINES


def cut(values: Sequence[Scalar]) -> Iterator[tuple[Scalar, ...]]:
    """Each slice, in pairs, is what the earlier ones leave, rounded to nearest. An overflow leaves a NaN."""
    rests = [SCALE * value for value in values]
    for _ in range(SLICES):
        yield (words := elements.pack(tuple(rests), bfloat16))
        rests = [rest - taken for rest, taken in zip(rests, elements.unpack(words, bfloat16, len(rests)), strict=True)]


def _cut(source: StridedMatrix, target: StridedMatrix, vec: int) -> None:
    values = [value for term in range(0, TERMS, vec) for value in source.load_run(0, term, vec)]
    for place, words in enumerate(cut(values)):
        target.store_words(0, place * STEP, words)


def build(plan: Slice) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(Slice.THREADS, resident_blocks=4))
    vec, sharers = Slice.VEC if plan.vectorized else 1, STEP // TERMS

    def cut_slices(source: StridedArray, target: StridedArray, tiles: tuple[Divisor, ...]) -> None:
        block.enter()
        place = unravel(cuda.blockIdx.x, tiles)
        line, term = place[1] * LINES + cuda.threadIdx.x // sharers, cuda.threadIdx.x % sharers * TERMS
        batch, first = place[2:], place[0] * STEP
        _cut(source[batch].moved(line, first + term), target[batch].moved(line, SLICES * first + term), vec)

    source, target = (StridedArray.describe(StridedAccess(dtype)) for dtype in (float32, bfloat16))
    return Kernel(
        cut_slices, block.plan, {"source": source, "target": target, "tiles": (Divisor(),) * (BATCH_AXES + 1)}
    )
