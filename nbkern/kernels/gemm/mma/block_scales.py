"""Scales that change along K.

Four lanes that need the same scales each load them for one of four steps, well ahead, and then pass them round. So a
load takes several scales from each line of the cache, whichever way they lie.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.plan import Promotion
from nbkern.tile import bool_, convert, device_function, lane_index
from nbkern.tile.experimental import (
    QUAD,
    FragmentLayout,
    Scalar,
    Task,
    ballot,
    capability,
    end_basic_block,
    from_lane,
    pinned,
)

Factors = tuple[Scalar, ...]
_STEPS_IN_A_FETCH = 16  # L2 reads 64 bytes of a row's scales at a time
_MODERATE = 2.0**63  # two scales from its inverse up to it have a normal product


@dataclass(frozen=True)
class BlockScales:
    """A kernel parameter. Each array has a row for each block of rows or of columns, and a column for each of terms."""

    plan: Promotion
    layout: FragmentLayout
    parts: int  # of a warp's columns
    of_rows: Any  # a StridedArray, an IndexedArray or None
    of_columns: Any

    def start(self, task: Task) -> HeldScales:
        """Before the first step."""
        first = self.load(task, 0)
        self.prefetch(task, 0)
        return HeldScales(first, first, convert(True, bool_))

    def prefetch(self, task: Task, step: Scalar) -> None:
        """Into L2, for 32 steps or more, since memory takes longer than four short steps."""
        (rows, columns), lane = self._lines(task), lane_index()
        for array, lines, ahead in (
            (self.of_rows, rows, lane % QUAD * _STEPS_IN_A_FETCH if self.plan.row_span == 1 else lane),
            (self.of_columns, columns, lane // QUAD * _STEPS_IN_A_FETCH if self.plan.column_span == 1 else lane),
        ):
            if array:
                for matrix, line in _from_first(array[task.batch], lines, task.k(step + ahead) // self.plan.depth):
                    matrix.prefetch(line, 0)

    def load(self, task: Task, step: Scalar) -> tuple[Factors, Factors]:
        """This lane's share of four steps' scales: those of its rows, and of its columns or of each span of them."""
        (rows, columns), lane = self._lines(task), lane_index()
        if capability()[0] == 10:  # its FP8 mma.sync is emulated, which leaves no registers to keep addresses in
            rows, columns = list(pinned(tuple(rows))), list(pinned(tuple(columns)))

        def share(array: Any, lines: list[Scalar], turn: Scalar) -> Factors:
            places = _from_first(array[task.batch], lines, task.k(step + turn) // self.plan.depth) if array else ()
            return tuple(matrix.load(line, 0) for matrix, line in places)

        return share(self.of_rows, rows, lane % QUAD), share(self.of_columns, columns, lane // QUAD % QUAD)

    def _lines(self, task: Task) -> tuple[list[Scalar], list[Scalar]]:
        """This thread's rows of each array."""
        plan, layout = self.plan, self.layout
        rows = [(task.row + row) // (plan.row_span or 1) for row in layout.thread_rows()]
        if plan.column_span == 1:
            return rows, [task.column + layout.thread_column() + offset for offset in layout.column_offsets()]
        first, width = task.column + layout.warp_column(), math.gcd(layout.warp_columns // self.parts, plan.column_span)
        return rows, [(first + at) // (plan.column_span or 1) for at in range(0, layout.warp_columns, width)]


@dataclass(frozen=True)
class HeldScales:
    present: tuple[Factors, Factors]
    _following: tuple[Factors, Factors]  # on their way
    are_moderate: Scalar  # in every lane of the warp, the product of two present ones stays in float32's range

    def for_step(self, scales: BlockScales, task: Task, step: Scalar) -> HeldScales:
        return _for_step(self, scales, task, step) if any(self.present) else self

    def of_step(self, step: Scalar) -> tuple[Factors, Factors]:
        (by_row, by_column), turn = self.present, step % QUAD
        by_row = tuple(from_lane(scale, turn, QUAD) for scale in by_row)
        return settled(by_row, tuple(from_lane(scale, turn * QUAD + lane_index() % QUAD) for scale in by_column))

    def moved_on(self, scales: BlockScales, task: Task, step: Scalar) -> HeldScales:
        # A plain copy would be made after the new loads, and so would wait for them.
        present = settled(*(tuple(scale + 0.0 for scale in side) for side in self._following))
        return HeldScales(present, scales.load(task, step + QUAD), _are_moderate(*present))


def _from_first(matrix: Any, lines: list[Scalar], block: Scalar) -> list[tuple[Any, Scalar]]:
    """Most lines are a constant apart, which saves multiplications."""
    moved = matrix.moved(lines[0], block)
    return [(moved, line - lines[0]) for line in lines]


def _are_moderate(by_row: Factors, by_column: Factors) -> Scalar:
    if not (by_row and by_column):
        return convert(True, bool_)
    tests = ((abs(it) > _MODERATE) | ((abs(it) < 1 / _MODERATE) & (it != 0)) for it in by_row + by_column)
    # Put so, ptxas lays the usual branch last, where it runs on into what follows.
    return ballot(functools.reduce(operator.or_, tests)) == 0


def settled(by_row: Factors, by_column: Factors) -> tuple[Factors, Factors]:
    """They are computed before anything that follows."""
    if scales := by_row + by_column:
        scales = pinned(scales)
        end_basic_block()
    return scales[: len(by_row)], scales[len(by_row) :]


@device_function
def _for_step(held: HeldScales, scales: BlockScales, task: Task, step: int) -> HeldScales:
    return held.moved_on(scales, task, step) if step % QUAD == 0 else held
