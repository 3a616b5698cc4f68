"""The weights again, from the products and the lse, and the gradient of the scores: for every path, and either side."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

from nbkern.kernels.attention.arithmetic import LOG2_E, exp2, reciprocal
from nbkern.kernels.attention.backward.row_stats import (
    LSE,
    MINUS_MEAN,
    REFERENCE,
    Combine,
    References,
    StatsByColumn,
    StatsByRow,
)
from nbkern.kernels.attention.backward.step_mod import StepMod
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.dropout import Kept, Pattern
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.reductions import larger
from nbkern.kernels.rows import Row
from nbkern.tile import Fragment, convert, device_function, maximum, minimum, select, uint32, uint64
from nbkern.tile.experimental import ATOM_COLUMNS, Scalar


@dataclass(frozen=True)
class TransposedScorer(Scorer):
    """For products with a row for each key. Its mask is transposed too."""

    def _rows(self, task: Task, block: KeyBlock, is_needed: Scalar) -> list[Row]:
        mask, keys = self.mask[(task.head, *task.batch)], [block.first_key + row for row in self.layout.thread_rows()]
        return [(mask.address(key, task.first_query), select(key < mask.rows, task.queries, 0)) for key in keys]

    def windowed(self, scores: Fragment, task: Task, block: KeyBlock) -> Fragment:
        """A bit for each of a row's scores, which the GPU turns into predicates several at a time."""
        kept = []
        for row in scores.layout.thread_rows():
            key = block.first_key + row
            on_diagonal = key - task.diagonal - scores.layout.thread_column()
            end = select(key < task.keys, on_diagonal + task.scheduler.left + 1, 0)
            kept.append(_bits_before(end, scores) & ~_bits_before(on_diagonal - task.scheduler.right, scores))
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
    slopes: Fragment  # each times the derivatives of the soft cap and the `score_mod`

    def followed_by(self, later: Weights) -> Weights:
        pairs = (self.values, later.values), (self.slopes, later.slopes)
        return Weights(*map(Fragment.side_by_side, pairs))


@dataclass(frozen=True)
class Upstream:
    """What becomes of grad_out @ v.T in a step. The scale and dropout's gain are left for the sums."""

    stats: StatsByRow | StatsByColumn
    kept: Kept | None

    @classmethod
    def of(cls, stats: StatsByRow | StatsByColumn, pattern: Pattern | None, pair: tuple[Task, KeyBlock]) -> Upstream:
        return cls(stats, pattern.at(*pair) if pattern else None)

    def dropped(self, weights: Fragment) -> Fragment:
        return self.kept.applied(weights) if self.kept else weights

    def score_gradient(self, slopes: Fragment, products: Fragment) -> Fragment:
        """The products were added to `minus_means`."""
        of_products = paired(self.dropped(slopes), products, operator.mul)
        if self.kept is None:
            return of_products
        return paired(of_products, self.stats.combined(slopes, MINUS_MEAN, operator.mul), operator.add)


def minus_means(scorer: Scorer, stats: StatsByRow | StatsByColumn) -> Fragment | None:
    """What grad_out @ v.T is added to. The product then does the subtraction, and no register holds the means.

    None with dropout, which must come between the two.
    """
    zeros = Fragment.zeros(scorer.layout, scorer.scale.dtype)
    return None if scorer.dropout else stats.combined(zeros, MINUS_MEAN, lambda _, stat: stat)


def mod_at(scorer: Scorer, pair: tuple[Task, KeyBlock]) -> StepMod | None:
    return StepMod.of(scorer.mod, *pair, isinstance(scorer, TransposedScorer)) if scorer.mod else None


@dataclass(frozen=True)
class Scores:
    scorer: Scorer
    capped: Fragment  # what the soft cap's derivative is taken at
    final: Fragment
    mod: StepMod | None = None
    mod_slopes: tuple[Fragment, ...] = ()  # along the score, and then along any wanted operands

    @classmethod
    def of(
        cls,
        scorer: Scorer,
        products: Fragment,
        pair: tuple[Task, KeyBlock],
        references: References | None,
        mod: StepMod | None,
    ) -> Scores:
        capped = scorer.capped(products)
        modified, *slopes = mod.results(capped) if mod else (capped,)
        excluder = replace(scorer, plan=replace(scorer.plan, softcap=False, scales_first=False))
        if references is None:  # one set of registers serves for both, unless a bias or a function brings references
            final = excluder.scores(modified, *pair, excluder.fetch(*pair), None)
            return cls(scorer, final, final)
        masked = excluder.before_window(modified, *pair, excluder.fetch(*pair), None)
        return cls(scorer, capped, _adjusted_if_needed(masked, scorer, *pair, references), mod, tuple(slopes))

    def weights(self, stats: StatsByRow | StatsByColumn, first: int = 0, count: int | None = None) -> Weights:
        """Of some columns, or of all."""
        scorer, stats = self.scorer, stats.from_column(first)
        wholes = self.capped, self.final, *self.mod_slopes[:1]
        capped, final, *of_mod = (x.columns(first, count or x.layout.warp_columns - first) for x in wholes)
        rate = scorer.remaining_scale * LOG2_E
        weights = stats.combined(final, LSE, lambda score, lse: exp2(score * rate - lse))
        slopes = paired(weights, of_mod[0], times_slope) if of_mod else weights
        if not scorer.plan.softcap:
            return Weights(weights, slopes)
        inverse = reciprocal(scorer.softcap, scorer.is_exact)

        def with_slope(weight: Scalar, score: Scalar) -> Scalar:
            tanh = score * inverse
            return weight * larger(1 - tanh * tanh, convert(0, tanh.dtype))  # an excluded score's slope is 0

        return Weights(weights, paired(slopes, capped, with_slope))


def times_slope(factor: Scalar, slope: Scalar) -> Scalar:
    """At an excluded score, a function's slope may be anything. A constant one needs no test."""
    return factor * select((abs(slope) < math.inf) | (factor != 0), slope, 0.0)


def below(score: Scalar, reference: Scalar) -> Scalar:
    """0 for the score that the reference was made from. No multiply-add can reach past the minimum and unround it."""
    return minimum(score, reference) - reference


@device_function
def _adjusted_if_needed(
    scores: Fragment, scorer: Scorer, task: Task, block: KeyBlock, references: References
) -> Fragment:
    """The window and the references share a branch, since each one that a step takes delays its exponentials."""
    if _meets_edge(scorer, task, block) | references.any_is_set:
        scores = _within_edges(scores, scorer, task, block, references.stats)
        if references.any_is_set:
            scores = _less_references(scores, scorer, references.stats)
    return scores


def _meets_edge(scorer: Scorer, task: Task, block: KeyBlock) -> Scalar:
    return block.meets_window | (task.queries < task.scheduler.per_tile.value) if scorer.mod else block.meets_window


def _within_edges(
    scores: Fragment, scorer: Scorer, task: Task, block: KeyBlock, stats: StatsByRow | StatsByColumn
) -> Fragment:
    """The infinite lse of a query that does not exist would not hide what a function may return there."""
    scores = scorer.windowed(scores, task, block)
    return stats.combined(scores, LSE, lambda x, lse: select(lse == math.inf, -math.inf, x)) if scorer.mod else scores


def _less_references(scores: Fragment, scorer: Scorer, stats: StatsByRow | StatsByColumn) -> Fragment:
    """The scores keep their units, so that what follows is the same for every query."""
    scale = scorer.remaining_scale
    inverse = 1.0 if scorer.plan.scales_first else reciprocal(scale, scorer.is_exact)
    return stats.combined(scores, REFERENCE, lambda x, top: select(top == 0, x, below(x * scale, top) * inverse))


def paired(first: Fragment, second: Fragment, combine: Combine) -> Fragment:
    return replace(first, registers=tuple(map(combine, first.registers, second.registers)))
