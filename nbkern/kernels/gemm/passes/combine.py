"""Adds up the partial sums of split tiles, always in the same order, and writes them out."""

from typing import Any

from numba import cuda

from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.passes.plan import Combine
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.subtile import Subtile
from nbkern.tile import int32, unrolled
from nbkern.tile.experimental import (
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    Partials,
    PlannedBlock,
    PlannedSchedule,
    Tiling,
)

THREADS, VEC, IN_FLIGHT = Combine.THREADS, Combine.VEC, Combine.IN_FLIGHT


def build(plan: Combine) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=8))
    zeros = (0,) * VEC

    def combine(
        partials: Partials,
        results: Results,
        schedule: PlannedSchedule,
        blocks_per_tile: Divisor,
        width: Divisor,
        height: Divisor,
    ) -> None:
        """Threads go through a tile in strips of `width` columns, so that their stores follow the result's layout."""
        tile, part = blocks_per_tile.divide(cuda.blockIdx.x)
        place, first, last = schedule.shared_tile(tile)
        line, along = width.divide((part * THREADS + cuda.threadIdx.x) * VEC)
        strip, row = height.divide(line)
        column = strip * width.value + along
        block.enter()  # only now, so that the arithmetic above overlaps the product
        if column < schedule.tiling.columns and results.targets[0][place.batch].contains(
            place.row + row, place.column + column
        ):
            sums = Subtile.vector(row, column, zeros)
            for group in range(first, last + 1, IN_FLIGHT * schedule.tiling.cluster):
                for i in unrolled(IN_FLIGHT):
                    slot = group + i * schedule.tiling.cluster
                    sums = sums.plus(partials.read(slot, row, column, VEC, slot <= last))
            results.write(sums, place)

    size: Any = Parameter(int32)
    tiling = Tiling(size, size, size, size, size)  # given at each launch, so that one kernel serves all tiles
    stored = plan.epilogue.stored_dtypes if plan.epilogue else (plan.result_dtype,)
    results = direct_results(stored, plan.vectorized, plan.epilogue, tiling, plan.dtype)
    arrays = {"partials": Partials(tiling, plan.dtype), "results": results}
    divisors = dict.fromkeys(("blocks_per_tile", "width", "height"), Divisor())
    return Kernel(combine, block.plan, {**arrays, **divisors, "schedule": PlannedSchedule(tiling)})
