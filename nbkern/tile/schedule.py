"""Which tiles of the result a block takes, and which of their steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbkern.compiler import Parameter, Scalar, minimum, select
from nbkern.plan.block import ANY_CLUSTER
from nbkern.plan.dtypes import int32
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import BATCH_AXES
from nbkern.tile.divisor import Divisor, unravel
from nbkern.tile.threads import cluster_blocks, cluster_count, cluster_index, cluster_rank


@dataclass(frozen=True)
class Place:
    """Where a tile of the result starts. In a cluster at the edge, it may lie wholly outside."""

    batch: tuple[Scalar, ...]
    row: Scalar
    column: Scalar
    end: Scalar = field(default=None, kw_only=True)  # of its group's rows, if the rows come in groups

    def moved_to(self, column: Scalar) -> Place:
        return Place(self.batch, self.row, column, end=self.end)

    def matrix_of(self, array: Any) -> Any:
        """The one that the tile lies in, up to the last row that it may write."""
        return array[self.batch] if self.end is None else array[self.batch].ending_at(self.end)


@dataclass(frozen=True)
class Task(Place):
    """Some steps of a tile, one at least. If they are not all its steps, the sum goes to partial tile `slot`."""

    first_step: Scalar
    steps: Scalar
    depth: int
    is_partial: Scalar
    slot: Scalar

    def k(self, step: Scalar) -> Scalar:
        """The first term of the task's step with this number."""
        return (self.first_step + step) * self.depth


@dataclass(frozen=True)
class PlannedSchedule:
    """A kernel parameter that gives a block's tasks when looped over, filled by `division.argument(...)`.

    Patches are numbered down the columns of a band of rows, and bands run left and right in turn, so that those in
    flight share their operands in L2.
    """

    tiling: Tiling
    steps: Scalar = Parameter(int32)
    whole: Scalar = Parameter(int32)
    shared_steps: Scalar = Parameter(int32)
    pitch: Divisor = Divisor()
    quota: Divisor = Divisor()
    interleave: Divisor = Divisor()
    parts: Scalar = Parameter(int32)
    across: Scalar = Parameter(int32)
    whole_bands: Scalar = Parameter(int32)
    per_matrix: Divisor = Divisor()
    per_band: Divisor = Divisor()
    height: Divisor = Divisor()
    last_height: Divisor = Divisor()
    batch_lengths: tuple[Divisor, ...] = (Divisor(),) * (BATCH_AXES - 1)

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over a schedule")

    def cursor(self) -> _Cursor:
        start = self._sharing_worker() * self.quota.value
        end = minimum(start + self.quota.value, self.shared_steps)
        return _Cursor(self, cluster_index(self._cluster), start, end)

    def _sharing_worker(self) -> Scalar:
        """This cluster's number among those that share out steps."""
        cluster = cluster_index(self._cluster)
        part, patch = self.interleave.divide(cluster)
        return select(part < self.parts, patch * self.parts + part, cluster)

    def place(self, patch: Scalar, rank: Scalar) -> Place:
        matrix, patch = self.per_matrix.divide(patch)
        band, patch = self.per_band.divide(patch)
        choices = zip(self.height.divide(patch), self.last_height.divide(patch), strict=True)
        across, down = (select(band < self.whole_bands, *pair) for pair in choices)
        across = select(band % 2 == 0, across, self.across - 1 - across)
        return Place(unravel(matrix, self.batch_lengths), *self._corner(band * self.height.value + down, across, rank))

    @property
    def _cluster(self) -> int:
        return self.tiling.cluster

    def _corner(self, down: Scalar, across: Scalar, rank: Scalar) -> tuple[Scalar, Scalar]:
        return self.tiling.corner(down, across, rank)

    def shared_tile(self, index: Scalar) -> tuple[Place, Scalar, Scalar]:
        """Of the tiles whose steps were shared out, this one's place and its first and last slot.

        Its slots are a cluster's size apart.
        """
        cluster = self.tiling.cluster
        patch, rank = index // cluster, index % cluster
        first, last = (self.quota.divide(patch * self.pitch.value + step)[0] for step in (0, self.steps - 1))
        return self.place(self.whole + patch, rank), (first + patch) * cluster + rank, (last + patch) * cluster + rank


@dataclass(frozen=True)
class AnyClusterSchedule(PlannedSchedule):
    """Its launch says how a cluster's tiles lie."""

    cluster_rows: Divisor = Divisor()
    cluster_columns: Scalar = Parameter(int32)

    _cluster = ANY_CLUSTER

    def _corner(self, down: Scalar, across: Scalar, rank: Scalar) -> tuple[Scalar, Scalar]:
        further_across, further_down = self.cluster_rows.divide(rank)
        down, across = down * self.cluster_rows.value + further_down, across * self.cluster_columns + further_across
        return self.tiling.corner(down, across, 0)


@dataclass(frozen=True)
class _Cursor:
    schedule: PlannedSchedule
    patch: Scalar  # among the whole ones
    position: Scalar  # among the shared steps
    end: Scalar

    @property
    def more(self) -> Scalar:
        return (self.patch < self.schedule.whole) | (self.position < self.end)

    @property
    def item(self) -> Task:
        schedule, cluster = self.schedule, self.schedule._cluster
        is_partial, rank = self.patch >= schedule.whole, cluster_rank(cluster)
        shared, first = schedule.pitch.divide(self.position)
        place = schedule.place(select(is_partial, schedule.whole + shared, self.patch), rank)
        steps = select(is_partial, minimum(self.end - self.position, schedule.steps - first), schedule.steps)
        slot = (schedule._sharing_worker() + shared) * cluster_blocks(cluster) + rank
        first = select(is_partial, first, 0)
        return Task(place.batch, place.row, place.column, first, steps, schedule.tiling.depth, is_partial, slot)

    def following(self) -> _Cursor:
        schedule = self.schedule
        is_partial = self.patch >= schedule.whole
        patch = select(is_partial, self.patch, self.patch + cluster_count(schedule._cluster))
        next_patch_starts = (schedule.pitch.divide(self.position)[0] + 1) * schedule.pitch.value
        return _Cursor(schedule, patch, select(is_partial, next_patch_starts, self.position), self.end)
