"""An MMA whose steps are made one by one and added into float32 sums, each times the scales of its block.

FP8 needs it even with no scales, since the tensor cores keep only some 14 bits of their own sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Scalar, convert
from nbkern.plan.dtypes import float32, int32
from nbkern.plan.gemm import Promotion
from nbkern.tile.fragment import Fragment, FragmentLayout
from nbkern.tile.ring import Ring
from nbkern.tile.schedule import Task
from nbkern.tile.shared import SharedTile

Factors = tuple[tuple[Scalar, ...], ...]  # this thread's scales: of its rows, and of its columns


@dataclass(frozen=True)
class BlockScales:
    """A kernel parameter. Each array has a row for each block of rows or of columns, and a column for each of terms."""

    plan: Promotion | None
    parts: int  # of a tile's columns, which are multiplied in turn
    of_rows: Any = None  # a StridedArray or a PickedArray
    of_columns: Any = None

    def around(self, mma: Any, task: Task) -> Any:
        """The MMA for this task."""
        return mma if self.plan is None else Promoting(mma, self, task)

    def read(self, layout: FragmentLayout, task: Task, step: Scalar) -> Factors:
        assert self.plan is not None
        plan, block = self.plan, task.k(step) // self.plan.depth
        rows = [(task.row + row) // (plan.row_span or 1) for row in layout.thread_rows()]
        if plan.column_span == 1:
            columns = [task.column + layout.thread_column() + offset for offset in layout.column_offsets()]
        else:
            first, width = task.column + layout.warp_column(), layout.warp_columns // self.parts
            columns = [(first + part * width) // (plan.column_span or 1) for part in range(self.parts)]
        return tuple(
            () if array is None else tuple(array[task.batch].load(line, block) for line in lines)
            for array, lines in ((self.of_rows, rows), (self.of_columns, columns))
        )


@dataclass(frozen=True)
class Promoted:
    _sums: Fragment
    _step: Scalar
    _factors: Factors  # of that step; they are loaded during the one before

    def wait(self) -> Fragment:
        return self._sums


@dataclass(frozen=True)
class Promoting:
    """It is used as the `Wgmma` or `WarpMma` that it wraps, for the steps of one task."""

    _mma: Any
    _scales: BlockScales
    _task: Task

    def start(self, ring: Ring | None = None) -> Promoted:
        layout, step = self._mma.layout, convert(0, int32)
        return Promoted(Fragment.zeros(layout, float32), step, self._scales.read(layout, self._task, step))

    def issue(self, a: SharedTile, b: SharedTile, onto: Promoted, release: Any = None) -> Promoted:
        following, parts = self._scales.read(self._mma.layout, self._task, onto._step + 1), self._scales.parts
        mma, (by_row, by_column) = replace(self._mma, columns=self._mma.columns // parts), onto._factors
        pairs = zip(b.halves(), onto._sums.halves(), strict=True) if parts > 1 else [(b, onto._sums)]
        totals, share = [], len(by_column) // parts
        for index, (b_part, sums) in enumerate(pairs):
            product = mma.issue(a, b_part, release=release if index == parts - 1 else None).wait()
            totals.append(_added(sums, product, by_row, by_column[index * share :][:share]).pinned())
        return Promoted(Fragment.side_by_side(totals), onto._step + 1, following)


def _added(sums: Fragment, product: Fragment, by_row: tuple[Scalar, ...], by_column: tuple[Scalar, ...]) -> Fragment:
    terms, places = iter(product.registers), sums.layout.column_offsets()

    def add(total: Scalar, row: int, column: int) -> Scalar:
        of_column = by_column[places.index(column) % len(by_column)] if by_column else 1.0
        return total + convert(next(terms), float32) * ((by_row[row] if by_row else 1.0) * of_column)

    return sums.each(add)
