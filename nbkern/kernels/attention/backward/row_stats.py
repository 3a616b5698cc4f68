"""What is known of each query, and must meet each of its scores: in their rows, or transposed in their columns."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from nbkern.kernels.attention.backward.plan import MARK_BYTES, RowStatsPlan
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Fragment, convert, float32, int32, int64, lane_index, select
from nbkern.tile.experimental import (
    POINTER,
    QUAD,
    DType,
    FragmentLayout,
    Parameter,
    Scalar,
    SharedSlab,
    any_lane,
    elements,
    reinterpret,
)

# The planes of an entry. A weight is exp(score - reference) / 2 ** lse.
LSE = 0  # +inf, so that its weights are 0, if a query has no key or does not exist
MINUS_MEAN = 1  # the mean of grad_out @ v.T under the weights is the sum of grad_out * out; grad_lse counts against it
REFERENCE = 2  # 0 unless the given lse is coarse: then that lse, or the largest score once the weights are totalled
# An entry's first reference has some bit set if any of them is not 0. For that, it may be -0.

# The words of a mark. The last two are of the whole call, and only the first mark has them.
GRADIENT_BOUND, HAS_OVERFLOWED, SHRUNK_BY = range(3)

_VEC, _SPAN = 4, 16  # of every 16 queries, a thread's four lie together

Combine = Callable[[Scalar, Scalar], Scalar]


@dataclass(frozen=True)
class RowStats:
    """A kernel parameter. Each sequence starts a new entry, so that an entry is aligned and has no other's queries."""

    plan: RowStatsPlan
    headroom: Scalar  # in every lse, so that the sums are no larger than they will be once scaled
    pointer: Scalar = Parameter(POINTER)
    pitches: tuple[Scalar, ...] = (Parameter(int32),) * 3  # in entries, of the head and the batch axes

    @classmethod
    def describe(cls, plan: RowStatsPlan) -> RowStats:
        return cls(plan, Parameter(plan.dtype))

    def entry(self, task: Task, tile: Scalar) -> Scalar:
        """The number of the entry for a tile of the task's head."""
        return entry_of(self.pitches, task, tile)

    def store(self, task: Task, row: Scalar, plane: int, value: Scalar, active: Scalar) -> None:
        elements.store(self._address(task, row, plane), self.plan.dtype, (value,), active)

    def load(self, task: Task, row: Scalar, plane: int, active: Scalar) -> Scalar:
        return elements.load(self._address(task, row, plane), self.plan.dtype, 1, active)[0]

    def flag_references(self, task: Task, active: Scalar) -> None:
        """For a task of one entry, once its references are final and some are not 0."""
        self.store(
            task, 0, REFERENCE, convert(-0.0, self.plan.dtype), active & (self.load(task, 0, REFERENCE, active) == 0)
        )

    def in_rows(self, task: Task, layout: FragmentLayout) -> StatsByRow:
        def stat(row: Scalar, plane: int) -> Scalar:
            exists = row < task.queries
            return select(exists, self.load(task, row, plane, exists), math.inf if plane == LSE else 0.0)

        rows = layout.thread_rows()
        planes = tuple(tuple(stat(row, plane) for row in rows) for plane in range(self.plan.planes))
        if not self.plan.has_references:
            return StatsByRow(planes, None)
        return StatsByRow(planes, any_lane(functools.reduce(operator.or_, (it != 0 for it in planes[REFERENCE]))))

    def in_columns(self, task: Task) -> StatsByColumn:
        """For a task of one entry."""
        return StatsByColumn(self.plan, _InMemory(self.plan.dtype, self._start(self.entry(task, task.tile))))

    def _start(self, entry: Scalar) -> Scalar:
        return self.pointer + convert(entry, int64) * self.plan.entry.bytes

    def _address(self, task: Task, row: Scalar, plane: int) -> Scalar:
        rows = self.plan.rows
        entry, row = self.entry(task, task.first_query // rows + task.sequence + row // rows), row % rows
        place = row // _SPAN * _SPAN + row % 8 // 2 * _VEC + row // 8 % 2 * 2 + row % 2
        return self._start(entry) + (plane * rows + place) * self.plan.dtype.itemsize


@dataclass(frozen=True)
class Marks:
    """A kernel parameter in float16: float32 words for each tile of queries, numbered as their units of work are."""

    pointer: Scalar = Parameter(POINTER)

    def load(self, unit: Scalar, word: int, active: Scalar = True) -> Scalar:
        return elements.load(self._address(unit, word), float32, 1, active)[0]

    def store(self, unit: Scalar, word: int, values: tuple[Scalar, ...], active: Scalar) -> None:
        elements.store(self._address(unit, word), float32, values, active)

    def _address(self, unit: Scalar, word: int) -> Scalar:
        return self.pointer + convert(unit, int64) * MARK_BYTES + word * 4


def entry_of(pitches: tuple[Scalar, ...], task: Task, tile: Scalar) -> Scalar:
    """Heads are never packed here, so a task's group is its head."""
    return tile + sum(index * pitch for index, pitch in zip((task.group, *task.batch), pitches, strict=True))


@dataclass(frozen=True)
class StatsByRow:
    planes: tuple[tuple[Scalar, ...], ...]
    has_references: Scalar | None  # in any of the warp's rows

    def references(self) -> References | None:
        return None if self.has_references is None else References(self, self.has_references)

    def from_column(self, first: int) -> StatsByRow:
        return self

    def combined(self, scores: Fragment, plane: int, combine: Combine) -> Fragment:
        return scores.each(lambda score, row, _: combine(score, self.planes[plane][row]))


@dataclass(frozen=True)
class StatsByColumn:
    plan: RowStatsPlan
    entry: SharedSlab | _InMemory

    def references(self) -> References | None:
        if not self.plan.has_references:
            return None
        (first,) = self.entry.read(REFERENCE * self.plan.rows, 1)
        return References(self, reinterpret(first, int32 if first.dtype == float32 else int64) != 0)

    def from_column(self, first: int) -> StatsByColumn:
        return StatsByColumn(self.plan, self.entry.moved(first))

    def combined(self, scores: Fragment, plane: int, combine: Combine) -> Fragment:
        starts = range(plane * self.plan.rows, plane * self.plan.rows + scores.layout.warp_columns, _SPAN)
        mine = self.entry.moved(lane_index() % QUAD * _VEC)
        stats = sum((mine.read(start, _VEC) for start in starts), ())
        return scores.each_with([stats] * len(scores.layout.thread_rows()), combine)


@dataclass(frozen=True)
class References:
    """Ask for them before waiting for the products, so that the answer arrives meanwhile."""

    stats: StatsByRow | StatsByColumn
    any_is_set: Scalar


@dataclass(frozen=True)
class _InMemory:
    """It is read as a `SharedSlab` is."""

    dtype: DType
    address: Scalar

    def moved(self, index: Scalar) -> _InMemory:
        return _InMemory(self.dtype, self.address + index * self.dtype.itemsize)

    def read(self, index: Scalar, count: int) -> tuple[Scalar, ...]:
        return elements.load(self.moved(index).address, self.dtype, count)
