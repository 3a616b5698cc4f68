"""Adds up the partial sums of split tiles, always in the same order, and writes them out."""

from numba import cuda

from nbkern.compiler import Kernel, unrolled
from nbkern.plan.block import BlockPlan
from nbkern.plan.gemm import Combine
from nbkern.plan.strided import StridedAccess
from nbkern.tile.block import Block
from nbkern.tile.schedule import Schedule
from nbkern.tile.strided import StridedArray
from nbkern.tile.writer import DirectWriter, Partials, Run

IN_FLIGHT = 4  # partial sums that a thread asks for at a time


def build(plan: Combine) -> Kernel:
    block = Block(BlockPlan.uniform(plan.THREADS, resident_blocks=8))
    writer = DirectWriter(plan.by_runs)
    zeros = (0,) * plan.RUN
    threads, run, blocks_per_tile = plan.THREADS, plan.RUN, plan.blocks_per_tile

    def combine(partials: Partials, c: StridedArray, schedule: Schedule) -> None:
        block.enter()
        place, first, last = schedule.shared_tile(cuda.blockIdx.x // blocks_per_tile)
        index = (cuda.blockIdx.x % blocks_per_tile * threads + cuda.threadIdx.x) * run
        row, column = index // plan.tiling.columns, index % plan.tiling.columns
        if row < plan.tiling.rows and c[place.batch].contains(place.row + row, place.column + column):
            sums = Run(row, column, zeros)
            for group in range(first, last + 1, IN_FLIGHT * plan.tiling.cluster):
                for i in unrolled(IN_FLIGHT):
                    slot = group + i * plan.tiling.cluster
                    sums = sums.plus(partials.read(slot, row, column, run, slot <= last))
            writer.write(sums, c, place)

    arrays = {
        "partials": Partials(plan.tiling, plan.dtype),
        "c": StridedArray.describe(StridedAccess(plan.result_dtype)),
    }
    return Kernel(combine, block.plan, {**arrays, "schedule": Schedule(plan.tiling)})
