"""Writes a task's rows of the result and of the log-sum-exp."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from nbkern.kernels.attention.arithmetic import log
from nbkern.kernels.attention.plan import Attention
from nbkern.kernels.attention.softmax import Softmax
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.reductions import probe
from nbkern.kernels.rows import store_rows
from nbkern.tile import Fragment, bool_, convert, lane_index, select, when
from nbkern.tile.experimental import Scalar, StridedArray, StridedMatrix


@dataclass(frozen=True)
class Output:
    """A kernel parameter. Threads store the rows themselves: TMA could not stop at the end of a packed sequence."""

    vec: int
    is_split: bool
    is_watched: bool  # for sums that are not finite
    result: StridedArray
    # One column, or none if it is not wanted. A part of the keys has two, its reference and its total: in their
    # log-sum-exp, a reference such as -1e9 would leave nothing of the total.
    lse: StridedArray

    @classmethod
    def describe(cls, plan: Attention) -> Output:
        result, lse = map(StridedArray.describe, (plan.result, plan.lse))
        return cls(plan.result_vec, plan.is_split, plan.repairs, result, lse)

    def matrix_of(self, task: Task, batch: tuple[Scalar, ...]) -> StridedMatrix:
        return self.result[(*batch, task.scheduler.key_parts.divide(task.part)[1])]

    def write(self, task: Task, softmax: Softmax, sums: Fragment, column: Scalar = 0) -> Scalar:
        """Gives whether this thread's rows may need repair."""
        means, totals = softmax.finish(sums)
        is_suspect = _may_not_be_finite(means, totals) if self.is_watched else convert(False, bool_)
        key_part, rows = task.scheduler.key_parts.divide(task.part)[1], []
        for index, row in enumerate(sums.layout.thread_rows()):
            batch, query, exists = task.locate_row(row)
            part = self.matrix_of(task, batch).with_adjacent_columns().moved(query, column)
            rows.append((part.pointer, select(exists, part.columns, 0)))
            with when(exists & (lane_index() % 4 == 0) & (column < self.lse.columns)):
                reference, total = softmax.scaled_reference(index), totals[index]
                for at, value in enumerate((reference, total) if self.is_split else (reference + log(total),)):
                    self.lse[(*batch, key_part)].store(query, at, value)
        store_rows(means, rows, self.result.access.dtype, self.vec)
        return is_suspect


def _may_not_be_finite(means: Fragment, totals: tuple[Scalar, ...]) -> Scalar:
    """A row whose total is NaN is rightly NaN, and one whose total is zero gives zeros."""
    rows = ((total > 0) & ~(abs(probe(means.row(index))) < math.inf) for index, total in enumerate(totals))
    return functools.reduce(operator.or_, rows)
