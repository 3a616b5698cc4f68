"""Rounds each weight to the nearest code, with a symmetric scale for each group."""

import math

from nbkern import tile
from nbkern.kernels.decoding import power_of_two
from nbkern.kernels.packed.fields import new_block
from nbkern.kernels.packed.plan import THREADS, Quantize
from nbkern.tile import convert, float32, int32, maximum, minimum, select, uint32
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, elements, reinterpret

_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction
_NEARLY_LARGEST = {tile.float16: 65472.0, tile.bfloat16: 3.376e38, float32: 3.4028e38}
_LEAST_EXPONENTS = {tile.float16: -24, tile.bfloat16: -133, float32: -149}


def _nearest(x: Scalar) -> Scalar:
    return convert(x + _ROUNDER - _ROUNDER, int32)


def _e2m1(x: Scalar) -> Scalar:
    size = minimum(abs(x), 6.0)
    magnitude = select(size < 2, _nearest(2 * size), select(size < 4, _nearest(size) + 2, _nearest(size / 2) + 4))
    return magnitude + select(x < 0, 8, 0)


def build(plan: Quantize) -> Kernel:
    format = plan.format

    def scale_for(largest: Scalar) -> tuple[Scalar, Scalar]:
        """As it is stored, and its value."""
        if plan.scales == tile.uint8:  # the largest falls in the codes' last octave, as the MX specification has it
            exponent = maximum(convert(reinterpret(largest, uint32) >> 23, int32) - 2, 0)
            return exponent, power_of_two(exponent)
        # A subnormal scale is coarse, so it is rounded up.
        wanted = largest / format.largest + 2.0 ** max(_LEAST_EXPONENTS[plan.scales] - 1, -149)
        wanted = minimum(wanted, _NEARLY_LARGEST[plan.scales] / format.largest)  # so that no weight rounds to infinity
        rounded = elements.decode(elements.encode(wanted, plan.scales), plan.scales)
        return rounded, select(rounded > 0, rounded, 1.0)

    def code_of(x: Scalar) -> Scalar:
        if format.name == "mxfp4":
            return _e2m1(x)
        clamped = maximum(minimum(x, float(format.largest)), -float(format.largest))
        return clamped if format.exponent_bits else _nearest(clamped) + format.middle

    Weights, Faults = tile.Input(plan.source), tile.Output(int32, 1)
    Codes, Scales = tile.Output(plan.codes), tile.Output(plan.scales)

    @as_kernel(new_block())
    def quantize(weights: Weights, length: int32, codes: Codes, scales: Scales, faults: Faults) -> None:
        task = int(tile.block_index()) * (THREADS // WARP) + tile.warp_index()
        row, group = task // scales.shape[1], int32(task % scales.shape[1])
        first, end = group * length + tile.lane_index(), min(group * length + length, weights.shape[1])
        largest = float32(0)
        for term in range(first, end, WARP):
            size = abs(float32(weights[row, term]))
            largest = max(largest, size)
            if not size < math.inf:
                faults.atomic_max(0, 1)
        stored, scale = scale_for(tile.warp_max(largest))
        if tile.lane_index() == 0:
            scales[row, group] = stored
        for term in range(first, end, WARP):
            codes[row, term] = code_of(float32(weights[row, term]) / scale)

    return quantize
