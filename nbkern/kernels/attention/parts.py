"""Merges one vector of the result from the parts of the keys, always in the same order.

A team of lanes shares the parts out, so that most merges wait for memory only once.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from nbkern.kernels.attention.means import WeightedSum
from nbkern.kernels.attention.plan import Merge
from nbkern.kernels.reductions import exp, larger
from nbkern.tile import convert, device_function, lane_index, select
from nbkern.tile.experimental import WARP, DType, Scalar, StridedMatrix, exchange

_REFERENCE, _TOTAL = 0, 1  # the columns of a part's totals

Sums = tuple[WeightedSum, ...]
Loaded = tuple[tuple[Scalar, Scalar, tuple[Scalar, ...]], ...]  # of each part: its reference, total and values


@dataclass(frozen=True)
class Team:
    """Its members lie far apart in the warp, so that neighbouring lanes read neighbouring vectors."""

    bits: Scalar  # of its size

    @classmethod
    def for_parts(cls, count: Scalar) -> Team:
        doublings = range(Merge.LARGEST_TEAM.bit_length() - 1)
        return cls(sum(select(count > Merge.IN_FLIGHT << it, 1, 0) for it in doublings))

    @property
    def apart(self) -> Scalar:
        """And so many teams make a warp."""
        return WARP >> self.bits

    @property
    def member(self) -> Scalar:
        return lane_index() << self.bits >> WARP.bit_length() - 1

    def vector_of(self, thread: Scalar) -> Scalar:
        return thread // WARP * self.apart + (thread & self.apart - 1)


@dataclass(frozen=True)
class Parts:
    """The matrices have a row for each part."""

    vec: int
    values: StridedMatrix
    totals: StridedMatrix
    team: Team

    @property
    def dtype(self) -> DType:
        return self.values.access.dtype

    def merge_into(self, result: StridedMatrix, lse: StridedMatrix, exists: Scalar) -> None:
        """By a whole warp. Each starts at its place. The lse has no column for any vector of a row but the first."""
        _merge_into(self, result, lse, exists)

    def load(self, first: Scalar) -> Loaded:
        """This lane's share of the parts from that one on."""
        parts = self._own(first)
        return tuple(
            (self._reference(it), self.totals.load(it, _TOTAL), self.values.load_run(it, 0, self.vec)) for it in parts
        )

    def top(self, so_far: Scalar, first: Scalar) -> Scalar:
        return functools.reduce(larger, map(self._reference, self._own(first)), so_far)

    def nothing(self) -> tuple[Scalar, Sums]:
        return convert(0, self.dtype), (WeightedSum.zero(self.dtype),) * self.vec

    def _own(self, first: Scalar) -> list[Scalar]:
        return [first + (at << self.team.bits) + self.team.member for at in range(Merge.IN_FLIGHT)]

    def _reference(self, part: Scalar) -> Scalar:
        return select(self.totals.has_row(part), self.totals.load(part, _REFERENCE), -math.inf)


def _top(loaded: Loaded) -> Scalar:
    return functools.reduce(larger, (reference for reference, *_ in loaded))


def _added(so_far: tuple[Scalar, Sums], base: Scalar, loaded: Loaded) -> tuple[Scalar, Sums]:
    total, sums = so_far
    for reference, own_total, values in loaded:
        weight = own_total * exp(reference - base)
        total, sums = total + weight, tuple(it.plus(weight, x) for it, x in zip(sums, values, strict=True))
    return total, sums


def _with_lane(so_far: tuple[Scalar, Sums], mask: Scalar) -> tuple[Scalar, Sums]:
    total, sums = so_far
    return total + exchange(total, mask), tuple(it.with_lane(mask) for it in sums)


def _means(sums: Sums, total: Scalar) -> tuple[Scalar, ...]:
    return tuple(it.over(total) for it in sums)


@device_function
def _merge_into(parts: Parts, result: StridedMatrix, lse: StridedMatrix, exists: bool) -> None:
    team, loaded, at_once = parts.team, parts.load(0), Merge.IN_FLIGHT << parts.team.bits
    top, first, mask = _top(loaded), at_once, team.apart
    while first < parts.totals.rows:  # a `range` would divide to count its turns
        top, first = parts.top(top, first), first + at_once
    while mask < WARP:
        top, mask = larger(top, exchange(top, mask)), 2 * mask
    base = 0.0 if top == -math.inf else top
    so_far, first, mask = _added(parts.nothing(), base, loaded), at_once, team.apart
    while first < parts.totals.rows:
        so_far, first = _added(so_far, base, parts.load(first)), first + at_once
    while mask < WARP:
        so_far, mask = _with_lane(so_far, mask), 2 * mask
    if exists and team.member == 0:
        total, sums = so_far
        result.store_run(0, 0, _means(sums, total))
        if lse.columns > 0:
            lse.store(0, 0, base + math.log(total))
