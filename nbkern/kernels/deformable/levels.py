"""The levels of a feature pyramid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.counts import Counts
from nbkern.kernels.deformable.plan import LISTED_LEVELS
from nbkern.tile import convert, device_function, int32, int64, lane_index, select
from nbkern.tile.experimental import WARP, Parameter, Scalar, from_lane, pick


@dataclass(frozen=True)
class Pyramid:
    """A kernel parameter. The sizes are listed in it, or else lie in an array."""

    count: Scalar = Parameter(int32)
    pixels: Scalar = Parameter(int32)
    heights: tuple[Scalar, ...] = (Parameter(int32),) * LISTED_LEVELS
    widths: tuple[Scalar, ...] = (Parameter(int32),) * LISTED_LEVELS
    array: Counts = Counts()

    def read(self) -> Levels:
        return Levels(self, _size_for_lane(self))

    def listed_size(self, index: Scalar) -> tuple[Scalar, ...]:
        return pick(self.heights, index), pick(self.widths, index)

    def size_in_array(self, index: Scalar) -> tuple[Scalar, ...]:
        """A side that is too long stays too long, so that its level does not fit."""
        return tuple(self.array.read(axis, index, 0, self.pixels + 1, index < self.count) for axis in (0, 1))


@dataclass(frozen=True)
class Levels:
    """Gives each `Level` when a whole warp loops over it."""

    pyramid: Pyramid
    size: tuple[Scalar, ...]  # lane i has level i's

    def __iter__(self) -> Iterator[Level]:
        raise TypeError("only a kernel's own `for` can loop over levels")

    def cursor(self) -> Level:
        return self.level(convert(0, int32), convert(0, int32))

    def level(self, index: Scalar, start: Scalar) -> Level:
        """A level that would end beyond the values is empty."""
        height, width = _size_of(self, index)
        fits = convert(height, int64) * width <= self.pyramid.pixels - start
        return Level(self, index, start, select(fits, height, 0), width)


@dataclass(frozen=True)
class Level:
    levels: Levels
    index: Scalar
    start: Scalar  # its first pixel, among all
    height: Scalar
    width: Scalar

    @property
    def end(self) -> Scalar:
        return self.start + self.height * self.width

    @property
    def more(self) -> Scalar:
        return self.index < self.levels.pyramid.count

    @property
    def item(self) -> Level:
        return self

    def following(self) -> Level:
        return self.levels.level(self.index + 1, self.end)


@device_function
def _size_for_lane(pyramid: Pyramid) -> tuple[int, ...]:
    return pyramid.size_in_array(lane_index()) if pyramid.array.is_given else pyramid.listed_size(lane_index())


@device_function
def _size_of(levels: Levels, index: int) -> tuple[Scalar, ...]:
    if index < WARP:
        return from_lane(levels.size[0], index), from_lane(levels.size[1], index)
    return levels.pyramid.size_in_array(index)
