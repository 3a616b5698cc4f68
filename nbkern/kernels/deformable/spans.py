"""Where a level's points lie in a team's matrix of them. A kernel takes them in rounds, from `start` to `stop`."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.counts import Counts
from nbkern.kernels.deformable.levels import Level
from nbkern.kernels.deformable.plan import LISTED_LEVELS
from nbkern.tile import device_function, int32, maximum, minimum, select
from nbkern.tile.experimental import Parameter, Scalar, pick

Place = tuple[Scalar, Scalar]  # a row and a column


@dataclass(frozen=True)
class Row:
    """Every level has as many points, and a row of its own."""

    level: Level
    stop: Scalar

    @property
    def start(self) -> int:
        return 0

    @property
    def row(self) -> Scalar:
        return self.level.index

    def includes(self, column: Scalar) -> bool:
        """A column beyond it is beyond the matrix too."""
        return True

    def round_after(self, end: Scalar) -> Place:
        """The one that ends before this column."""
        stays = end < self.stop
        return self.row + ~stays, select(stays, end, 0)

    def cycled(self, number: Scalar) -> Scalar:
        return number % self.stop


@dataclass(frozen=True)
class Stretch:
    """All points lie in one row, and the level has a part of it, which may be empty."""

    level: Level
    start: Scalar
    stop: Scalar

    @property
    def row(self) -> int:
        return 0

    def includes(self, column: Scalar) -> Scalar:
        return column < self.stop

    def round_after(self, end: Scalar) -> Place:
        return self.row, minimum(end, self.stop)

    def cycled(self, number: Scalar) -> Scalar:
        return self.start + number % maximum(self.stop - self.start, 1)


Span = Row | Stretch


@dataclass(frozen=True)
class Starts:
    """A kernel parameter: each level's first point, then the number of all. They are listed, or lie in an array."""

    listed: tuple[Scalar, ...] = (Parameter(int32),) * (LISTED_LEVELS + 1)
    array: Counts = Counts()

    def stretch(self, level: Level, points: Scalar) -> Stretch:
        return Stretch(level, *_bounds(self, level.index, points))


@device_function
def _bounds(starts: Starts, level: int, points: int) -> tuple[Scalar, Scalar]:
    if starts.array.is_given:
        return starts.array.read(level, 0, 0, points), starts.array.read(level + 1, 0, 0, points)
    return pick(starts.listed[:-1], level), pick(starts.listed[1:], level)
