"""The online softmax: each row's reference score and running sum, as blocks of scores go by.

Any reference gives the same result, so long as no weight overflows. So it is moved up to the row's maximum only when a
score is well past it. Most blocks then need no exchange between lanes and no rescaling of the sums.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from nbkern.kernels.attention.arithmetic import LOG2_E, exp2, reciprocal
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.reductions import larger
from nbkern.tile import Fragment, bool_, convert, device_function, select
from nbkern.tile.experimental import QUAD, Scalar, any_lane, over_lanes, sum_over_lanes, undefined

Rows = tuple[Scalar, ...]  # a value for each of a thread's rows

# Of a weight, in base 2. A dominant weight should move the reference: it is then 1, which 16 bits hold exactly.
_LARGEST_EXPONENT = 3.0
# One multiply-add makes an exponent, but rounds reference * rate first. Beyond this, that could show, or overflow.
_LARGEST_SHIFT = 256.0


@dataclass(frozen=True)
class Decay:
    """How the sums so far must shrink, if the references have moved."""

    is_needed: Scalar
    factors: Rows

    def applied(self, sums: Fragment) -> Fragment:
        return _decayed(self, sums)


@dataclass(frozen=True)
class Softmax:
    scale: Scalar
    is_exact: bool  # it moves the references for every block
    references: Rows
    totals: Rows  # of this thread's own columns
    is_steady: Scalar  # all the warp's references are finite and small

    @property
    def rate(self) -> Scalar:
        return self.scale * LOG2_E

    def absorb(self, scores: Fragment) -> tuple[Softmax, Fragment, Decay]:
        """The new state, the block's weights, and what they do to the earlier sums."""
        tops = tuple(_fold(larger, scores.row(row)) for row in range(len(self.references)))
        passes = _either(
            (top - old) * self.rate > _LARGEST_EXPONENT for top, old in zip(tops, self.references, strict=True)
        )
        moves = True if self.is_exact else any_lane(passes | ~self.is_steady)
        state, scores, bases, factors = _moved_if(moves, self, scores, tops)
        shifts = [base * -self.rate for base in bases]
        weights = scores.each(lambda score, row, _: exp2(score * self.rate + shifts[row]))
        totals = tuple(_fold(operator.add, [total, *weights.row(row)]) for row, total in enumerate(state.totals))
        return replace(state, totals=totals), weights, Decay(moves, factors)

    def finish(self, sums: Fragment) -> tuple[Fragment, Rows]:
        """The weighted means, zeros for a row with no key, and each row's whole total."""
        totals = tuple(sum_over_lanes(total, QUAD) for total in self.totals)
        means = sums.times_rows(tuple(reciprocal(total, self.is_exact) for total in totals))
        return _cleared_if(any_lane(_either(total == 0 for total in totals)), means, totals), totals

    def scaled_reference(self, row: int) -> Scalar:
        return self.references[row] * self.scale

    def moved(self, scores: Fragment, tops: Rows) -> tuple[Softmax, Fragment, Rows, Rows]:
        """With each reference at its row's maximum: the state, the scores, what is yet to come off them, the decay."""
        references = tuple(over_lanes(larger, larger(*pair), QUAD) for pair in zip(tops, self.references, strict=True))
        bases = tuple(select(new == -math.inf, 0.0, new) for new in references)  # a row may have had no key yet
        factors = tuple(exp2((old - base) * self.rate) for old, base in zip(self.references, bases, strict=True))
        totals = tuple(total * factor for total, factor in zip(self.totals, factors, strict=True))
        is_steady = ~any_lane(_either((abs(new * self.rate) > _LARGEST_SHIFT) & (new < math.inf) for new in references))
        state = replace(self, references=references, totals=totals, is_steady=is_steady)
        scores, bases = _centred_if(self.is_exact or ~is_steady, scores, bases)
        return state, scores, bases, factors

    def unmoved(self, scores: Fragment) -> tuple[Softmax, Fragment, Rows, Rows]:
        return self, scores, self.references, tuple(undefined(total.dtype) for total in self.totals)


def start_softmax(scorer: Scorer, task: Task) -> Softmax:
    """Rows beyond the task's queries may hold anything. Nothing passes their reference, so they move no other row's."""
    dtype, exist = scorer.scale.dtype, [task.locate_row(row)[2] for row in scorer.layout.thread_rows()]
    references = tuple(select(exists, convert(-math.inf, dtype), math.inf) for exists in exist)
    totals = (convert(0, dtype),) * len(exist)
    return Softmax(scorer.remaining_scale, scorer.is_exact, references, totals, convert(False, bool_))


def _either(tests: Iterable[Scalar]) -> Scalar:
    return functools.reduce(operator.or_, tests)


def _fold(combine: Callable[[Scalar, Scalar], Scalar], values: list[Scalar]) -> Scalar:
    """In two chains, so that fewer instructions wait for the one before."""
    return combine(functools.reduce(combine, values[::2]), functools.reduce(combine, values[1::2]))


def _centred(scores: Fragment, bases: Rows) -> tuple[Fragment, Rows]:
    return scores.each(lambda score, row, _: score - bases[row]), tuple(convert(0, base.dtype) for base in bases)


def _cleared(means: Fragment, totals: Rows) -> Fragment:
    return means.each(lambda x, row, _: select(totals[row] == 0, 0.0, x))


@device_function
def _cleared_if(is_needed: bool, means: Fragment, totals: Rows) -> Fragment:
    return _cleared(means, totals) if is_needed else means


@device_function
def _moved_if(moves: bool, softmax: Softmax, scores: Fragment, tops: Rows) -> tuple[Softmax, Fragment, Rows, Rows]:
    return softmax.moved(scores, tops) if moves else softmax.unmoved(scores)


@device_function
def _centred_if(is_needed: bool, scores: Fragment, bases: Rows) -> tuple[Fragment, Rows]:
    return _centred(scores, bases) if is_needed else (scores, bases)


@device_function
def _decayed(decay: Decay, sums: Fragment) -> Fragment:
    return sums.times_rows(decay.factors) if decay.is_needed else sums
