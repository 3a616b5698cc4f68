"""Makes a transposed convolution's edges again, in the channels that have an infinite or NaN weight.

The products read zeros around their input. These stand for no pixel, so they must not meet such a weight. That is
rare: a warp takes one channel, and usually leaves after a look at a few probes.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from numba import cuda

from nbkern.kernels.gemm.conv.plan import RANK, THREADS, Edges
from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.subtile import Subtile
from nbkern.tile import convert, int32, lane_index, sync_warp, warp_index
from nbkern.tile.experimental import (
    WARP,
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    SlideAxis,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    any_lane,
    unravel,
)


@dataclass(frozen=True)
class _Term:
    """Of one tap and one pixel of the result."""

    is_due: Scalar  # the tap belongs to the pixel's subgrid
    has_pixel: Scalar
    values: StridedMatrix  # a row of channels, and so is the next
    weights: StridedMatrix


@dataclass(frozen=True)
class Operands:
    """A kernel parameter. Its axes slide over the result, and have the sizes of the images."""

    images: StridedArray
    filters: StridedArray
    axes: tuple[SlideAxis, ...] = (SlideAxis(),) * RANK
    count: Divisor = Divisor()  # of a group's filters
    taps: Scalar = Parameter(int32)

    def weights(self, channel: Scalar, tap: Scalar) -> StridedMatrix:
        along, *others = self._unraveled(tap)
        return self.filters[(*others, *self.count.divide(channel)[::-1])].moved(along, 0)

    def place(self, index: Scalar, channel: Scalar) -> Place:
        along, *batch = unravel(index, tuple(axis.pixels for axis in self.axes))
        return Place(tuple(batch), along, channel)

    def term(self, place: Place, tap: Scalar) -> _Term:
        given = zip(self.axes, (place.row, *place.batch), self._unraveled(tap), strict=False)
        distances = [(axis, at - axis.lowest - axis.offset(own)) for axis, at, own in given]
        is_due = functools.reduce(operator.and_, (it % axis.stride == 0 for axis, it in distances))
        along, *others = pixel = [it // axis.stride for axis, it in distances]
        has_pixel = functools.reduce(operator.and_, map(SlideAxis.holds, self.axes, pixel))
        first = self.count.divide(place.column)[0] * self.filters.columns
        values = self.images[(*others, place.batch[-1])].moved(along, first)
        return _Term(is_due, has_pixel, values, self.weights(place.column, tap))

    def _unraveled(self, tap: Scalar) -> tuple[Scalar, ...]:
        return unravel(tap, tuple(axis.taps for axis in self.axes[:-1]))


@dataclass(frozen=True)
class Probes:
    """A kernel parameter: some pixels of a feature map. Where a channel's are all finite, so are its weights."""

    array: StridedArray
    lengths: tuple[Divisor, ...] = (Divisor(),) * (RANK - 1)
    count: Scalar = Parameter(int32)

    def value(self, index: Scalar, channel: Scalar) -> Scalar:
        along, *others = unravel(index, self.lengths)
        return self.array[(*others, 0)].load(along, channel)


def _is_special(value: Scalar) -> Scalar:
    return ~(abs(value) < math.inf)


def build(plan: Edges) -> Kernel:
    block, dtype = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=4)), plan.sums

    def product(term: _Term, index: Scalar) -> Scalar:
        return convert(term.values.load(0, index), dtype) * convert(term.weights.load(0, index), dtype)

    def write(results: Results, total: Scalar, place: Place) -> None:
        results.write(Subtile.vector(0, 0, (total,)), place)

    def mend_edges(operands: Operands, probes: Probes, results: Results, pixels: int) -> None:
        block.enter()
        channel, terms = cuda.blockIdx.x * (THREADS // WARP) + warp_index(), operands.filters.columns
        found = False
        for index in range(lane_index(), probes.count, WARP):
            found |= _is_special(probes.value(index, channel))
        if not any_lane(found):
            return
        found = False
        for tap in range(operands.taps):
            for index in range(lane_index(), terms, WARP):
                found |= _is_special(operands.weights(channel, tap).load(0, index))
        sync_warp()  # the probes may be pixels of the result
        if not any_lane(found):
            return
        for pixel in range(lane_index(), pixels, WARP):
            place, is_edge = operands.place(pixel, channel), False
            for tap in range(operands.taps):
                term = operands.term(place, tap)
                is_edge |= term.is_due & ~term.has_pixel
            if is_edge:
                total = convert(0, dtype)
                for tap in range(operands.taps):
                    term = operands.term(place, tap)
                    if term.is_due & term.has_pixel & (total == total):
                        for index in range(terms):
                            total += product(term, index)
                write(results, total, place)

    stored = plan.epilogue.stored_dtypes if plan.epilogue else (plan.result_dtype,)
    parameters = {
        "operands": Operands(StridedArray.describe(plan.images), StridedArray.describe(plan.filters)),
        "probes": Probes(StridedArray.describe(StridedAccess(plan.probe_dtype))),
        "results": direct_results(stored, False, plan.epilogue, plan.TILING, dtype),
    }
    return Kernel(mend_edges, block.plan, parameters | {"pixels": Parameter(int32)})
