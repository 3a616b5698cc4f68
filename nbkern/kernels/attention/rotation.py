"""Rotary embedding of new queries and keys, on their way past the cache."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.tile import convert, select
from nbkern.tile.experimental import Scalar, StridedArray, StridedMatrix


@dataclass(frozen=True)
class Rotation:
    """A kernel parameter. A thread loads the partners of its vector too, so no two threads meet."""

    vec: int
    interleaved: bool
    q: StridedArray
    out: StridedArray
    cos: StridedArray
    sin: StridedArray

    def fetch(self, x: StridedMatrix, token: Scalar, column: Scalar) -> tuple[tuple[Scalar, ...], ...]:
        """A vector, and the other element of each one's pair."""
        own, half = x.load_run(token, column, self.vec), self.cos.columns
        if self.interleaved and self.vec > 1:
            return own, tuple(own[at ^ 1] for at in range(self.vec))
        partner = column ^ 1 if self.interleaved else select(column < half, column + half, column - half)
        return own, x.load_run(token, partner, self.vec)

    def angles(self, position: Scalar, column: Scalar) -> tuple[tuple[Scalar, Scalar], ...]:
        """For each element, the factors of itself and of its partner. Outside the tables they are zeros."""
        half, each = self.cos.columns, 2 if self.interleaved else 1
        entry = column // 2 if self.interleaved else select(column < half, column, column - half)
        row = select(position < 0, self.cos.rows, position)
        cos, sin = (it[0, 0, 0].load_run(row, entry, max(self.vec // each, 1)) for it in (self.cos, self.sin))
        are_first = [(column + at) % 2 == 0 if self.interleaved else column < half for at in range(self.vec)]
        return tuple(
            (cos[at // each], select(it, -sin[at // each], sin[at // each])) for at, it in enumerate(are_first)
        )

    def turned(
        self, fetched: tuple[tuple[Scalar, ...], ...], angles: tuple[tuple[Scalar, Scalar], ...], column: Scalar
    ) -> tuple[Scalar, ...]:
        return tuple(
            select(column < 2 * self.cos.columns, x * convert(cos, x.dtype) + partner * convert(sin, x.dtype), x)
            for x, partner, (cos, sin) in zip(*fetched, angles, strict=True)
        )
