"""Deals a `TileScheduler`'s units out to persistent blocks, so that under a causal mask all end together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import block_count, block_index, bool_, convert, int32, select
from nbkern.tile.experimental import Divisor, Parameter, Scalar


@dataclass(frozen=True)
class Schedule:
    """A kernel parameter that gives a block's tasks when looped over. A head's units run from its longest down.

    The first heads go in pairs: a block takes a unit of one, and in the next wave its mirror image in the other. So
    each two waves take all blocks equally long, and few heads share L2 at a time. The units of the other heads are
    sorted, longest first, and dealt back and forth. With one sorted "head" and no pairs, the order is the plain one.
    """

    scheduler: TileScheduler
    per_head: Divisor = Divisor()  # units
    paired_waves: Scalar = Parameter(int32)
    pairs: Scalar = Parameter(int32)  # of units
    sorted_heads: Divisor = Divisor()

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over its work")

    def cursor(self) -> _Cursor:
        return self.at(0)

    def at(self, wave: Scalar) -> _Cursor:
        """The last two paired waves may have no pair for this block."""
        pair, is_odd = (wave >> 1) * block_count() + block_index(), wave & 1 != 0
        is_paired, length = pair < self.pairs, self.per_head.value
        place = self.per_head.divide(pair)[1]
        paired_unit = 2 * (pair - place) + select(is_odd, 2 * length - 1 - place, place)

        wave = select(~is_paired & (wave < self.paired_waves), self.paired_waves, wave)
        turn = select(is_odd, block_count() - 1 - block_index(), block_index())
        position = (wave - self.paired_waves) * block_count() + turn
        rank, head = self.sorted_heads.divide(position)
        more = is_paired | (position < self.scheduler.units - 2 * self.pairs)
        return _Cursor(self, wave, select(is_paired, paired_unit, 2 * self.pairs + head * length + rank), more)


@dataclass(frozen=True)
class OneTask:
    """A kernel parameter, for a grid with a block for each unit. The compiler sees that its loop is none."""

    scheduler: TileScheduler

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over its work")

    def cursor(self) -> _Once:
        return _Once(self.scheduler, convert(True, bool_))


@dataclass(frozen=True)
class _Once:
    scheduler: TileScheduler
    more: Scalar

    @property
    def item(self) -> Task:
        return self.scheduler.only_task()

    def following(self) -> _Once:
        return _Once(self.scheduler, convert(False, bool_))


@dataclass(frozen=True)
class _Cursor:
    schedule: Schedule
    wave: Scalar
    unit: Scalar
    more: Scalar

    @property
    def item(self) -> Task:
        return self.schedule.scheduler.task(self.unit)

    def following(self) -> _Cursor:
        return self.schedule.at(self.wave + 1)
