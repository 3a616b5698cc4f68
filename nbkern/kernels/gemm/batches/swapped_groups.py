"""A grouped product whose operands are swapped, so that the groups share the kernel's columns out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.kernels.gemm.batches.grouped import GroupedBatch, GroupedSchedule
from nbkern.kernels.indexed import Transposed
from nbkern.tile.experimental import DirectWriter, DType, Place, Scalar, Task, Tiling, end_basic_block


@dataclass(frozen=True)
class SwappedSchedule:
    """A kernel parameter that is used like a `PlannedSchedule`. A task's `end` is that of its columns."""

    unswapped: GroupedSchedule

    __iter__ = GroupedSchedule.__iter__

    def cursor(self) -> _Cursor:
        return _Cursor(self.unswapped.cursor())


@dataclass(frozen=True)
class _Cursor:
    unswapped: Any

    @property
    def more(self) -> Scalar:
        return self.unswapped.more

    @property
    def item(self) -> Task:
        task = self.unswapped.item
        return replace(task, row=task.column, column=task.row)

    def following(self) -> _Cursor:
        return _Cursor(self.unswapped.following())


def _schedule(tiling: Tiling) -> SwappedSchedule:
    return SwappedSchedule(GroupedSchedule(tiling.T))


@dataclass(frozen=True)
class _ColumnWriter(DirectWriter):
    def write(self, sums: Any, target: Any, place: Place) -> None:
        end_basic_block()  # or ptxas serializes the products of the mainloop
        super().write(sums, target, place)


class SwappedBatch(EvenBatch):
    direct_writer = _ColumnWriter
    schedule = staticmethod(_schedule)

    def target(self, dtype: DType) -> Transposed:
        return Transposed(GroupedBatch().target(dtype))
