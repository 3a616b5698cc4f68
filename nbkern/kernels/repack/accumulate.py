"""Adds one contiguous array to another, an element a thread."""

from numba import cuda

from nbkern.kernels.repack.plan import THREADS
from nbkern.tile import bool_, convert, int64
from nbkern.tile.experimental import POINTER, BlockPlan, DType, Kernel, Parameter, PlannedBlock, elements


def build(dtype: DType) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=4))

    def add_element(part: int, total: int, index: int, count: int) -> None:
        offset, is_inside = index * dtype.itemsize, index < count
        (old,), (new,) = (elements.load(array + offset, dtype, 1, is_inside) for array in (total, part))
        elements.store(total + offset, dtype, (old | new if dtype == bool_ else old + new,), is_inside)

    def accumulate(part: int, total: int, count: int) -> None:
        block.enter()
        add_element(part, total, convert(cuda.blockIdx.x, int64) * THREADS + cuda.threadIdx.x, count)

    parameters = {"part": Parameter(POINTER), "total": Parameter(POINTER), "count": Parameter(int64)}
    return Kernel(accumulate, block.plan, parameters)
