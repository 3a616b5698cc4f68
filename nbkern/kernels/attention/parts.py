"""Merges one vector of the result from the parts of the keys, always in the same order."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from nbkern.kernels.attention.means import WeightedSum
from nbkern.kernels.reductions import exp, larger
from nbkern.tile import convert, device_function, select
from nbkern.tile.experimental import DType, Scalar, StridedMatrix

_REFERENCE, _TOTAL = 0, 1  # the columns of a part's totals
_IN_FLIGHT = 4  # parts that a thread asks for at a time

Sums = tuple[WeightedSum, ...]


@dataclass(frozen=True)
class Parts:
    """The matrices have a row for each part."""

    vec: int
    values: StridedMatrix
    totals: StridedMatrix

    @property
    def dtype(self) -> DType:
        return self.values.access.dtype

    def merge_into(self, result: StridedMatrix, lse: StridedMatrix) -> None:
        """Each starts at its place. The lse has no column for any vector of a row but the first."""
        _merge_into(self, result, lse)

    def top(self, so_far: Scalar, first: Scalar) -> Scalar:
        return functools.reduce(larger, (self._reference(first + at) for at in range(_IN_FLIGHT)), so_far)

    def nothing(self) -> Sums:
        return (WeightedSum.zero(self.dtype),) * self.vec

    def added(self, total: Scalar, sums: Sums, base: Scalar, first: Scalar) -> tuple[Scalar, Sums]:
        parts = [first + at for at in range(_IN_FLIGHT)]
        loaded = [
            (self._reference(it), self.totals.load(it, _TOTAL), self.values.load_run(it, 0, self.vec)) for it in parts
        ]
        for reference, own_total, values in loaded:
            weight = own_total * exp(reference - base)
            total, sums = total + weight, tuple(it.plus(weight, x) for it, x in zip(sums, values, strict=True))
        return total, sums

    def _reference(self, part: Scalar) -> Scalar:
        return select(self.totals.has_row(part), self.totals.load(part, _REFERENCE), -math.inf)


def _means(sums: Sums, total: Scalar) -> tuple[Scalar, ...]:
    return tuple(it.over(total) for it in sums)


@device_function
def _merge_into(parts: Parts, result: StridedMatrix, lse: StridedMatrix) -> None:
    top, total, sums = convert(-math.inf, parts.dtype), convert(0, parts.dtype), parts.nothing()
    for first in range(0, parts.totals.rows, _IN_FLIGHT):
        top = parts.top(top, first)
    base = 0.0 if top == -math.inf else top
    for first in range(0, parts.totals.rows, _IN_FLIGHT):
        total, sums = parts.added(total, sums, base, first)
    result.store_run(0, 0, _means(sums, total))
    if lse.columns > 0:
        lse.store(0, 0, base + math.log(total))
