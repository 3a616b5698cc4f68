"""Makes again, in plain float32, the sums of a float32 product that came out of the tensor cores infinite or NaN.

Rounding to TF32 takes the largest numbers to infinity, and so does scaling them for slices. It is rare, so the main
loop goes unguarded, and threads then add up the terms of such sums straight from global memory.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, replace

from nbkern.kernels.indexed import IndexedArray
from nbkern.kernels.reductions import probe
from nbkern.tile import Fragment, convert, device_function, float32, minimum, select, sync_warp, uint32, unrolled
from nbkern.tile.experimental import (
    ATOM_COLUMNS,
    ATOM_ROWS,
    FragmentLayout,
    Scalar,
    StridedArray,
    StridedMatrix,
    Task,
    any_lane,
    pick,
)

_WORD = 32  # bits
_IN_FLIGHT = 4  # terms that a thread asks for at a time
_WARP_IN_FLIGHT, _WARP_COLUMNS = 4, 32


@dataclass(frozen=True)
class Repair:
    """A kernel parameter. It mends one sum at a time, in few registers, and leaves those that are truly not finite."""

    a: IndexedArray
    b: StridedArray

    def mended(self, sums: Fragment, task: Task) -> Fragment:
        return _repaired_if_needed(sums, self, task)

    def terms_of(self, task: Task, layout: FragmentLayout, index: Scalar) -> tuple[StridedMatrix, StridedMatrix]:
        """The row and the column whose product is in a thread's register `index`. Beyond an edge, the row is empty."""
        per_strip = layout.elements // layout.strips
        down = index // per_strip * layout.strip_pitch + index // 2 % 2 * (ATOM_ROWS // 2)
        across = index % per_strip // 4 * ATOM_COLUMNS + index % 2
        first, a = task.k(0), self.a[task.batch]
        row = a.row_at(a.index(task.row + layout.thread_rows()[0] + down)).moved(0, first)
        column = self.b[task.batch].moved(first, task.column + layout.thread_column() + across)
        terms = select(column.columns > 0, minimum(row.columns, task.k(task.steps) - first), 0)
        return replace(row, columns=select(row.rows > 0, terms, 0)), column


@dataclass(frozen=True)
class WarpRepair(Repair):
    """A warp makes some of its columns at a time, to the last term: an infinity's slices give NaN in its place."""

    def mended(self, sums: Fragment, task: Task) -> Fragment:
        return _remade_if_needed(sums, self, task)

    def lines_of(self, task: Task, layout: FragmentLayout, first: int) -> _Lines:
        a, b = task.matrix_of(self.a), self.b[task.batch]
        b = replace(b, rows=minimum(b.rows, task.k(task.steps)))
        rows = tuple(a.row_at(a.index(task.row + row)).moved(0, task.k(0)) for row in layout.thread_rows())
        return _Lines(rows, b.moved(task.k(0), task.column + layout.thread_column() + first))


@dataclass(frozen=True)
class _Lines:
    """What is left of a task's terms, for a thread's rows and from its first column on."""

    rows: tuple[StridedMatrix, ...]
    columns: StridedMatrix

    def is_faulty(self, value: Scalar, row: int, column: int) -> Scalar:
        """Beyond an edge, a sum may hold anything."""
        return ~_is_finite(value) & (self.rows[row].rows > 0) & (column < self.columns.columns)

    def first_totals(self, sums: Fragment) -> Fragment:
        """NaN marks a total that needs no more terms: it is not wanted, or it stays NaN."""
        return sums.each(lambda *element: select(self.is_faulty(*element), convert(0, float32), math.nan))

    def added_to(self, totals: Fragment) -> Fragment:
        for term in range(_WARP_IN_FLIGHT):
            of_rows = [row.load(0, term) for row in self.rows]
            of_columns = {column: self.columns.load(term, column) for column in totals.layout.column_offsets()}
            terms = (total + of_rows[row] * of_columns[column] for total, row, column in totals.elements())
            totals = replace(totals, registers=tuple(terms))
        return totals

    def moved_on(self) -> _Lines:
        rows = tuple(row.moved(0, _WARP_IN_FLIGHT) for row in self.rows)
        return _Lines(rows, self.columns.moved(_WARP_IN_FLIGHT, 0))

    def merged(self, sums: Fragment, totals: Fragment) -> Fragment:
        """Finite sums stay, so that no result depends on another's row or column."""
        return sums.map(lambda value, total: select(_is_finite(value), value, total), totals)


def repaired(sums: Fragment, repair: Repair | None, task: Task) -> Fragment:
    return sums if repair is None else repair.mended(sums, task)


def _is_finite(value: Scalar) -> Scalar:
    return abs(value) < math.inf


def _may_need_repair(sums: Fragment) -> Scalar:
    return any_lane(~_is_finite(probe(sums.registers)))


def _faults(sums: Fragment) -> tuple[Scalar, ...]:
    """A bit for each register."""
    bits = [select(_is_finite(x), 0, convert(1 << at % _WORD, uint32)) for at, x in enumerate(sums.registers)]
    return tuple(functools.reduce(operator.or_, bits[at : at + _WORD]) for at in range(0, len(bits), _WORD))


def _with(sums: Fragment, index: Scalar, value: Scalar) -> Fragment:
    return replace(sums, registers=tuple(select(index == at, value, x) for at, x in enumerate(sums.registers)))


@device_function
def _repaired_if_needed(sums: Fragment, repair: Repair, task: Task) -> Fragment:
    if _may_need_repair(sums):
        faults = _faults(sums)
        for index in range(sums.layout.elements):
            if pick(faults, index // _WORD) >> index % _WORD & 1:
                row, column = repair.terms_of(task, sums.layout, index)
                total, term = convert(0, float32), 0
                while term < row.columns and _is_finite(total):  # so NaN in the operands costs little
                    for i in unrolled(_IN_FLIGHT):
                        total += row.load(0, term + i) * column.load(term + i, 0)
                    term += _IN_FLIGHT
                if term and _is_finite(total):
                    sums = _with(sums, index, total)
        sync_warp()
    return sums


def _some_are_numbers(totals: Fragment) -> Scalar:
    return functools.reduce(operator.or_, (total == total for total in totals.registers))


@device_function
def _remade(sums: Fragment, lines: _Lines) -> Fragment:
    totals = lines.first_totals(sums)
    while lines.columns.rows > 0 and _some_are_numbers(totals):
        totals, lines = lines.added_to(totals), lines.moved_on()
    sync_warp()
    return lines.merged(sums, totals)


def _remade_in_parts(sums: Fragment, repair: WarpRepair, task: Task) -> Fragment:
    layout, width = sums.layout, math.gcd(sums.layout.warp_columns, _WARP_COLUMNS)
    firsts = range(0, layout.warp_columns, width)
    return Fragment.side_by_side([_remade(sums.columns(at, width), repair.lines_of(task, layout, at)) for at in firsts])


@device_function
def _remade_if_needed(sums: Fragment, repair: WarpRepair, task: Task) -> Fragment:
    return _remade_in_parts(sums, repair, task) if _may_need_repair(sums) else sums
