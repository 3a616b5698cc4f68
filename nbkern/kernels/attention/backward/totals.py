"""Finds the largest score and the weights' total again, for queries whose lse is too coarse to give their weights.

It multiplies as the gradients' kernels do, since one bit of such a score can change its weight many times over.
Few calls have such a query, so a block first looks at the marks of all its tiles at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from nbkern.kernels.attention.arithmetic import LOG2_E, exp2, log
from nbkern.kernels.attention.backward.derivatives import Scores, below
from nbkern.kernels.attention.backward.plan import Totals
from nbkern.kernels.attention.backward.row_stats import HAS_COARSE, LSE, REFERENCE, Marks, RowStats
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.kernels.reductions import larger
from nbkern.tile import Fragment, WarpMma, block_count, block_index, convert, lane_index, select, sync_block
from nbkern.tile.experimental import (
    QUAD,
    WARP,
    DType,
    FragmentLayout,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    ScalarMma,
    StridedAccess,
    StridedArray,
    any_lane,
    fill,
    over_lanes,
    sum_over_lanes,
)

Terms = tuple[StridedArray, tuple[Scalar, ...], Scalar]  # q or k, a batch and a first line
Add = Callable[[Fragment, tuple[Terms, Terms], Scalar], Fragment]


@dataclass(frozen=True)
class _Total:
    """Of this thread's part of a row."""

    top: Scalar
    total: Scalar

    @classmethod
    def of_nothing(cls, dtype: DType) -> _Total:
        return cls(convert(-math.inf, dtype), convert(0, dtype))

    def with_scores(self, scores: list[Scalar]) -> _Total:
        top = over_lanes(larger, functools.reduce(larger, scores, self.top), QUAD)
        base = select(top == -math.inf, 0.0, top)
        decay, *weights = (exp2(below(score, base) * LOG2_E) for score in (self.top, *scores))
        return _Total(top, sum(weights, self.total * decay))


def _by_tensor_cores(plan: Totals, block: PlannedBlock) -> tuple[FragmentLayout, Add]:
    ring, mma = block.pipeline("terms"), WarpMma(plan.rows, plan.keys, plan.dtype, plan.warps, 1)

    def add(sums: Fragment, terms: tuple[Terms, Terms], column: Scalar) -> Fragment:
        empty = ring.acquire()
        empty.q.load(*terms[0], column)
        empty.k.load(*terms[1], column)
        empty.commit()
        stage = ring.wait()
        return mma.issue(stage.q, stage.k.T, onto=sums).wait()

    return mma.layout, add


def _by_scalars(plan: Totals, block: PlannedBlock) -> tuple[FragmentLayout, Add]:
    mma = ScalarMma(plan.warps, plan.keys, plan.sum_dtype)

    def add(sums: Fragment, terms: tuple[Terms, Terms], column: Scalar) -> Fragment:
        q, k = (block.scratch(name)[0] for name in "qk")
        sync_block()
        for tile, (array, batch, line) in zip((q, k), terms, strict=True):
            fill(tile, array[batch].moved(line, column).load, block.plan.threads)
        sync_block()
        return mma.add(q, k.T, sums)

    return mma.layout, add


def build(plan: Totals) -> Kernel:
    block = PlannedBlock(plan.block)
    layout, add = (_by_tensor_cores if plan.on_tensor_cores else _by_scalars)(plan, block)

    def no_totals() -> tuple[_Total, ...]:
        return (_Total.of_nothing(plan.sum_dtype),) * len(layout.thread_rows())

    def no_products() -> Fragment:
        return Fragment.zeros(layout, plan.sum_dtype)

    def terms_of(q: StridedArray, k: StridedArray, task: Task, keys: KeyBlock) -> tuple[Terms, Terms]:
        return (q, (task.head, *task.batch), task.first_query), (k, task.key_batch, task.first_key + keys.first_key)

    def added(
        totals: tuple[_Total, ...], products: Fragment, scorer: Scorer, task: Task, keys: KeyBlock
    ) -> tuple[_Total, ...]:
        scores = Scores.of(scorer, products, (task, keys)).final.each(lambda x, *_: x * scorer.remaining_scale)
        return tuple(total.with_scores(scores.row(row)) for row, total in enumerate(totals))

    def record(stats: RowStats, task: Task, totals: tuple[_Total, ...], tolerance: Scalar) -> None:
        for row, part in zip(layout.thread_rows(), totals, strict=True):
            logarithm = log(sum_over_lanes(part.total, QUAD))
            given = stats.load(task, row, REFERENCE, (row < task.queries) & (lane_index() % QUAD == 0))
            is_writer = (given != 0) & (abs(part.top + logarithm - given) < tolerance * abs(given))
            stats.store(task, row, REFERENCE, part.top, is_writer)
            stats.store(task, row, LSE, logarithm * LOG2_E + stats.headroom, is_writer)

    def attention_totals(
        q: StridedArray,
        k: StridedArray,
        stats: RowStats,
        marks: Marks,
        scorer: Scorer,
        tolerance: float,
        scheduler: TileScheduler,
    ) -> None:
        """A given lse that is not within the relative `tolerance` of these keys' own covers others, and stays."""
        block.enter()
        has_coarse = False
        for first in range(block_index(), scheduler.units, WARP * block_count()):
            mine = first + lane_index() * block_count()
            has_coarse |= marks.load(mine, HAS_COARSE, mine < scheduler.units) != 0
        if any_lane(has_coarse):
            for unit in range(block_index(), scheduler.units, block_count()):
                if marks.load(unit, HAS_COARSE) != 0:
                    task, totals = scheduler.task(unit, False), no_totals()
                    keys = scorer.first_block(task)
                    while keys.exists:
                        products = no_products()
                        for column in range(0, q.columns, plan.dim):
                            products = add(products, terms_of(q, k, task, keys), column)
                        totals = added(totals, products, scorer, task, keys)
                        keys = keys.following()
                    record(stats, task, totals, tolerance)

    arrays = dict.fromkeys("qk", StridedArray.describe(StridedAccess(plan.dtype)))
    others = {"stats": RowStats.describe(plan.stats), "marks": Marks(), "scorer": Scorer.describe(plan, layout)}
    return Kernel(
        attention_totals,
        block.plan,
        {**arrays, **others, "tolerance": Parameter(plan.sum_dtype), "scheduler": TileScheduler()},
    )
