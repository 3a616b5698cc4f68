"""Adds up the patches that a transposed convolution's pixels make, where they overlap in its result."""

from dataclasses import dataclass

from numba import cuda

from nbkern.kernels.gemm.conv.plan import THREADS, Overlaps
from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.subtile import Subtile
from nbkern.tile import convert, float32, int32, maximum, minimum
from nbkern.tile.experimental import (
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    unravel,
)


@dataclass(frozen=True)
class Axis:
    """A kernel parameter."""

    stride: Divisor = Divisor()
    before: Scalar = Parameter(int32)  # padding
    taps: Scalar = Parameter(int32)
    pixels: Scalar = Parameter(int32)  # of the input

    def reaching(self, place: Scalar) -> tuple[Scalar, Scalar]:
        """The first of the input's pixels whose patch covers a place of the result, and the one after the last."""
        padded = place + self.before
        first = self.stride.divide(maximum(padded - self.taps + self.stride.value, 0))[0]
        return first, minimum(self.stride.divide(padded)[0] + 1, self.pixels)

    def tap(self, place: Scalar, pixel: Scalar) -> Scalar:
        return place + self.before - pixel * self.stride.value


def build(plan: Overlaps) -> Kernel:
    block, vec = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=12)), plan.VEC

    def place_of(index: Scalar, order: tuple[Divisor, ...]) -> Place:
        vector, along, across, image = unravel(index, order)
        return Place((across, 0, image), along, vector * vec)

    def zeros() -> Subtile:
        return Subtile.vector(0, 0, (convert(0, float32),) * vec)

    def added(sums: Subtile, patches: StridedArray, axes: tuple[Axis, ...], place: Place, *pixel: Scalar) -> Subtile:
        tap = axes[1].tap(place.batch[0], pixel[1]) * axes[0].taps + axes[0].tap(place.row, pixel[0])
        return sums.plus(patches[(*pixel, place.batch[2])].with_adjacent_columns().load_run(tap, place.column, vec))

    def add_overlaps(
        patches: StridedArray, axes: tuple[Axis, ...], results: Results, order: tuple[Divisor, ...], count: int
    ) -> None:
        block.enter()
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index < count:
            place, sums = place_of(index, order), zeros()
            (left, right), (top, bottom) = axes[0].reaching(place.row), axes[1].reaching(place.batch[0])
            for across in range(top, bottom):
                for along in range(left, right):
                    sums = added(sums, patches, axes, place, along, across)
            results.write(sums, place)

    stored = plan.epilogue.stored_dtypes if plan.epilogue else (plan.result_dtype,)
    parameters = {
        "patches": StridedArray.describe(StridedAccess(float32)),
        "axes": (Axis(),) * 2,
        "results": direct_results(stored, plan.vectorized, plan.epilogue, plan.TILING, float32),
    }
    return Kernel(add_overlaps, block.plan, parameters | {"order": (Divisor(),) * 3, "count": Parameter(int32)})
