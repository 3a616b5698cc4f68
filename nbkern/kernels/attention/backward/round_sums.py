"""Turns `ExactSums` into floats. A thread takes one, which is a column of bins."""

import math

from nbkern.kernels.attention.backward.passes_plan import RoundSums
from nbkern.tile import block_index, convert, float64, int64, thread_index
from nbkern.tile.experimental import (
    WARP,
    BlockPlan,
    Kernel,
    Parameter,
    PlannedBlock,
    RolePlan,
    Scalar,
    StridedAccess,
    StridedArray,
    register_dtype,
)


def build(plan: RoundSums) -> Kernel:
    block = PlannedBlock(BlockPlan((RolePlan("worker", plan.threads // WARP),), (), (), overlaps_previous=True))
    last, bin_bits, least, dtype = plan.sums.bins - 1, plan.sums.bin_bits, plan.sums.least, register_dtype(plan.dtype)

    def attention_round_sums(sums: StridedArray, result: StridedArray, gain: Scalar) -> None:
        block.enter()
        bins, column, total = sums[0, 0, 0], block_index() * plan.threads + thread_index(), convert(0, float64)
        for row in range(last):
            total += math.ldexp(convert(bins.load(row, column), float64), row * bin_bits + least)
        result[0, 0, 0].store(0, column, convert(total * gain if bins.load(last, column) == 0 else math.nan, dtype))

    sums, result = (StridedArray.describe(StridedAccess(it)) for it in (int64, plan.dtype))
    return Kernel(attention_round_sums, block.plan, {"sums": sums, "result": result, "gain": Parameter(float64)})
