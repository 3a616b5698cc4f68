"""Adds fragments to the float32 sums of dq in global memory, atomically (sm_90).

The sums lie in the order in which a warp holds them, so every access is to whole lines and no warp waits for another.
Those beyond the last query or column are never touched, which saves short sequences much of their traffic. The widest
are the exception: their mainloop has no time for the test.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.attention.backward.passes_plan import SumsPlan
from nbkern.kernels.attention.backward.plan import PIECE, WIDEST_SUMS
from nbkern.kernels.attention.backward.row_stats import entry_of
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Fragment, convert, float32, int32, int64, lane_index, select, warp_index, when
from nbkern.tile.experimental import (
    ATOM_COLUMNS,
    ATOM_ROWS,
    POINTER,
    WARP,
    WARPGROUP,
    FragmentLayout,
    Parameter,
    Scalar,
    elements,
)

_VEC = 4


@dataclass(frozen=True)
class DqSums:
    """A kernel parameter. Its tiles are numbered as the entries of the row stats are, and each is two pieces."""

    rows: int  # of a tile
    pointer: Scalar = Parameter(POINTER)
    pitches: tuple[Scalar, ...] = (Parameter(int32),) * 3
    columns: Scalar = Parameter(int32)  # of the products

    def corner(self, warp: Scalar) -> tuple[Scalar, Scalar]:
        """Of a warp's piece in its tile."""
        start = warp // WARPGROUP * PIECE
        return (start, 0) if self.rows > PIECE else (0, start)

    def strip(self, task: Task, warp: Scalar) -> Strip:
        row, column = self.corner(warp)
        tile = self.pointer + convert(entry_of(self.pitches, task, task.tile), int64) * SumsPlan.entry_bytes
        has_rows = (row + warp % WARPGROUP * ATOM_ROWS < task.queries) | (self.columns == WIDEST_SUMS)
        return Strip(tile + warp * (ATOM_ROWS * PIECE * 4), select(has_rows, self.columns - column, 0))

    def clear(self, task: Task, threads: int) -> None:
        for first in range(0, SumsPlan.warps, threads // WARP):
            warp = first + warp_index()
            self.strip(task, warp).clear(warp < SumsPlan.warps)


@dataclass(frozen=True)
class Strip:
    """One warp's rows of a piece."""

    address: Scalar
    columns: Scalar  # that exist

    def clear(self, active: Scalar) -> None:
        for place, exists in self._places(PIECE):
            elements.store(place, float32, (0.0,) * _VEC, exists & active)

    def add(self, terms: Fragment, dim: int) -> None:
        """Each test is a branch, so it makes only two: either piece of `dim` columns has those of the last."""
        places, cut = [place for place, _ in self._places(terms.layout.warp_columns)], (dim - 1) % PIECE + 1
        for first, end in ((0, cut), (cut, terms.layout.warp_columns))[: 1 + (cut < terms.layout.warp_columns)]:
            with when(dim == WIDEST_SUMS or first < self.columns):
                for index in range(first // ATOM_COLUMNS, end // ATOM_COLUMNS):
                    elements.add_atomically(places[index], terms.registers[index * _VEC :][:_VEC], True)

    def load(self, layout: FragmentLayout) -> Fragment:
        vectors = (elements.load(place, float32, _VEC, exists) for place, exists in self._places(layout.warp_columns))
        return Fragment(layout, float32, sum(vectors, ()))

    def _places(self, width: int) -> Iterator[tuple[Scalar, Scalar]]:
        """The address of each of this thread's vectors, and whether it exists."""
        mine = self.address + lane_index() * _VEC * 4
        return ((mine + column * ATOM_ROWS * 4, column < self.columns) for column in range(0, width, ATOM_COLUMNS))
