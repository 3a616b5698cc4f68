"""Rounds the hidden values for the second product. Where they would overflow float16, their row is scaled down.

As in an online softmax, a row's scale only falls, and its sums so far fall with it. It is a power of two.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from nbkern.tile import Fragment, Wgmma, device_function, float16, float32, int32, maximum, minimum, select
from nbkern.tile.experimental import DType, Scalar, any_lane, reinterpret

_MANTISSA, _BIAS = 23, 127  # of float32
_HIGHEST = 14  # exponent that a scaled value may have, so that it cannot round to infinity


@dataclass(frozen=True)
class Narrowed:
    """A step's hidden values, and the sums of the steps before."""

    dtype: DType
    values: Any  # a Fragment
    sums: Fragment
    scales: Any  # RowValues, of both; None in bfloat16, which has float32's range

    @classmethod
    def start(cls, second: Wgmma, dtype: DType) -> Narrowed:
        return cls(dtype, None, second.zeros(), second.per_row(1.0) if dtype == float16 else None)

    def followed_by(self, values: Fragment, sums: Fragment, columns: Scalar) -> Narrowed:
        """The values beyond `columns` may be anything."""
        if self.scales is None:
            return Narrowed(self.dtype, values.to(self.dtype), sums, None)
        it = _in_range(Narrowed(self.dtype, values * self.scales, sums, self.scales), columns)
        return replace(it, values=it.values.to(self.dtype))

    def unscaled(self, sums: Fragment) -> Fragment:
        if self.scales is None:
            return sums
        return sums.times_rows(tuple(_power_of_two(-_exponent(scale)) for scale in self.scales.registers))


def _exponent(magnitude: Scalar) -> Scalar:
    return (reinterpret(magnitude, int32) >> _MANTISSA & 0xFF) - _BIAS


def _power_of_two(exponent: Scalar) -> Scalar:
    return reinterpret(exponent + _BIAS << _MANTISSA, float32)


def _may_overflow(values: Fragment) -> Scalar:
    return any_lane(~(functools.reduce(_larger_magnitude, values.registers) < 2.0 ** (_HIGHEST + 1)))


def _larger_magnitude(first: Scalar, second: Scalar) -> Scalar:
    return maximum(abs(first), abs(second))


def _scaled_down(it: Narrowed, columns: Scalar) -> Narrowed:
    """An infinity or a NaN spoils its row anyway, so it leaves the scale as it is."""
    left = columns - it.values.layout.thread_column()
    peaks = it.values.each(lambda value, _, column: select(column < left, abs(value), 0.0)).row_max()
    exponents = (_exponent(peak) for peak in peaks.registers)
    shifts = (select(at > _BIAS, 0, minimum(_HIGHEST - at, 0)) for at in exponents)
    factors = replace(peaks, registers=tuple(map(_power_of_two, shifts)))
    return Narrowed(it.dtype, it.values * factors, it.sums * factors, it.scales * factors)


@device_function
def _in_range(it: Narrowed, columns: int) -> Narrowed:
    return _scaled_down(it, columns) if _may_overflow(it.values) else it
