"""The schedule of a product that makes only the tiles on a list, which an earlier kernel wrote."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.kernels.gemm.batches.grouped import GroupedBatch
from nbkern.tile import block_count, block_index, bool_, convert, int32, int64
from nbkern.tile.experimental import (
    BATCH_AXES,
    CHUNK,
    POINTER,
    Divisor,
    Parameter,
    Place,
    Scalar,
    Task,
    Tiling,
    elements,
    unravel,
)


@dataclass(frozen=True)
class ChosenSchedule:
    """A kernel parameter that is used like a `PlannedSchedule`, for blocks in no cluster.

    A tile is four int32: its matrix, its place across `b` counted in tiles, its first row, and the end of its rows.
    """

    tiling: Tiling
    tiles: Scalar = Parameter(POINTER)
    count: Scalar = Parameter(POINTER)
    steps: Scalar = Parameter(int32)
    batch_lengths: tuple[Divisor, ...] = (Divisor(),) * (BATCH_AXES - 1)

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over a schedule")

    def cursor(self) -> _Cursor:
        return _Cursor(self, block_index(), *elements.load(self.count, int32))


@dataclass(frozen=True)
class _ChosenTask(Task):
    """Its sums go to the first columns of the result, which is one tile wide."""

    def moved_to(self, column: Scalar) -> Place:
        return super().moved_to(convert(0, int32))


@dataclass(frozen=True)
class _Cursor:
    schedule: ChosenSchedule
    tile: Scalar
    count: Scalar

    @property
    def more(self) -> Scalar:
        return self.tile < self.count

    @property
    def item(self) -> Task:
        schedule, tiling = self.schedule, self.schedule.tiling
        matrix, across, row, end = elements.load(schedule.tiles + convert(self.tile, int64) * CHUNK, int32, 4)
        place = unravel(matrix, schedule.batch_lengths), row, across * tiling.columns
        return _ChosenTask(*place, 0, schedule.steps, tiling.depth, convert(False, bool_), 0, end=end)

    def following(self) -> _Cursor:
        return replace(self, tile=self.tile + block_count())


class ChosenBatch(GroupedBatch):
    schedule = ChosenSchedule
