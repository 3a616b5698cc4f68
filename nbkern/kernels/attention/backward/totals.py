"""Finds the largest score and the weights' total again, for queries whose lse is too coarse to give their weights.

It multiplies as the gradients' kernels do, since one bit of such a score can change its weight many times over.
Few calls have such a query, so this has no launch of its own: `prepare` calls it for the tiles that have one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.attention.arithmetic import LOG2_E, exp2, log, ring_of_b, warp_mma
from nbkern.kernels.attention.backward.derivatives import Scores, below, mod_at
from nbkern.kernels.attention.backward.passes_plan import Totals
from nbkern.kernels.attention.backward.row_stats import LSE, REFERENCE, RowStats
from nbkern.kernels.attention.blocks import KeyBlock, first_block
from nbkern.kernels.attention.heads import PerHead, with_sink
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.reductions import larger
from nbkern.tile import Fragment, convert, device_function, lane_index, select, sync_block
from nbkern.tile.experimental import (
    QUAD,
    DType,
    FragmentLayout,
    Parameter,
    PlannedBlock,
    Scalar,
    ScalarMma,
    StridedAccess,
    StridedArray,
    fill,
    over_lanes,
    sum_over_lanes,
)

Terms = tuple[StridedArray, tuple[Scalar, ...], Scalar]  # q or k, a batch and a first line
Add = Callable[[Fragment, tuple[Terms, Terms], Scalar], Fragment]


@dataclass(frozen=True)
class Operands:
    """A kernel parameter. A given lse that is not within `tolerance` of these keys' own covers others, and stays."""

    q: StridedArray
    k: StridedArray
    scorer: Scorer
    tolerance: Scalar  # relative
    sinks: PerHead | None


@dataclass(frozen=True)
class _Keys(KeyBlock):
    """Some of a block. What the summary says of the whole holds for them."""

    start: Scalar

    @property
    def first_key(self) -> Scalar:
        return self.index * self.size + self.start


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
    rings, mma = (block.pipeline("q"), ring_of_b(block, "k")), warp_mma(plan, plan.rows, plan.keys_at_once)

    def add(sums: Fragment, terms: tuple[Terms, Terms], column: Scalar) -> Fragment:
        for ring, lines in zip(rings, terms, strict=True):
            empty = ring.acquire()
            empty.terms.load(*lines, column)
            empty.commit()
        q, k = (ring.wait().terms for ring in rings)
        return mma.issue(q, k.T, onto=sums).wait()

    return mma.layout, add


def _by_scalars(plan: Totals, block: PlannedBlock) -> tuple[FragmentLayout, Add]:
    mma = ScalarMma(plan.warps, plan.keys_at_once, plan.sum_dtype)

    def add(sums: Fragment, terms: tuple[Terms, Terms], column: Scalar) -> Fragment:
        q, k = (block.scratch(name)[0] for name in "qk")
        sync_block()
        for tile, (array, batch, line) in zip((q, k), terms, strict=True):
            fill(tile, array[batch].moved(line, column).load, block.plan.threads)
        sync_block()
        return mma.add(q, k.T, sums)

    return mma.layout, add


def build_totals(plan: Totals, block: PlannedBlock) -> tuple[Operands, Any]:
    """The parameter, and a device function that the whole block calls once it can read the tile's row stats."""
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
        final = Scores.of(scorer, products, (task, keys), None, mod_at(scorer, (task, keys))).final
        scores = final.each(lambda x, *_: x * scorer.remaining_scale)
        return tuple(total.with_scores(scores.row(row)) for row, total in enumerate(totals))

    def record(stats: RowStats, task: Task, totals: tuple[_Total, ...], operands: Operands) -> None:
        for row, part in zip(layout.thread_rows(), totals, strict=True):
            top, total = part.top, sum_over_lanes(part.total, QUAD)
            if operands.sinks:
                top, total, _ = with_sink(top, total, operands.sinks.of(task.head, total.dtype))
            logarithm = log(total)
            given = stats.load(task, row, REFERENCE, (row < task.queries) & (lane_index() % QUAD == 0))
            is_writer = (given != 0) & (abs(top + logarithm - given) < operands.tolerance * abs(given))
            stats.store(task, row, REFERENCE, top, is_writer)
            stats.store(task, row, LSE, logarithm * LOG2_E + stats.headroom, is_writer)

    def keys_of(whole: KeyBlock, start: Scalar) -> _Keys:
        return _Keys(whole.size, whole.index, whole.lowest, whole.clear, whole.entries, start)

    @device_function
    def total(given: Operands, stats: RowStats, task: Task) -> None:
        totals, whole = no_totals(), first_block(task, plan.keys, given.scorer.summary)
        while whole.exists:
            for start in range(0, plan.keys, plan.keys_at_once):
                keys, products = keys_of(whole, start), no_products()
                for column in range(0, given.q.columns, plan.dim):
                    products = add(products, terms_of(given.q, given.k, task, keys), column)
                totals = added(totals, products, given.scorer, task, keys)
            whole = whole.following()
        record(stats, task, totals, given)

    array = StridedArray.describe(StridedAccess(plan.dtype))
    sinks = PerHead(plan.sinks) if plan.sinks else None
    return Operands(array, array, Scorer.describe(plan, layout), Parameter(plan.sum_dtype), sinks), total
