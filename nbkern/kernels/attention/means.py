"""A weighted mean that is finite if its values are, though their weighted sum may overflow."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.tile import convert, float64, maximum, minimum, select
from nbkern.tile.experimental import DType, Scalar, exchange

_HEADROOM = 2.0**40  # more than the weights of any row add up to
_LARGEST_SINGLE, _LARGEST_DOUBLE = (2 - 2.0**-23) * 2.0**127, (2 - 2.0**-52) * 2.0**1023


@dataclass(frozen=True)
class WeightedSum:
    """It is kept twice: as it is, for tiny values, and shrunk, for huge ones."""

    _plain: Scalar
    _shrunk: Scalar

    @classmethod
    def zero(cls, dtype: DType) -> WeightedSum:
        return cls(convert(0, dtype), convert(0, dtype))

    def plus(self, weight: Scalar, value: Scalar) -> WeightedSum:
        return WeightedSum(self._plain + weight * value, self._shrunk + weight * (value * (1 / _HEADROOM)))

    def with_lane(self, mask: Scalar) -> WeightedSum:
        """Added to that of the lane whose number differs by these bits."""
        return WeightedSum(*(it + exchange(it, mask) for it in (self._plain, self._shrunk)))

    def over(self, total: Scalar) -> Scalar:
        """The mean, or zero if there was no weight."""
        largest = _LARGEST_DOUBLE if total.dtype == float64 else _LARGEST_SINGLE
        fits = abs(self._plain) < largest / 2
        quotient = select(fits, self._plain, self._shrunk) / total
        grown = minimum(maximum(quotient * _HEADROOM, -largest), largest)  # only rounding can take it beyond
        return select(total == 0, 0.0, select(fits | ~(abs(quotient) < math.inf), quotient, grown))
