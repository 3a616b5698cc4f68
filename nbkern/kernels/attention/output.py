"""Writes a task's rows of the result and of the log-sum-exp."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.arithmetic import log
from nbkern.kernels.attention.balance import Piece
from nbkern.kernels.attention.heads import PerHead, with_sink
from nbkern.kernels.attention.plan import Attention
from nbkern.kernels.attention.softmax import Softmax
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.reductions import probe
from nbkern.kernels.rows import store_rows
from nbkern.tile import Fragment, bool_, convert, device_function, lane_index, select, when
from nbkern.tile.experimental import Parameter, Scalar, StridedArray, StridedMatrix


def describe_output(plan: Attention) -> Output | CutOutput:
    if plan.is_balanced:
        return CutOutput(Output.describe(plan), SlotOutput.describe(replace(plan, is_split=True)))
    return Output.describe(plan)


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
    sinks: PerHead | None
    v_scale: PerHead | None
    gain: Scalar | None  # of the weights that dropout keeps

    @classmethod
    def describe(cls, plan: Attention) -> Output:
        result, lse = map(StridedArray.describe, (plan.result, plan.lse))
        sinks, v_scale = PerHead(plan.sinks) if plan.sinks else None, PerHead() if plan.cache.narrow else None
        gain = Parameter(plan.sum_dtype) if plan.scoring.has_dropout else None
        return cls(plan.result_vec, plan.is_split, plan.repairs, result, lse, sinks, v_scale, gain)

    def row_of(self, array: StridedArray, task: Task, row: Scalar) -> StridedMatrix:
        """In `result` or `lse`, from one of the tile's rows on."""
        batch, query, _ = task.locate_row(row)
        return array[(*batch, task.key_part if self.is_split else 0)].moved(query, 0)

    def finish_row(self, task: Task, row: Scalar, reference: Scalar, total: Scalar, writes: Scalar) -> Scalar:
        """Writes its lse, and gives what its mean is yet to be multiplied by. A sink joins the keys' first part."""
        factor = self.v_scale.of(task.key_head) if self.v_scale else 1.0
        if self.gain is not None:
            factor *= self.gain
        if self.sinks:
            sink = self.sinks.of(task.locate_row(row)[0][0], total.dtype)
            reference, total, share = with_sink(reference, total, select(task.key_part == 0, sink, -math.inf))
            factor *= share
        with when(writes & (self.lse.columns > 0)):
            for at, value in enumerate((reference, total) if self.is_split else (reference + log(total),)):
                self.row_of(self.lse, task, row).store(0, at, value)
        return factor

    def use_for(self, task: Task, use: Callable[[Output], None]) -> None:
        use(self)

    def write(self, task: Task, softmax: Softmax, sums: Fragment, column: Scalar = 0) -> Scalar:
        """Gives whether this thread's rows may need repair."""
        means, totals = softmax.finish(sums)
        is_suspect = _may_not_be_finite(means, totals) if self.is_watched else convert(False, bool_)
        rows, factors = [], []
        for index, row in enumerate(sums.layout.thread_rows()):
            exists, part = task.locate_row(row)[2], self.row_of(self.result, task, row)
            part = part.with_adjacent_columns().moved(0, column)
            rows.append((part.pointer, select(exists, part.columns, 0)))
            writes = exists & (lane_index() % 4 == 0) & (column == 0)
            factors.append(self.finish_row(task, row, softmax.scaled_reference(index), totals[index], writes))
        if self.sinks or self.v_scale or self.gain is not None:
            means = means.times_rows(tuple(factors))
        store_rows(means, rows, self.result.access.dtype, self.vec)
        return is_suspect


@dataclass(frozen=True)
class SlotOutput(Output):
    """Its arrays have a matrix for each slot, with the tile's own rows."""

    def row_of(self, array: StridedArray, task: Any, row: Scalar) -> StridedMatrix:
        return array[task.slot, 0, 0, 0].moved(row, 0)


@dataclass(frozen=True)
class CutOutput:
    """A kernel parameter, for a `Balance`: only the pieces of tasks that are cut go to a slot."""

    whole: Output
    cut: Output

    def use_for(self, piece: Piece, use: Callable[[Output], None]) -> None:
        with when(piece.slot < 0):
            use(self.whole)
        with when(piece.slot >= 0):
            use(self.cut)

    def write(self, piece: Piece, softmax: Softmax, sums: Fragment, column: Scalar = 0) -> Scalar:
        return _write_either(self, piece, softmax, sums, column)


@device_function
def _write_either(out: CutOutput, piece: Piece, softmax: Softmax, sums: Fragment, column: int) -> bool:
    if piece.slot < 0:
        return out.whole.write(piece, softmax, sums, column)
    return out.cut.write(piece, softmax, sums, column)


def _may_not_be_finite(means: Fragment, totals: tuple[Scalar, ...]) -> Scalar:
    """A row whose total is NaN is rightly NaN, and one whose total is zero gives zeros."""
    rows = ((total > 0) & ~(abs(probe(means.row(index))) < math.inf) for index, total in enumerate(totals))
    return functools.reduce(operator.or_, rows)
