"""Copies between any two layouts and dtypes. A block takes a tile of one matrix, and a thread a few elements."""

from numba import cuda

from nbkern.kernels.repack.plan import ELEMENTS_PER_THREAD, THREADS, Repack
from nbkern.tile import int32, unrolled
from nbkern.tile.experimental import (
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    PlannedBlock,
    StridedArray,
    numba_type,
    register_dtype,
    unravel,
)


def build(plan: Repack) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=4))
    element = numba_type(register_dtype(plan.source.dtype))

    def repack(
        source: StridedArray,
        target: StridedArray,
        tiles: tuple[Divisor, ...],
        tile: tuple[int, int],
        threads_across: Divisor,
        step: tuple[int, int],
    ) -> None:
        block.enter()
        place = unravel(cuda.blockIdx.x, tiles)
        row, column = threads_across.divide(cuda.threadIdx.x)
        row, column, batch = row + place[1] * tile[0], column + place[0] * tile[1], place[2:]
        values = cuda.local.array(ELEMENTS_PER_THREAD, element)
        reader, writer = source[batch].moved(row, column), target[batch].moved(row, column)
        for i in unrolled(ELEMENTS_PER_THREAD):
            values[i] = reader.load(0, 0)
            reader = reader.moved(step[0], step[1])
        for i in unrolled(ELEMENTS_PER_THREAD):
            writer.store(0, 0, -values[i] if plan.negates else values[i])
            writer = writer.moved(step[0], step[1])

    pair = Parameter(int32), Parameter(int32)
    arrays = {"source": StridedArray.describe(plan.source), "target": StridedArray.describe(plan.target)}
    tiles = (Divisor(),) * (plan.target.batch_axes + 1)
    return Kernel(
        repack, block.plan, {**arrays, "tiles": tiles, "tile": pair, "threads_across": Divisor(), "step": pair}
    )
