"""Deals Hopper's tiles to its blocks: whole ones in full waves, and then parts of those that are left.

Blocks that share a tile take its queries in turn, not in ranges, so that all read the same ones from L2 at about the
same time. Stream-K would balance better, but lose that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.attention.backward.tile_iterators import Share
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import block_count, block_index, bool_, int32, maximum, minimum, select
from nbkern.tile.experimental import Divisor, Parameter, Scalar


@dataclass(frozen=True)
class Assignment:
    exists: Scalar
    tile: Task
    share: Share
    slot: Scalar  # for its partial sums; negative if it has the whole tile


@dataclass(frozen=True)
class Schedule:
    """A kernel parameter that gives a block's assignments when looped over.

    A unit is a tile or, if the work is `folded`, a long and a short one, so that under a causal mask all units take
    the same time. Each of the last `shared` units goes to `parts` blocks. A tile's place is its number in this order.
    """

    scheduler: TileScheduler
    tiles: Divisor = Divisor()  # of a head
    folded: Scalar = Parameter(bool_)
    whole: Scalar = Parameter(int32)  # units
    shared: Divisor = Divisor()
    parts: Scalar = Parameter(int32)
    turns: Scalar = Parameter(int32)  # one for each whole unit, and for each part of a shared one

    def __iter__(self) -> Iterator[Assignment]:
        raise TypeError("only a kernel's own `for` can loop over its work")

    def cursor(self) -> _Cursor:
        return _Cursor(self, block_index(), False)

    @property
    def tiles_per_unit(self) -> Scalar:
        return select(self.folded, 2, 1)

    @property
    def first_shared(self) -> Scalar:
        """A place."""
        return self.whole * self.tiles_per_unit

    def slot(self, place: Scalar, part: Scalar) -> Scalar:
        return (place - self.first_shared) * self.parts + part

    def tile_at(self, place: Scalar) -> Task:
        """With an odd number of tiles, a head's middle one shares a unit with the next head's."""
        at = self.tiles.divide(place)[1]
        first, last = place - at, self.tiles.value - 1
        rank = select(at < first % 2, last, at - first % 2)
        from_ends = first + select(rank % 2 == 0, rank // 2, last - rank // 2)
        return self.scheduler.task(select(self.folded, from_ends, place))

    def assignment(self, turn: Scalar, is_second: Scalar) -> Assignment:
        part, shared = self.shared.divide(maximum(turn - self.whole, 0))
        place, is_whole = (minimum(turn, self.whole) + shared) * self.tiles_per_unit + is_second, turn < self.whole
        tile = self.tile_at(minimum(place, self.scheduler.units - 1))
        # All the long tiles start at the last queries, and all the short ones end there, so they meet them in L2.
        share = Share(part, select(is_whole, 1, self.parts), descends=self.folded & ~is_second)
        exists = (place < self.scheduler.units) & (tile.queries > 0)
        return Assignment(exists, tile, share, select(is_whole, -1, self.slot(place, part)))


@dataclass(frozen=True)
class _Cursor:
    schedule: Schedule
    turn: Scalar
    is_second: Scalar

    @property
    def more(self) -> Scalar:
        return self.turn < self.schedule.turns

    @property
    def item(self) -> Assignment:
        return self.schedule.assignment(self.turn, self.is_second)

    def following(self) -> _Cursor:
        stays = select(self.is_second, False, self.schedule.folded)
        return _Cursor(self.schedule, select(stays, self.turn, self.turn + block_count()), stays)
