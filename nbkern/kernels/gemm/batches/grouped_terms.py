"""The schedule of a product whose batch entries share K out, by sizes that only the device knows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.kernels.counts import Counts
from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.tile import block_count, bool_, convert, int32, maximum, select
from nbkern.tile.experimental import Parameter, PlannedSchedule, Scalar, Task, Tiling, cluster_rank


@dataclass(frozen=True)
class TermSchedule:
    """A kernel parameter that is used like a `PlannedSchedule`, whose tiles it takes. Each gets its group's steps.

    A task has a step at least, so that of an empty group lies beyond the operands' edge, where all reads as zero.
    """

    tiles: PlannedSchedule
    starts: Counts = Counts()  # of each group's terms, and the end of the last. They are whole steps
    terms: Scalar = Parameter(int32)

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over a schedule")

    def cursor(self) -> _Cursor:
        return _Cursor(self, self.tiles.cursor().patch)


@dataclass(frozen=True)
class _Cursor:
    schedule: TermSchedule
    patch: Scalar

    @property
    def more(self) -> Scalar:
        return self.patch < self.schedule.tiles.whole

    @property
    def item(self) -> Task:
        schedule, tiling = self.schedule, self.schedule.tiles.tiling
        place = schedule.tiles.place(self.patch, cluster_rank(tiling.cluster))
        first, end = (schedule.starts.read(place.batch[0] + at, 0, 0, schedule.terms) // tiling.depth for at in (0, 1))
        span = select(first < end, first, schedule.terms // tiling.depth), maximum(end - first, 1)
        return Task(place.batch, place.row, place.column, *span, tiling.depth, convert(False, bool_), 0)

    def following(self) -> _Cursor:
        return replace(self, patch=self.patch + block_count() // self.schedule.tiles.tiling.cluster)


class TermBatch(EvenBatch):
    @staticmethod
    def schedule(tiling: Tiling) -> TermSchedule:
        return TermSchedule(PlannedSchedule(tiling))
