"""Scales that change along K. They travel beside each stage's operands, so their latency is hidden with those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.plan.gemm import ScalesPlan
from nbkern.tile import thread_index
from nbkern.tile.experimental import ATOM_COLUMNS, FragmentLayout, Scalar, Scratch, StridedMatrix, Task

Factors = tuple[Scalar, ...]


@dataclass(frozen=True)
class BlockScales:
    """A kernel parameter. Each array has a row for each block of rows or of columns, and a column for each of terms."""

    plan: ScalesPlan | None = None
    scratch: Any = None  # a slab for each stage
    threads: int = 0  # that copy them
    of_rows: Any = None  # a StridedArray or a PickedArray
    of_columns: Any = None

    def looked_up(self, task: Task) -> TaskScales:
        """For the producer: the entries that this thread copies at each of the task's steps."""
        if (plan := self.plan) is None:
            return TaskScales((), self.scratch, task, 1)
        thread, promotion, entries = thread_index() % self.threads, plan.promotion, []
        sides = (
            (self.of_rows, 0, plan.rows, task.row, 1, promotion.row_span),
            (self.of_columns, plan.rows, plan.columns, task.column, plan.columns_apart, promotion.column_span),
        )
        for array, first_entry, count, first_line, apart, span in sides:
            for entry in (first + thread for first in range(0, count, self.threads)):
                line = array[task.batch].row((first_line + entry * apart) // span)
                entries.append((line, first_entry + entry, entry < count))
        return TaskScales(tuple(entries), self.scratch, task, promotion.depth)

    def by_row(self, stage: Any, layout: FragmentLayout) -> Factors:
        """One for each of this thread's rows, or none."""
        has_any = self.plan is not None and self.plan.rows > 0
        return tuple(stage.beside(self.scratch).read(row, 1)[0] for row in layout.thread_rows()) if has_any else ()

    def by_column(self, stage: Any, layout: FragmentLayout, first: int, count: int) -> Factors:
        """Among these of its warp's columns: one for each of this thread's, one for all, or none."""
        if self.plan is None or not self.plan.columns:
            return ()
        slab, apart = stage.beside(self.scratch).moved(self.plan.rows), self.plan.columns_apart
        if apart > 1:
            return slab.read((layout.warp_column() + first) // apart, 1)
        return sum((slab.read(layout.thread_column() + at, 2) for at in range(first, first + count, ATOM_COLUMNS)), ())


@dataclass(frozen=True)
class TaskScales:
    _entries: tuple[tuple[StridedMatrix, Scalar, Scalar], ...]  # a row of scales, its place, and whether there is one
    _scratch: Scratch
    _task: Task
    _depth: int

    def load(self, empty: Any, step: Scalar, needed: Scalar = True) -> None:
        """Start copying them, before the stage is committed."""
        for line, place, is_mine in self._entries:
            block = self._task.k(step) // self._depth
            empty.beside(self._scratch).copy_in(
                place, line.address(0, block), line.contains(0, block), is_mine & needed
            )
