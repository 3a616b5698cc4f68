"""Some of a thread's elements of a tile, each with its place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.tile.experimental import Offset, Scalar, Sums


@dataclass(frozen=True)
class Patch:
    row: Scalar
    column: Scalar
    starts: tuple[Offset, ...]  # of its runs, which are equally long
    values: tuple[Scalar, ...]

    @classmethod
    def of(cls, sums: Sums) -> Patch:
        starts, runs = zip(*sums.runs(), strict=True)
        return cls(*sums.origin(), starts, sum(runs, ()))

    @classmethod
    def run(cls, row: Scalar, column: Scalar, values: tuple[Scalar, ...]) -> Patch:
        """Neighbours in one row."""
        return cls(row, column, ((0, 0),), values)

    @property
    def offsets(self) -> list[Offset]:
        """Of each of `values`."""
        return [(row, column + step) for row, column in self.starts for step in range(self._run_length)]

    def origin(self) -> tuple[Scalar, Scalar]:
        return self.row, self.column

    def runs(self) -> Iterator[tuple[Offset, tuple[Scalar, ...]]]:
        length = self._run_length
        return ((start, self.values[index * length :][:length]) for index, start in enumerate(self.starts))

    def columns(self, first: int, count: int) -> Patch:
        """The runs that start in these columns, counted from the origin."""
        starts, runs = zip(*((at, run) for at, run in self.runs() if first <= at[1] < first + count), strict=True)
        return replace(self, starts=starts, values=sum(runs, ()))

    def plus(self, terms: tuple[Scalar, ...]) -> Patch:
        return replace(self, values=tuple(x + y for x, y in zip(self.values, terms, strict=True)))

    @property
    def _run_length(self) -> int:
        return len(self.values) // len(self.starts)
