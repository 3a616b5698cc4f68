"""Runs before a grouped product: if the groups leave rows of its contiguous result unwritten, it zeroes them."""

from numba import cuda

from nbkern.kernels.counts import Counts
from nbkern.plan.gemm_passes import Clear
from nbkern.tile import convert, int32, int64, lane_index, uint8, uint32
from nbkern.tile.experimental import (
    CHUNK,
    POINTER,
    WARP,
    BlockPlan,
    Kernel,
    Parameter,
    PlannedBlock,
    elements,
    sum_over_lanes,
)


def build(plan: Clear) -> Kernel:
    block, threads = PlannedBlock(BlockPlan.uniform(plan.THREADS, plan.RESIDENT)), plan.THREADS

    def clear(sizes: Counts, groups: int, rows: int, skipped_bytes: int, result: int, size: int) -> None:
        """`skipped_bytes` may be left as they are for each row that the groups have."""
        block.enter()
        total = convert(0, int64)
        for group in range(lane_index(), groups, WARP):
            total += sizes.read(group, 0, 0, rows)
        total = sum_over_lanes(total)
        if total < rows:
            thread, chunks = cuda.blockIdx.x * threads + cuda.threadIdx.x, size // CHUNK
            for chunk in range(total * skipped_bytes // CHUNK + thread, chunks, cuda.gridDim.x * threads):
                elements.store(result + chunk * CHUNK, uint32, (0, 0, 0, 0))
            elements.store(result + chunks * CHUNK + thread, uint8, (0,), thread < size % CHUNK)

    counts = {"sizes": Counts(), "groups": Parameter(int32), "rows": Parameter(int32)}
    sizes = {"skipped_bytes": Parameter(int64), "size": Parameter(int64)}
    return Kernel(clear, block.plan, counts | sizes | {"result": Parameter(POINTER)})
