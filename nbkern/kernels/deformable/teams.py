"""Which query, head and channels each team of threads serves."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.compiler import Parameter, Scalar, convert, device_function
from nbkern.kernels.deformable.levels import Levels
from nbkern.plan.deformable import Sampling
from nbkern.plan.dtypes import bool_, int32, uint32
from nbkern.tile.divisor import Divisor, unravel
from nbkern.tile.strided import StridedArray
from nbkern.tile.threads import thread_index

_STRIP = 16  # rows


@dataclass(frozen=True)
class Team:
    plan: Sampling
    batch: Scalar
    head: Scalar
    query: Scalar
    exists: Scalar
    first_channel: Scalar

    @property
    def channel(self) -> Scalar:
        """The first of this thread's."""
        return self.first_channel + thread_index() % self.plan.lanes * self.plan.run

    def zeros(self) -> tuple[Scalar, ...]:
        return (convert(0, self.plan.sum_dtype),) * self.plan.run

    def at_channel(self, first: Scalar) -> Team:
        return replace(self, first_channel=first)

    def load(self, array: StridedArray) -> tuple[Scalar, ...]:
        """This thread's channels of a (batch, heads, queries, channels) array."""
        return array[self.head, self.batch, 0].with_adjacent_columns().load_run(self.query, self.channel, self.plan.run)

    def store(self, array: StridedArray, values: tuple[Scalar, ...]) -> None:
        array[self.head, self.batch, 0].with_adjacent_columns().store_run(self.query, self.channel, values)


@dataclass(frozen=True)
class Teams:
    """A kernel parameter. A tile is some neighbouring queries, of few heads, so that its samples share pixels."""

    plan: Sampling
    tiles: Scalar = Parameter(int32)
    shape: tuple[Divisor, ...] = (Divisor(),) * 4  # parts of the channels, groups of heads, tiles of queries, groups
    side_by_side: Divisor = Divisor()  # heads in a tile
    queries: Scalar = Parameter(int32)
    queries_are_pixels: Scalar = Parameter(bool_)

    def team(self, tile: Scalar, number: Scalar, levels: Levels) -> Team:
        part, inner, queries, outer, batch = unravel(tile, self.shape)
        query, head = self.side_by_side.divide(queries * self.plan.teams + number)
        head += (outer * self.shape[1].value + inner) * self.side_by_side.value
        ordered = _in_strips(levels, query, self.queries_are_pixels)
        return Team(self.plan, batch, head, ordered, query < self.queries, part * self.plan.channels)


@device_function
def _in_strips(levels: Levels, query: int, queries_are_pixels: bool) -> int:
    """Walks each level in strips of rows, a column at a time, so that a tile's queries are a patch of the image."""
    if not queries_are_pixels:
        return query
    start, height, width = query, 1, 1
    for level in levels:
        if level.start <= query < level.end:
            start, height, width = level.start, level.height, level.width
    top = _quotient(query - start, width) // _STRIP * _STRIP
    rows, within = min(height - top, _STRIP), query - start - top * width
    column = _quotient(within, rows)
    return start + (top + within - column * rows) * width + column


def _quotient(count: Scalar, size: Scalar) -> Scalar:
    return convert(convert(count, uint32) // convert(size, uint32), int32)
