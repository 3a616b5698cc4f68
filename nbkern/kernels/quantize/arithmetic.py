"""Magnitudes and quotients, in few instructions for each element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from nbkern.tile import convert, float16, float32, float64, int8, maximum, minimum, select, uint32
from nbkern.tile.experimental import LARGEST, DType, Value, bind, capability, reinterpret

_convert, _math = bind("convert"), bind("math")
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-126, (2 - 2.0**-23) * 2.0**127
_TINY = 2.0**-64


def largest_magnitude(numbers: Sequence[Value]) -> Value:
    """NaN if any is."""
    magnitudes, dtype = [abs(number) for number in numbers], numbers[0].dtype
    if dtype == float32 and capability() >= (8, 0):
        return reduce(partial(_math.extreme_or_nan, extreme="max"), magnitudes)
    return reinterpret(maximum(*(reinterpret(magnitude, dtype.unsigned) for magnitude in magnitudes)), dtype)


def largest_pair(words: Sequence[Value], dtype: DType) -> Value:
    """The same for each half of words that hold two 16-bit floats."""
    return reduce(partial(_math.larger_magnitudes, type=dtype), words, convert(0, uint32))


def scale_for(magnitude: Value, target: DType) -> Value:
    """A normal float32, or NaN if the magnitude is not finite."""
    largest = LARGEST[target]
    if magnitude.dtype == float64:
        scale = convert(select(magnitude < math.inf, minimum(magnitude / largest, _GREATEST_SCALE), math.nan), float32)
    else:  # the divisor is an integer, so the remainder cannot underflow
        scale = _math.divide_by_known(magnitude, largest, 1 / largest)
    return maximum(scale, _LEAST_SCALE)


def divider(scale: Value, source: DType) -> Callable[[Value], Value]:
    """Division by a scale, correctly rounded wherever the quotient is not too small for FP8."""
    if source == float64:
        return lambda number: number / convert(scale, float64)
    # Beside a tiny scale the remainder below would underflow. No float16 is that small.
    boost = None if source == float16 else convert(select(scale < _TINY, 1 / _TINY, 1.0), float32)
    divisor = scale if boost is None else scale * boost
    reciprocal = _math.rounded_reciprocal(divisor)
    return lambda number: _math.divide_by_known(number if boost is None else number * boost, divisor, reciprocal)


def for_storing(quotient: Value, target: DType) -> Value:
    """Storing rounds to FP8 by itself."""
    if target != int8:
        return quotient
    if quotient.dtype == float64:  # the only type that can be too large for any scale
        limited = minimum(maximum(quotient, -LARGEST[int8]), LARGEST[int8])
        quotient = convert(_math.nearest_integer(limited, type=float64), float32)
    return _convert.round_to_int8(quotient)
