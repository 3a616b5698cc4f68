"""Writes a task's rows of the result and of the log-sum-exp."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.attention.arithmetic import log
from nbkern.kernels.attention.softmax import Softmax
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.rows import store_rows
from nbkern.plan.attention import Attention
from nbkern.tile import Fragment, lane_index, select, when
from nbkern.tile.experimental import Scalar, StridedArray


@dataclass(frozen=True)
class Output:
    """A kernel parameter. Threads store the rows themselves: TMA could not stop at the end of a packed sequence."""

    run: int
    is_split: bool
    result: StridedArray
    # One column, or none if it is not wanted. A part of the keys has two, its reference and its total: in their
    # log-sum-exp, a reference such as -1e9 would leave nothing of the total.
    lse: StridedArray

    @classmethod
    def describe(cls, plan: Attention) -> Output:
        return cls(plan.result_run, plan.is_split, StridedArray.describe(plan.result), StridedArray.describe(plan.lse))

    def write(self, task: Task, softmax: Softmax, sums: Fragment, column: Scalar = 0) -> None:
        means, totals = softmax.finish(sums)
        key_part, rows = task.work.key_parts.divide(task.part)[1], []
        for index, row in enumerate(sums.layout.thread_rows()):
            batch, query, exists = task.locate_row(row)
            part = self.result[(*batch, key_part)].with_adjacent_columns().moved(query, column)
            rows.append((part.pointer, select(exists, part.columns, 0)))
            with when(exists & (lane_index() % 4 == 0) & (column < self.lse.columns)):
                reference, total = softmax.scaled_reference(index), totals[index]
                for at, value in enumerate((reference, total) if self.is_split else (reference + log(total),)):
                    self.lse[(*batch, key_part)].store(query, at, value)
        store_rows(means, rows, self.result.access.dtype, self.run)
