"""The schedule and the stores of a list of products, each of its own size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.kernels.listed import ListedMatrices, ListedTiles
from nbkern.tile import block_count, block_index, bool_, convert, int32
from nbkern.tile.experimental import ENTRIES, DType, Parameter, ParameterTable, Scalar, StridedAccess, Task, Tiling


@dataclass(frozen=True)
class ListedSchedule:
    """A kernel parameter that is used like a `PlannedSchedule`. Blocks take the tiles of all entries in turn."""

    tiles: ListedTiles
    depth: int
    steps: ParameterTable

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over a schedule")

    def cursor(self) -> _Cursor:
        return _Cursor(self, block_index())


@dataclass(frozen=True)
class _Cursor:
    schedule: ListedSchedule
    tile: Scalar

    @property
    def more(self) -> Scalar:
        return self.tile < self.schedule.tiles.count

    @property
    def item(self) -> Task:
        schedule, place = self.schedule, self.schedule.tiles.place(self.tile)
        steps = schedule.steps[place.batch[0]]
        return Task(place.batch, place.row, place.column, 0, steps, schedule.depth, convert(False, bool_), 0)

    def following(self) -> _Cursor:
        return _Cursor(self.schedule, self.tile + block_count())


class ListedBatch(EvenBatch):
    @staticmethod
    def schedule(tiling: Tiling) -> ListedSchedule:
        steps = ParameterTable.describe(Parameter(int32), ENTRIES)
        return ListedSchedule(ListedTiles.describe(tiling.rows, tiling.columns), tiling.depth, steps)

    def target(self, dtype: DType) -> ListedMatrices:
        return ListedMatrices.describe(StridedAccess(dtype))
