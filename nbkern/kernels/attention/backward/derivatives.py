"""The weights again, from the products and the lse, and the gradient of the scores: for every path, and either side."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

from nbkern.compiler import Scalar, convert, device_function, maximum, minimum, select
from nbkern.kernels.attention.arithmetic import LOG2_E, exp2, larger
from nbkern.kernels.attention.backward.facts import CORRECTION, LSE, MEAN, ColumnFacts, Combine, RowFacts
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task
from nbkern.plan.dtypes import uint32, uint64
from nbkern.tile.fragment import ATOM_COLUMNS, Fragment
from nbkern.tile.rows import Row


@dataclass(frozen=True)
class TransposedScorer(Scorer):
    """For products with a row for each key. Its mask is transposed too."""

    def _rows(self, task: Task, block: KeyBlock, is_needed: Scalar) -> list[Row]:
        mask, keys = self.mask[(task.head, *task.batch)], [block.first_key + row for row in self.layout.thread_rows()]
        return [(mask.address(key, task.first_query), select(key < mask.rows, task.queries, 0)) for key in keys]

    def windowed(self, scores: Fragment, task: Task, block: KeyBlock) -> Fragment:
        return _windowed_if_needed(scores, task, block)


@device_function
def _windowed_if_needed(scores: Fragment, task: Task, block: KeyBlock) -> Fragment:
    return _windowed(scores, task, block) if block.meets_window else scores


def _windowed(scores: Fragment, task: Task, block: KeyBlock) -> Fragment:
    """A bit for each of a row's scores, which the GPU turns into predicates several at a time."""
    kept = []
    for row in scores.layout.thread_rows():
        key = block.first_key + row
        on_diagonal = key - task.diagonal - scores.layout.thread_column()
        end = select(key < task.keys, on_diagonal + task.work.left + 1, 0)
        kept.append(_bits_before(end, scores) & ~_bits_before(on_diagonal - task.work.right, scores))
    return scores.each(lambda x, row, at: select(kept[row] & 1 << _scores_before(at) != 0, x, -math.inf))


def _scores_before(column: Scalar) -> Scalar:
    """Of this thread's in a row. The column counts from its first."""
    return column // ATOM_COLUMNS * 2 + minimum(column % ATOM_COLUMNS, 2)


def _bits_before(column: Scalar, scores: Fragment) -> Scalar:
    count = _scores_before(minimum(maximum(column, 0), scores.layout.warp_columns))
    return convert((convert(1, uint64) << convert(count, uint64)) - 1, uint32)


@dataclass(frozen=True)
class Weights:
    values: Fragment
    slopes: Fragment  # each times the soft cap's derivative

    def score_gradient(self, weight_gradient: Fragment, facts: RowFacts | ColumnFacts) -> Fragment:
        """Of the scaled products. The scale itself is left for the sums."""
        return _paired(self.slopes, facts.combined(weight_gradient, MEAN, operator.sub), operator.mul)


def weights_of(
    scorer: Scorer, products: Fragment, pair: tuple[Task, KeyBlock], facts: RowFacts | ColumnFacts
) -> Weights:
    has_bias = scorer.mask is not None and scorer.is_additive
    capped = scorer.scaled(products)
    excluder = replace(scorer, plan=replace(scorer.plan, softcap=False, scales_first=False))
    scores = excluder.scores(capped, *pair, excluder.fetch(*pair), None)
    if has_bias:  # it may be huge, so the lse comes off before anything is rounded
        weights = facts.combined(scores, LSE, lambda score, lse: exp2(minimum(score - lse, 0.0) * LOG2_E))
        if isinstance(facts, ColumnFacts):  # rows are corrected in the end, once their totals are known
            weights = facts.combined(weights, CORRECTION, operator.mul)
    else:
        rate = scorer.remaining_scale * LOG2_E
        weights = facts.combined(scores, LSE, lambda score, lse: exp2(score * rate - lse))
    if not scorer.plan.softcap:
        return Weights(weights, weights)
    inverse = 1 / scorer.softcap

    def with_slope(weight: Scalar, score: Scalar) -> Scalar:
        tanh = score * inverse
        slope = 1 - tanh * tanh
        return weight * larger(slope, convert(0, slope.dtype))

    # The final scores serve where they can, since keeping both would take many registers. An excluded one's slope is 0.
    return Weights(weights, _paired(weights, capped if has_bias else scores, with_slope))


def _paired(first: Fragment, second: Fragment, combine: Combine) -> Fragment:
    return replace(first, registers=tuple(map(combine, first.registers, second.registers)))
