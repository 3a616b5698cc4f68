"""Takes a power of two out of each line of block scales, so that no sum overflows. A warp takes a line."""

from numba import cuda

from nbkern.kernels.gemm.passes.plan import Balance
from nbkern.kernels.reductions import larger
from nbkern.tile import convert, float32, int32, lane_index, maximum, warp_index
from nbkern.tile.experimental import (
    BATCH_AXES,
    WARP,
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    over_lanes,
    reinterpret,
    unravel,
)

_MOST_EXPONENT = 62  # that is left; 2**31 terms of 2**32 each then fit
_BIAS, _MANTISSA = 127, 23  # of float32


def _powers(largest: Scalar) -> tuple[Scalar, Scalar]:
    """What to take out, and its inverse."""
    exponent = maximum((reinterpret(largest, int32) >> _MANTISSA) - _BIAS - _MOST_EXPONENT, 0)
    return reinterpret(_BIAS + exponent << _MANTISSA, float32), reinterpret(_BIAS - exponent << _MANTISSA, float32)


def build(plan: Balance) -> Kernel:
    block, warps = PlannedBlock(BlockPlan.uniform(plan.WARPS * WARP, resident_blocks=8)), plan.WARPS

    def balance(
        scales: StridedArray, rests: StridedArray, powers: StridedArray, shape: tuple[Divisor, ...], lines: int
    ) -> None:
        index = cuda.blockIdx.x * warps + warp_index()
        place = unravel(index, shape)
        block.enter()
        if index < lines:
            largest = convert(0, float32)
            for column in range(lane_index(), scales.columns, WARP):
                largest = larger(largest, abs(scales[place[1:]].load(place[0], column)))
            power, inverse = _powers(over_lanes(larger, largest))
            for column in range(lane_index(), scales.columns, WARP):
                rests[place[1:]].store(place[0], column, scales[place[1:]].load(place[0], column) * inverse)
            powers[place[1:]].store(place[0], lane_index(), power)

    arrays = dict.fromkeys(("scales", "rests", "powers"), StridedArray.describe(StridedAccess(float32)))
    return Kernel(balance, block.plan, {**arrays, "shape": (Divisor(),) * BATCH_AXES, "lines": Parameter(int32)})
