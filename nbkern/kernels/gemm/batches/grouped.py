"""The schedule and the stores of a product whose rows come in groups, of sizes that only the device knows.

Every thread walks the sizes itself, so there is no table of tiles to build first, and a graph replays with new sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.kernels.counts import Counts
from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.kernels.gemm.batches.row_writer import RowWriter
from nbkern.kernels.indexed import IndexedArray
from nbkern.tile import Tile, block_count, block_index, bool_, convert, device_function, int32, minimum, uint32
from nbkern.tile.experimental import (
    BATCH_AXES,
    Divisor,
    DType,
    Parameter,
    Scalar,
    StridedAccess,
    Task,
    Tiling,
    cluster_rank,
)


@dataclass(frozen=True)
class GroupedSchedule:
    """A kernel parameter that is used like a `PlannedSchedule`, filled by `grouped_argument`. A group is a batch entry.

    Each group's tiles start at its own first row. Clusters take the patches of all groups in turn, and each thread
    walks through the sizes as it goes. A negative size counts as 0, and the groups end with the last row.
    """

    tiling: Tiling
    sizes: Counts = Counts()
    groups: Scalar = Parameter(int32)
    rows: Scalar = Parameter(int32)
    steps: Scalar = Parameter(int32)
    across: Scalar = Parameter(int32)
    height: Scalar = Parameter(int32)  # of a band of patches, which are numbered down its columns
    per_band: Divisor = Divisor()

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over a schedule")

    def cursor(self) -> _Cursor:
        return self.cursor_at(block_index() // self.tiling.cluster)

    def cursor_at(self, patch: Scalar) -> _Cursor:
        group, start, end = (convert(it, int32) for it in (-1, 0, 0))
        return _in_its_group(_Cursor(self, patch, group, start, end))


@dataclass(frozen=True)
class _Cursor:
    schedule: GroupedSchedule
    patch: Scalar  # counted from the group's first
    group: Scalar
    start: Scalar  # of the group's rows
    end: Scalar

    @property
    def more(self) -> Scalar:
        return (self.group < self.schedule.groups) & (self.start < self.schedule.rows)

    @property
    def item(self) -> Task:
        schedule, tiling = self.schedule, self.schedule.tiling
        band, patch = schedule.per_band.divide(self.patch)
        height = minimum(schedule.height, self._down - band * schedule.height)
        across = convert(convert(patch, uint32) // convert(height, uint32), int32)
        row, column = tiling.corner(
            band * schedule.height + patch - across * height, across, cluster_rank(tiling.cluster)
        )
        batch = (self.group, *[0] * (BATCH_AXES - 1))
        return Task(
            batch, self.start + row, column, 0, schedule.steps, tiling.depth, convert(False, bool_), 0, end=self.end
        )

    def following(self) -> _Cursor:
        return _in_its_group(replace(self, patch=self.patch + block_count() // self.schedule.tiling.cluster))

    @property
    def is_beyond_group(self) -> Scalar:
        return self.more & (self.patch >= self._down * self.schedule.across)

    def in_next_group(self) -> _Cursor:
        schedule, group = self.schedule, self.group + 1
        size = schedule.sizes.read(group, 0, 0, schedule.rows - self.end, group < schedule.groups)
        return _Cursor(schedule, self.patch - self._down * schedule.across, group, self.end, self.end + size)

    @property
    def _down(self) -> Scalar:
        rows = self.schedule.tiling.rows * self.schedule.tiling.cluster_rows
        return convert(convert(self.end - self.start + rows - 1, uint32) // rows, int32)


@device_function
def _in_its_group(cursor: _Cursor) -> _Cursor:
    while cursor.is_beyond_group:
        cursor = cursor.in_next_group()
    return cursor


class GroupedBatch(EvenBatch):
    schedule: type = GroupedSchedule
    staging_writer = RowWriter

    def target(self, dtype: DType) -> IndexedArray:
        return IndexedArray.describe(StridedAccess(dtype))

    def staged_target(self, piece: Tile) -> IndexedArray:
        return self.target(piece.dtype)
