"""An `a` whose rows are added up as its tiles pass through shared memory.

The tiles of one row of the result see the same steps of `a`, and take them in turn. Each step's totals go to a place of
their own, so a thread keeps nothing between steps, and any division of K gives the same parts.
`add_totals` joins them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.prologue import Passage
from nbkern.tile import SharedTile, bool_, float32, lane_index, when
from nbkern.tile.experimental import (
    QUAD,
    Divisor,
    FragmentLayout,
    Parameter,
    Scalar,
    StridedAccess,
    StridedArray,
    Task,
    fence_for_async,
)


@dataclass(frozen=True)
class Totals(Passage):
    """A kernel parameter, in the place of a `Prologue`."""

    parts: StridedArray  # a row for each step, and a column for each row of `a`
    layout: FragmentLayout  # of the sums
    tiles_across: Divisor = Divisor()
    starts_early: Scalar = Parameter(bool_)

    def start(self, task: Task) -> Totalling:
        return Totalling(self, task)


@dataclass(frozen=True)
class Totalling:
    totals: Totals
    task: Task

    def of(self, stage: Any, step: Scalar) -> SharedTile:
        a, task, layout, place = stage.a, self.task, self.totals.layout, self.task.first_step + step
        _, turn = self.totals.tiles_across.divide(place)
        with when(turn * layout.shape[1] == task.column + layout.warp_column()):  # one warp of those side by side
            sums = a.fragment(replace(layout, bands_across=1), 0, a.tile.columns).row_sum()
            fence_for_async()  # the product releases the stage, and does not wait for these loads
            with when(lane_index() % QUAD == 0):
                for row, total in zip(layout.thread_rows(), sums.registers, strict=True):
                    self.totals.parts[task.batch].store(place, task.row + row, total)
        return a


class TotalledLoader(DenseLoader):
    def prologue(self, plan: Gemm, layout: FragmentLayout) -> Totals:
        return Totals(StridedArray.describe(StridedAccess(float32)), layout)
