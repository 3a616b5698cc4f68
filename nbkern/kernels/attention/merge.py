"""Merges the results for the parts of the keys, always in the same order. A thread makes one vector."""

import functools
import math
from dataclasses import dataclass, replace

from numba import cuda

from nbkern.kernels.attention.means import WeightedSum
from nbkern.kernels.attention.plan import Merge
from nbkern.kernels.reductions import exp, larger
from nbkern.tile import convert, int32, select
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
    StridedMatrix,
    unravel,
)

_REFERENCE, _TOTAL = 0, 1  # the columns of a part's totals
_IN_FLIGHT = 4  # parts that a thread asks for at a time

Sums = tuple[WeightedSum, ...]


@dataclass(frozen=True)
class _Parts:
    """Of one vector of the result. The matrices have a row for each part."""

    values: StridedMatrix
    totals: StridedMatrix

    def top(self, so_far: Scalar, first: Scalar) -> Scalar:
        return functools.reduce(larger, (self._reference(first + at) for at in range(_IN_FLIGHT)), so_far)

    def added(self, total: Scalar, sums: Sums, base: Scalar, first: Scalar) -> tuple[Scalar, Sums]:
        parts = [first + at for at in range(_IN_FLIGHT)]
        loaded = [
            (self._reference(it), self.totals.load(it, _TOTAL), self.values.load_run(it, 0, len(sums))) for it in parts
        ]
        for reference, own_total, values in loaded:
            weight = own_total * exp(reference - base)
            total, sums = total + weight, tuple(it.plus(weight, x) for it, x in zip(sums, values, strict=True))
        return total, sums

    def _reference(self, part: Scalar) -> Scalar:
        return select(self.totals.has_row(part), self.totals.load(part, _REFERENCE), -math.inf)


def build(plan: Merge) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=8))
    threads = plan.THREADS

    def by_part(array: StridedArray, place: tuple[Scalar, ...], column: Scalar, count: Scalar) -> StridedMatrix:
        first = array[(*place[2:], 0)].moved(place[1], column)
        return replace(first, rows=count, row_stride=array.batch_strides[-1])

    def parts_at(values: StridedArray, totals: StridedArray, place: tuple[Scalar, ...], count: Scalar) -> _Parts:
        return _Parts(by_part(values, place, place[0] * plan.vec, count), by_part(totals, place, 0, count))

    def nothing() -> Sums:
        return (WeightedSum.zero(plan.dtype),) * plan.vec

    def write(result: StridedArray, place: tuple[Scalar, ...], sums: Sums, total: Scalar) -> None:
        result[place[2:]].store_run(place[1], place[0] * plan.vec, tuple(it.over(total) for it in sums))

    def merge(
        parts: StridedArray,
        part_totals: StridedArray,
        result: StridedArray,
        lse: StridedArray,
        shape: tuple[Divisor, ...],
        vectors: int,
        count: int,
    ) -> None:
        index = cuda.blockIdx.x * threads + cuda.threadIdx.x
        place = unravel(index, shape)
        own = parts_at(parts, part_totals, place, count)
        block.enter()
        if index < vectors:
            top, total, sums = convert(-math.inf, plan.dtype), convert(0, plan.dtype), nothing()
            for first in range(0, count, _IN_FLIGHT):
                top = own.top(top, first)
            base = 0.0 if top == -math.inf else top
            for first in range(0, count, _IN_FLIGHT):
                total, sums = own.added(total, sums, base, first)
            write(result, place, sums, total)
            if place[0] < lse.columns:
                lse[place[2:]].store(place[1], 0, base + math.log(total))

    partial = StridedArray.describe(StridedAccess(plan.dtype, batch_axes=BATCH_AXES + 1))
    whole = {"result": StridedAccess(plan.result_dtype), "lse": StridedAccess(plan.dtype)}
    arrays = {"parts": partial, "part_totals": partial, **{name: StridedArray.describe(x) for name, x in whole.items()}}
    counts = {"shape": (Divisor(),) * (BATCH_AXES + 1), "vectors": Parameter(int32), "count": Parameter(int32)}
    return Kernel(merge, block.plan, {**arrays, **counts})
