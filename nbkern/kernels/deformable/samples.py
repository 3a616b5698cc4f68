"""From a sampling location to the four pixels around it, and their weights."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.deformable.levels import Level
from nbkern.kernels.deformable.plan import Sampling
from nbkern.kernels.deformable.spans import Row, Span, Starts, Stretch
from nbkern.kernels.deformable.teams import Team
from nbkern.tile import convert, select, thread_index, uint32
from nbkern.tile.experimental import DType, Scalar, StridedAccess, StridedArray, StridedMatrix, bind, elements

_integer, _math = bind("integer"), bind("math")

CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # rows and columns from the upper left one
Channels = tuple[Scalar, ...]  # a thread's


@dataclass(frozen=True)
class Points:
    """A kernel parameter: locations and weights, or their gradients. Each team has a matrix of them."""

    round: int
    locations: StridedArray  # the address of a location is that of its x, and its y comes next
    weights: StridedArray

    @classmethod
    def describe(cls, plan: Sampling) -> Points:
        return cls(
            plan.round, *(StridedArray.describe(StridedAccess(it)) for it in (plan.location_dtype, plan.weight_dtype))
        )

    def span(self, level: Level) -> Span:
        return Row(level, self.weights.columns)

    def of(self, team: Team) -> TeamPoints:
        place = team.head, team.query, team.batch
        return TeamPoints(self.round, self.locations[place], self.weights[place], team.exists)


@dataclass(frozen=True)
class RaggedPoints(Points):
    """For levels that differ in their numbers of points."""

    starts: Starts

    def span(self, level: Level) -> Stretch:
        return self.starts.stretch(level, self.weights.columns)


@dataclass(frozen=True)
class TeamPoints:
    round: int
    locations: StridedMatrix
    weights: StridedMatrix
    exists: Scalar

    def fetch(self, row: Scalar, column: Scalar) -> Point:
        exists, dtypes = self.exists & self.weights.contains(row, column), self._dtypes
        location = elements.load_words(self.locations.near_address(row, column), 2 * dtypes[0].itemsize, exists)
        weight = elements.load_words(self.weights.near_address(row, column), dtypes[1].itemsize, exists)
        return Point(self.round, dtypes, location, weight, exists)

    def first_round(self) -> Point:
        return self.fetch(0, thread_index() % self.round)

    def round_after(self, span: Span, first: Scalar) -> Point:
        """This lane's point in the round after the one that starts at column `first`."""
        row, column = span.round_after(first + self.round)
        return self.fetch(row, column + thread_index() % self.round)

    def probe(self, span: Span, number: Scalar) -> Sample:
        """One of the level's samples, for any number."""
        column = span.cycled(number)
        return self.fetch(span.row, column).on(span.level, span.includes(column))

    def store(self, span: Span, column: Scalar, location: tuple[Scalar, ...], weight: Scalar, active: Scalar) -> None:
        exists = active & self.exists & self.weights.contains(span.row, column) & span.includes(column)
        elements.store(self.locations.near_address(span.row, column), self._dtypes[0], location, exists)
        elements.store(self.weights.near_address(span.row, column), self._dtypes[1], (weight,), exists)

    @property
    def _dtypes(self) -> tuple[DType, DType]:
        return self.locations.access.dtype, self.weights.access.dtype


@dataclass(frozen=True)
class Point:
    """A location and its weight, on their way from memory."""

    round: int
    dtypes: tuple[DType, DType]
    location: elements.Words
    weight: elements.Words
    exists: Scalar

    def in_round(self, span: Span, first: Scalar) -> Sample:
        """A level's last round may reach into the next level's points, which do not count in it."""
        return self.on(span.level, span.includes(first + thread_index() % self.round))

    def on(self, level: Level, belongs: Scalar) -> Sample:
        x, y = elements.unpack(self.location, self.dtypes[0], 2)
        (column, right, columns), (row, lower, rows) = _between(x, level.width), _between(y, level.height)
        inside = (self.exists & belongs & rows[down] & columns[across] for down, across in CORNERS)
        corners = sum(select(is_inside, 1 << corner, 0) for corner, is_inside in enumerate(inside))
        (weight,) = elements.unpack(self.weight, self.dtypes[1], 1)
        return Sample(self.round, row, column, corners, right, lower, weight)


def _between(location: Scalar, size: Scalar) -> tuple[Scalar, Scalar, list[Scalar]]:
    """The pixel before a location, the share of the one after it, and whether each of the two is in the map."""
    position = location * convert(size, location.dtype) - 0.5
    before = elements.round_down(position)
    inside = [(convert(before + step, uint32) < convert(size, uint32)) & (position == position) for step in (0, 1)]
    return before, position - convert(before, position.dtype), inside


@dataclass(frozen=True)
class Sample:
    """If no corner is in the map, its other fields may hold anything."""

    round: int
    row: Scalar  # of the upper left corner
    column: Scalar
    corners: Scalar  # a bit for each of CORNERS that is in the map
    right: Scalar  # the share of the right column
    lower: Scalar
    weight: Scalar

    def unless(self, test: Scalar) -> Sample:
        return replace(self, corners=select(test, 0, self.corners))

    def mix(self) -> Mix:
        return Mix(self.round, self.right, (1 - self.lower) * self.weight, self.lower * self.weight)


@dataclass(frozen=True)
class Mix:
    """A sample's four weights, as the three numbers that are cheapest to pass between lanes."""

    round: int
    right: Scalar
    upper: Scalar
    lower: Scalar

    def of_point(self, point: int) -> Mix:
        return Mix(self.round, *(of_point(share, point, self.round) for share in (self.right, self.upper, self.lower)))

    @property
    def weights(self) -> tuple[Scalar, ...]:
        """Of CORNERS."""
        return tuple((self.upper, self.lower)[down] * (1 - self.right, self.right)[across] for down, across in CORNERS)

    def added_to(self, sums: Channels, corners: list[Channels], counted: list[Scalar]) -> Channels:
        """A corner that is not counted may hold anything."""
        for weight, values, counts in zip(self.weights, corners, counted, strict=True):
            pairs = zip(sums, values, strict=True)
            sums = tuple(_math.add_product(total, weight, value, counts, type=total.dtype) for total, value in pairs)
        return sums


def of_point(value: Scalar, point: int, points: int) -> Scalar:
    """What the lane that located this point of a round of so many has."""
    return elements.from_lane(value, point, points)


def in_map(corners: Scalar) -> list[Scalar]:
    """A test for each of CORNERS, from a sample's bits."""
    return [_integer.share_a_bit(corners, 1 << corner) for corner in range(len(CORNERS))]
