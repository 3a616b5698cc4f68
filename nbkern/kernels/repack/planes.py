"""Copies planes to channels-last, or back. A thread takes some channels of a pixel, and its neighbours the next."""

from numba import cuda

from nbkern.kernels.repack.plan import THREADS, Planes
from nbkern.tile import int32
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
    elements,
    unravel,
)


def build(plan: Planes) -> Kernel:
    block, vec = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=6)), CHUNK // plan.dtype.itemsize
    starts = range(0, plan.CHUNKS * vec, vec)

    def move(planes: StridedArray, last: StridedArray, index: Scalar, order: tuple[Divisor, ...]) -> None:
        near, run, stretch, *batch = unravel(index, order)
        corner = stretch * order[0].value + near, run * starts.stop
        apart, together = planes[*batch].moved(*corner), last[*batch].with_adjacent_columns().moved(*corner)
        addresses = [[apart.address(0, start + at) for at in range(vec)] for start in starts]
        chunks = list(zip(starts, addresses, (together.contains(0, start) for start in starts), strict=True))
        if plan.reads_planes:
            values = [tuple(elements.load(it, plan.dtype, 1, has)[0] for it in its) for _, its, has in chunks]
            for start, chunk in zip(starts, values, strict=True):
                together.store_run(0, start, chunk)
        else:
            values = [together.load_run(0, start, vec) for start in starts]
            for (_, its, has), chunk in zip(chunks, values, strict=True):
                for address, value in zip(its, chunk, strict=True):
                    elements.store(address, plan.dtype, (value,), has)

    def repack_planes(planes: StridedArray, last: StridedArray, order: tuple[Divisor, ...], count: int) -> None:
        block.enter()
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index < count:
            move(planes, last, index, order)

    array, order = StridedArray.describe(StridedAccess(plan.dtype)), (Divisor(),) * (BATCH_AXES + 2)
    return Kernel(
        repack_planes, block.plan, {"planes": array, "last": array, "order": order, "count": Parameter(int32)}
    )
