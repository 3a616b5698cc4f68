"""Copies rows of pixels with few channels, with zeros around each row and after each pixel. A thread makes a chunk."""

from numba import cuda

from nbkern.kernels.repack.plan import THREADS, PaddedRows
from nbkern.tile import int32, select
from nbkern.tile.experimental import (
    BATCH_AXES,
    CHUNK,
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    unravel,
)


def build(plan: PaddedRows) -> Kernel:
    block, vec = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=6)), CHUNK // plan.dtype.itemsize

    def make(source: StridedArray, target: StridedArray, before: Scalar, place: tuple[Scalar, ...]) -> None:
        first, row = place[0] * vec, source[place[1:]]
        places = (((first + at) // plan.pitch, (first + at) % plan.pitch) for at in range(vec))
        values = (row.load(select(pixel < before, row.rows, pixel - before), channel) for pixel, channel in places)
        target[place[1:]].with_adjacent_columns().store_run(0, first, tuple(values))

    def pad_rows(
        source: StridedArray, target: StridedArray, before: int, order: tuple[Divisor, ...], count: int
    ) -> None:
        block.enter()
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index < count:
            make(source, target, before, unravel(index, order))

    arrays = {"source": StridedArray.describe(plan.source), "target": StridedArray.describe(StridedAccess(plan.dtype))}
    sizes = {"before": Parameter(int32), "order": (Divisor(),) * BATCH_AXES}
    return Kernel(pad_rows, block.plan, arrays | sizes | {"count": Parameter(int32)})
