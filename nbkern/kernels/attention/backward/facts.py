"""What is known of each query, and must meet each of its scores: in their rows, or transposed in their columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from nbkern.kernels.attention.tasks import Task
from nbkern.plan.attention_backward import FactsPlan, SumsPlan
from nbkern.tile import Fragment, convert, int32, int64, lane_index, select
from nbkern.tile.experimental import POINTER, QUAD, DType, FragmentLayout, Parameter, Scalar, SharedSlab, elements

# The planes of an entry.
LSE = 0  # in base 2 unless there is a bias; +inf, so that its weights are 0, if a query has no key or does not exist
MINUS_MEAN = 1  # the mean of grad_out @ v.T under the weights is the sum of grad_out * out
CORRECTION = 2  # with a bias, what the weights must be multiplied by to add up to 1

_SWAMPED_LSE = -(2.0**28)  # below it, nothing is left of the logarithm of the total, and each weight is 1 or 0
_RUN, _SPAN = 4, 16  # of every 16 queries, a thread's four lie together

Combine = Callable[[Scalar, Scalar], Scalar]


@dataclass(frozen=True)
class Facts:
    """A kernel parameter. Each sequence starts a new entry, so that an entry is aligned and has no other's queries."""

    plan: FactsPlan
    pointer: Scalar = Parameter(POINTER)
    pitches: tuple[Scalar, ...] = (Parameter(int32),) * 3  # in entries, of the head and the batch axes

    def entry(self, task: Task, tile: Scalar) -> Scalar:
        """The number of the entry for a tile of the task's head."""
        return _entry(self.pitches, task, tile)

    def store(self, task: Task, row: Scalar, plane: int, value: Scalar, active: Scalar) -> None:
        elements.store(self._address(task, row, plane), self.plan.dtype, (value,), active)

    def in_rows(self, task: Task, layout: FragmentLayout) -> RowFacts:
        def fact(row: Scalar, plane: int, absent: float) -> Scalar:
            exists = row < task.queries
            return select(exists, elements.load(self._address(task, row, plane), self.plan.dtype, 1, exists)[0], absent)

        def guessed_correction(row: Scalar, lse: Scalar) -> Scalar:
            """Until the total is known, it keeps the scores' gradient at its usual size, which float16 must hold."""
            low, high = task.window_of(row)
            return select((lse < _SWAMPED_LSE) & (low < high), 1 / convert(high - low, self.plan.dtype), 1.0)

        rows = layout.thread_rows()
        planes = [tuple(fact(row, *kind) for row in rows) for kind in ((LSE, math.inf), (MINUS_MEAN, 0.0))]
        if self.plan.has_bias:
            planes.append(tuple(map(guessed_correction, rows, planes[LSE])))
        return RowFacts(tuple(planes))

    def in_columns(self, task: Task) -> ColumnFacts:
        """For a task of one entry."""
        return ColumnFacts(self.plan.rows, _InMemory(self.plan.dtype, self._start(self.entry(task, task.tile))))

    def _start(self, entry: Scalar) -> Scalar:
        return self.pointer + convert(entry, int64) * self.plan.entry.bytes

    def _address(self, task: Task, row: Scalar, plane: int) -> Scalar:
        rows = self.plan.rows
        entry, row = self.entry(task, task.first_query // rows + task.sequence + row // rows), row % rows
        place = row // _SPAN * _SPAN + row % 8 // 2 * _RUN + row // 8 % 2 * 2 + row % 2
        return self._start(entry) + (plane * rows + place) * self.plan.dtype.itemsize


@dataclass(frozen=True)
class DqSums:
    """A kernel parameter. Its tiles are numbered as the entries of the facts are."""

    pointer: Scalar = Parameter(POINTER)
    pitches: tuple[Scalar, ...] = (Parameter(int32),) * 3

    def of(self, task: Task) -> Scalar:
        return self.pointer + convert(_entry(self.pitches, task, task.tile), int64) * SumsPlan.entry_bytes


def _entry(pitches: tuple[Scalar, ...], task: Task, tile: Scalar) -> Scalar:
    """Heads are never packed here, so a task's group is its head."""
    return tile + sum(index * pitch for index, pitch in zip((task.group, *task.batch), pitches, strict=True))


@dataclass(frozen=True)
class RowFacts:
    planes: tuple[tuple[Scalar, ...], ...]

    def from_column(self, first: int) -> RowFacts:
        return self

    def combined(self, scores: Fragment, plane: int, combine: Combine) -> Fragment:
        return scores.each(lambda score, row, _: combine(score, self.planes[plane][row]))


@dataclass(frozen=True)
class ColumnFacts:
    queries: int
    entry: SharedSlab | _InMemory

    def from_column(self, first: int) -> ColumnFacts:
        return ColumnFacts(self.queries, self.entry.moved(first))

    def combined(self, scores: Fragment, plane: int, combine: Combine) -> Fragment:
        starts = range(plane * self.queries, plane * self.queries + scores.layout.warp_columns, _SPAN)
        mine = self.entry.moved(lane_index() % QUAD * _RUN)
        facts = sum((mine.read(start, _RUN) for start in starts), ())
        return scores.each_with([facts] * len(scores.layout.thread_rows()), combine)


@dataclass(frozen=True)
class _InMemory:
    """It is read as a `SharedSlab` is."""

    dtype: DType
    address: Scalar

    def moved(self, index: Scalar) -> _InMemory:
        return _InMemory(self.dtype, self.address + index * self.dtype.itemsize)

    def read(self, index: Scalar, count: int) -> tuple[Scalar, ...]:
        return elements.load(self.moved(index).address, self.dtype, count)
