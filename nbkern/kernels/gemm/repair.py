"""Makes again, in float32, the sums of a TF32 product that came out infinite or NaN.

Rounding to TF32 takes the largest numbers to infinity, and TMA cannot be told to saturate. It is rare, so the main loop
goes unguarded, and each thread then adds up the terms of such a sum alone, straight from global memory.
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


@dataclass(frozen=True)
class Repair:
    """A kernel parameter."""

    a: IndexedArray
    b: StridedArray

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


def repaired(sums: Fragment, repair: Repair | None, task: Task) -> Fragment:
    return sums if repair is None else _repaired_if_needed(sums, repair, task)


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
