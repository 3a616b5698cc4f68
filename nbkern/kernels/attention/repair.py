"""Makes again, slowly, the rows of a result that came out infinite or NaN, or that met a key with no page.

The mainloops sum the weighted values before they divide, which can overflow, and they give an excluded key a weight of
zero, which does not hide NaN. They take a missing key for zeros. All that is rare, so a warp looks only when done.
It takes a row at a time, straight from global memory: each lane scores one key, and then sums some of the columns.

To look for missing pages in the mainloop would cost a fifth of its speed. float16 needs this only with pages or a
`score_mod`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.by_lane import dot, one_row
from nbkern.kernels.attention.caches import by_rows
from nbkern.kernels.attention.means import WeightedSum
from nbkern.kernels.attention.output import Output
from nbkern.kernels.attention.paged import PagedSource
from nbkern.kernels.attention.plan import Attention
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.sources import KeySource
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.reductions import exp, larger
from nbkern.tile import Fragment, convert, device_function, lane_index, maximum, minimum, select, sync_warp
from nbkern.tile.experimental import (
    ATOM_ROWS,
    WARP,
    DType,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    any_lane,
    from_lane,
    over_lanes,
    sum_over_lanes,
)


@dataclass(frozen=True)
class Repair:
    """A kernel parameter."""

    columns: int  # of the result, that a task makes
    q: StridedArray
    k: KeySource
    v: KeySource

    @classmethod
    def describe(cls, plan: Attention) -> Repair | None:
        q, source = StridedArray.describe(StridedAccess(plan.dtype)), by_rows(plan)
        return cls(plan.own_columns, q, source, source) if plan.repairs else None

    def row(self, scorer: Scorer, out: Output, task: Task, number: Scalar, column: Scalar) -> _Row:
        """`number` counts the warp's own rows."""
        layout = scorer.layout
        row = layout.warp_row() + number // ATOM_ROWS * layout.strip_pitch + number % ATOM_ROWS
        (batch, query, exists), column = task.locate_row(row), column + lane_index()
        result = replace(out.row_of(out.result, task, row).moved(0, column), rows=select(exists, 1, 0))
        by_lane = replace(scorer.for_task(task), layout=one_row(row))
        return _Row(self, by_lane, out, task, self.q[batch].moved(query, 0), column, result)


def has_gaps(repair: Repair | None, scorer: Scorer, task: Task) -> Scalar:
    """Whether a key that some row of the task sees has no page. A whole warp calls it."""
    if repair is None or not isinstance(repair.k, PagedSource):
        return False
    first = scorer.first_block(task)
    low, high = _within(first, (task.window_of(0)[0], task.window_of(task.queries - 1)[1]))
    return repair.k.has_gaps(task, (low, select(first.exists, high, low)))


def _within(first: KeyBlock, keys: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
    """Of a range, what lies in the blocks from the task's first on."""
    return maximum(keys[0], first.lowest * first.size), minimum(keys[1], first.first_key + first.size)


def repair_rows(repair: Repair | None, scorer: Scorer, out: Any, task: Task, column: Scalar = 0) -> None:
    """Each warp calls it, with all its lanes, after it has written the task."""
    if repair is not None:
        sync_warp()
        out.use_for(task, lambda own: _repair_rows(repair, scorer, own, task, column))


@dataclass(frozen=True)
class _Row:
    arrays: Repair
    scorer: Scorer
    out: Output
    task: Task
    q: StridedMatrix
    column: Scalar  # this lane's first
    result: StridedMatrix  # from there on

    @property
    def dtype(self) -> DType:
        return self.scorer.scale.dtype

    @property
    def is_finite(self) -> Scalar:
        zeros = [self.result.load(0, column) * 0.0 for column in self._own_columns]
        return ~any_lane(sum(zeros[1:], zeros[0]) != 0)

    def keys_within(self, first: KeyBlock) -> tuple[Scalar, Scalar]:
        return _within(first, self.task.window_of(self.task.scheduler.packed.divide(self._number)[0]))

    def score(self, first_key: Scalar, end: Scalar) -> Scalar:
        """Of this lane's key."""
        key = first_key + lane_index()
        k = self.arrays.k.row(self.task, key, key < end)
        product = Fragment(self.scorer.layout, self.dtype, (dot(self.q, k, convert(0, self.dtype)),))
        return select(k.has_row(0), self.scorer.single(product, self.task, first_key), -math.inf)

    def dropped(self, weight: Scalar, first_key: Scalar) -> Scalar:
        """Of this lane's key."""
        pattern = self.scorer.pattern_for(self.task)
        return select(pattern.keeps(first_key + lane_index()), weight, 0.0) if pattern else weight

    def zeros(self) -> tuple[WeightedSum, ...]:
        return (WeightedSum.zero(self.dtype),) * len(self._own_columns)

    def added(self, sums: tuple[WeightedSum, ...], weight: Scalar, key: Scalar) -> tuple[WeightedSum, ...]:
        v = self.arrays.v.row(self.task, key).moved(0, self.column)
        return tuple(it.plus(weight, v.load(0, at)) for it, at in zip(sums, self._own_columns, strict=True))

    def write(self, sums: tuple[WeightedSum, ...], top: Scalar, total: Scalar) -> None:
        factor = self.out.finish_row(
            self.task, self._number, top * self.scorer.remaining_scale, total, self.column == 0
        )
        for summed, column in zip(sums, self._own_columns, strict=True):
            self.result.store(0, column, summed.over(total) * factor)

    @property
    def _number(self) -> Scalar:
        """In the tile."""
        return self.scorer.layout.thread_rows()[0]

    @property
    def _own_columns(self) -> range:
        return range(0, self.arrays.columns, WARP)


@device_function
def _repair_rows(repair: Repair, scorer: Scorer, out: Output, task: Task, column: int) -> None:
    first, is_spoilt = scorer.first_block(task), has_gaps(repair, scorer, task)
    for number in range(scorer.layout.strips * ATOM_ROWS):
        row = repair.row(scorer, out, task, number, column)
        if row.is_finite & ~(row.result.has_row(0) & is_spoilt):
            continue
        start, end = row.keys_within(first)
        top, total, sums = convert(-math.inf, row.dtype), convert(0, row.dtype), row.zeros()
        for turn in range(2):  # the first finds the maximum, so that no sum is ever rescaled
            for key in range(start, end, WARP):
                score = row.score(key, end)
                if turn == 0:
                    top = over_lanes(larger, larger(top, score))
                    continue
                weight = select(score == -math.inf, 0.0, exp((score - top) * scorer.remaining_scale))
                total += weight
                weight = row.dropped(weight, key)
                for lane in range(WARP):
                    if from_lane(score, lane) != -math.inf:
                        sums = row.added(sums, from_lane(weight, lane), key + lane)
        row.write(sums, top, sum_over_lanes(total))
