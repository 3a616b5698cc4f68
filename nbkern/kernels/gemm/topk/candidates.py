"""Scores in one total order: by value, with NaN the largest and the two zeros equal, and then by the lower column."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.tile import convert, int32, select, warp_max, warp_min
from nbkern.tile.experimental import DType, Scalar, reinterpret

_NO_COLUMN = 2**31 - 1


@dataclass(frozen=True)
class Candidate:
    rank: Scalar  # unsigned, and larger for a better score
    column: Scalar

    @classmethod
    def none(cls, dtype: DType) -> Candidate:
        """Every score precedes it."""
        return cls(convert(0, dtype.unsigned), convert(_NO_COLUMN, int32))

    def precedes(self, other: Candidate) -> Scalar:
        return (self.rank > other.rank) | ((self.rank == other.rank) & (self.column < other.column))

    def unless(self, test: Scalar, other: Candidate) -> Candidate:
        return Candidate(select(test, other.rank, self.rank), select(test, other.column, self.column))

    def best_of(self, lanes: int) -> Candidate:
        rank = warp_max(self.rank, lanes)
        return Candidate(rank, warp_min(select(self.rank == rank, self.column, _NO_COLUMN), lanes))


@dataclass(frozen=True)
class Order:
    """A kernel parameter."""

    dtype: DType
    flip: Scalar  # all bits are set if the smallest is the best, and otherwise none

    def rank_of(self, score: Scalar) -> Scalar:
        bits = reinterpret(score, self.dtype.unsigned)
        return select(score != score, 2 * self._sign - 1, select(score < 0, ~bits, bits | self._sign)) ^ self.flip

    def score_of(self, rank: Scalar) -> Scalar:
        rank ^= self.flip
        return reinterpret(select(rank >= self._sign, rank ^ self._sign, ~rank), self.dtype)

    @property
    def _sign(self) -> int:
        return 1 << self.dtype.bits - 1
