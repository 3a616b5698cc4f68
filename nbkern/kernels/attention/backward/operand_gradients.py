"""The gradients of a `score_mod`'s operands. The kernel that owns queries adds each step's terms to exact sums."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from nbkern.kernels.attention.backward.derivatives import Scores, paired, times_slope
from nbkern.kernels.attention.backward.passes_plan import ExactSums
from nbkern.kernels.attention.backward.plan import Gradient
from nbkern.kernels.attention.score_mod import Distances
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Fragment, convert, int32, int64, lane_index, maximum, select, uint64, when
from nbkern.tile.experimental import (
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    any_lane,
    elements,
    reinterpret,
    sum_over_lanes,
)


@dataclass(frozen=True)
class OperandGradients:
    """A kernel parameter. An array has a row for each bin of `ExactSums`, and is broadcast as its operand is."""

    places: tuple[int, ...]  # among the operands
    arrays: tuple[StridedArray, ...]

    @classmethod
    def describe(cls, plan: Gradient) -> OperandGradients | None:
        arrays = (StridedArray.describe(StridedAccess(int64)),) * len(plan.learned)
        return cls(plan.learned, arrays) if plan.learned else None

    def add(self, task: Task, scores: Scores, gradient: Fragment, active: Scalar) -> None:
        """`gradient` is that of the final scores."""
        assert scores.mod is not None
        for place, array, slopes in zip(self.places, self.arrays, scores.mod_slopes[1:], strict=True):
            sums, terms = array[(task.head, *task.entry)], paired(gradient, slopes, times_slope)
            if isinstance(operand := scores.mod.mod.operands[place], Distances):
                _add_by_distance(sums, operand.reach, scores.mod.sums_by_distance(terms), active)
            else:
                _add_of_warp(sums, 0, list(terms.registers), active)


def _add_by_distance(sums: StridedMatrix, reach: Scalar, terms: list[tuple[Scalar, Scalar]], active: Scalar) -> None:
    """Most steps lie wholly beyond an end of a short table."""
    _add_of_warp(sums, 0, [select(at <= -reach, term, 0.0) for at, term in terms], active)
    _add_of_warp(sums, 2 * reach, [select(at >= maximum(reach, 1), term, 0.0) for at, term in terms], active)
    with when(any_lane(active & (terms[0][0] < reach) & (terms[-1][0] > -reach))):
        for at, term in terms:
            _add_exactly(sums, reach + at, term, abs(at) < reach)


def _add_of_warp(sums: StridedMatrix, column: Scalar, terms: list[Scalar], active: Scalar) -> None:
    _add_exactly(sums, column, sum_over_lanes(functools.reduce(operator.add, terms)), active & (lane_index() == 0))


def _add_exactly(sums: StridedMatrix, column: Scalar, term: Scalar, active: Scalar) -> None:
    plan = ExactSums(term.dtype)
    word, hidden_bit = reinterpret(term, int32 if term.dtype.bits == 32 else int64), 1 << plan.fraction_bits
    exponent = convert(word >> plan.fraction_bits & plan.exponents - 1, int32)
    significand = word & hidden_bit - 1 | select(exponent > 0, convert(hidden_bit, word.dtype), 0)
    first_bin, shift = divmod(maximum(exponent, 1), plan.bin_bits)
    is_finite = exponent < plan.exponents - 1
    for bit in range(0, plan.fraction_bits + 1, plan.piece_bits):
        count = convert(significand >> bit & 2**plan.piece_bits - 1, int64) << convert(shift, int64)
        count = select(is_finite, select(word < 0, -count, count), 1)
        address = sums.address(select(is_finite, first_bin + bit // plan.bin_bits, plan.bins - 1), column)
        elements.add_atomically(address, (convert(count, uint64),), active & (count != 0))
