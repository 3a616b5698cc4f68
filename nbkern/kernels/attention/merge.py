"""Merges the results for the parts of the keys, always in the same order. A thread makes one element."""

import math

from numba import cuda

from nbkern.kernels.attention.means import WeightedSum
from nbkern.kernels.attention.plan import Merge
from nbkern.tile import convert, int32
from nbkern.tile.experimental import (
    BATCH_AXES,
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

_REFERENCE, _TOTAL = 0, 1  # the columns of a part's totals


def build(plan: Merge) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=8))
    threads = plan.THREADS

    def of_part(array: StridedArray, place: tuple[Scalar, ...], part: Scalar, column: Scalar) -> Scalar:
        return array[(*place[2:], part)].load(place[1], column)

    def nothing() -> WeightedSum:
        return WeightedSum.zero(plan.dtype)

    def merge(
        parts: StridedArray,
        part_totals: StridedArray,
        result: StridedArray,
        lse: StridedArray,
        shape: tuple[Divisor, ...],
        elements: int,
        count: int,
    ) -> None:
        index = cuda.blockIdx.x * threads + cuda.threadIdx.x
        place = unravel(index, shape)
        block.enter()
        if index < elements:
            top, total, summed = convert(-math.inf, plan.dtype), convert(0, plan.dtype), nothing()
            for part in range(count):
                top = max(top, of_part(part_totals, place, part, _REFERENCE))
            base = 0.0 if top == -math.inf else top
            for part in range(count):
                decay = math.exp(of_part(part_totals, place, part, _REFERENCE) - base)
                weight = of_part(part_totals, place, part, _TOTAL) * decay
                total, summed = total + weight, summed.plus(weight, of_part(parts, place, part, place[0]))
            result[place[2:]].store(place[1], place[0], summed.over(total))
            lse[place[2:]].store(place[1], place[0], base + math.log(total))

    partial = StridedArray.describe(StridedAccess(plan.dtype, batch_axes=BATCH_AXES + 1))
    whole = {"result": StridedAccess(plan.result_dtype), "lse": StridedAccess(plan.dtype)}
    arrays = {"parts": partial, "part_totals": partial, **{name: StridedArray.describe(x) for name, x in whole.items()}}
    counts = {"shape": (Divisor(),) * (BATCH_AXES + 1), "elements": Parameter(int32), "count": Parameter(int32)}
    return Kernel(merge, block.plan, {**arrays, **counts})
