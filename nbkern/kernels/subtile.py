"""Some of a thread's elements of a tile, each with its place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.tile.experimental import Offset, Scalar, Sums


@dataclass(frozen=True)
class Subtile:
    row: Scalar
    column: Scalar
    starts: tuple[Offset, ...]  # of its vectors, which are equally long
    values: tuple[Scalar, ...]

    @classmethod
    def of(cls, sums: Sums) -> Subtile:
        starts, vectors = zip(*sums.vectors(), strict=True)
        return cls(*sums.origin(), starts, sum(vectors, ()))

    @classmethod
    def vector(cls, row: Scalar, column: Scalar, values: tuple[Scalar, ...]) -> Subtile:
        """Neighbours in one row."""
        return cls(row, column, ((0, 0),), values)

    @property
    def offsets(self) -> list[Offset]:
        """Of each of `values`."""
        return [(row, column + step) for row, column in self.starts for step in range(self._vec)]

    def origin(self) -> tuple[Scalar, Scalar]:
        return self.row, self.column

    def vectors(self) -> Iterator[tuple[Offset, tuple[Scalar, ...]]]:
        length = self._vec
        return ((start, self.values[index * length :][:length]) for index, start in enumerate(self.starts))

    def columns(self, first: int, count: int) -> Subtile:
        """The vectors that start in these columns, counted from the origin."""
        return self._within(1, range(first, first + count))

    def rows(self, first: int, count: int) -> Subtile:
        return self._within(0, range(first, first + count))

    def _within(self, axis: int, span: range) -> Subtile:
        starts, vectors = zip(*((at, vector) for at, vector in self.vectors() if at[axis] in span), strict=True)
        return replace(self, starts=starts, values=sum(vectors, ()))

    def plus(self, terms: tuple[Scalar, ...]) -> Subtile:
        return replace(self, values=tuple(x + y for x, y in zip(self.values, terms, strict=True)))

    @property
    def _vec(self) -> int:
        return len(self.values) // len(self.starts)
