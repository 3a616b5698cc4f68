"""Writes sums from registers straight to global memory, in any layout and dtype."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from nbkern.compiler import Parameter, Scalar, Value, convert
from nbkern.plan.dtypes import DType, int64
from nbkern.plan.image import POINTER
from nbkern.plan.schedule import Tiling
from nbkern.tile import elements
from nbkern.tile.schedule import Place
from nbkern.tile.strided import StridedArray

Offset = tuple[int, int]  # rows and columns from the thread's first element


class Sums(Protocol):
    """A thread's share of a tile."""

    def origin(self) -> tuple[Scalar, Scalar]:
        """The row and column of its first element."""

    def vectors(self) -> Iterator[tuple[Offset, tuple[Scalar, ...]]]:
        """Each vector of neighbours in a row, and its place counted from the origin."""


@dataclass(frozen=True)
class DirectWriter:
    vectorized: bool  # the host found that the target `has_vectors`; otherwise each element is a store of its own

    def write(self, sums: Sums, target: StridedArray, place: Place) -> None:
        matrix, (row, column) = place.matrix_of(target), sums.origin()
        matrix = (matrix.with_adjacent_columns() if self.vectorized else matrix).moved(
            place.row + row, place.column + column
        )
        for (row, column), vector in sums.vectors():
            if self.vectorized:
                matrix.store_run(row, column, vector)
            else:
                for offset, value in enumerate(vector):
                    matrix.store(row, column + offset, value)

    def close(self) -> None:
        """Unlike a TmaWriter, it has nothing to wait for."""


@dataclass(frozen=True)
class Written:
    """A held tile of which nothing is left to write."""

    def write_piece(self) -> Written:
        return self

    def write_rest(self) -> Written:
        return self


@dataclass(frozen=True)
class Partials:
    """A kernel parameter: unrounded, row-major tiles for the sums of tasks that cover only some steps."""

    tiling: Tiling
    dtype: DType
    pointer: Scalar = Parameter(POINTER)

    def write(self, sums: Sums, slot: Scalar) -> None:
        first = self._address(slot, *sums.origin())
        for (row, column), vector in sums.vectors():
            elements.store(first + (row * self.tiling.columns + column) * self.dtype.itemsize, self.dtype, vector)

    def read(self, slot: Scalar, row: Scalar, column: Scalar, count: int, active: Scalar) -> tuple[Value, ...]:
        return elements.load(self._address(slot, row, column), self.dtype, count, active)

    def _address(self, slot: Scalar, row: Scalar, column: Scalar) -> Scalar:
        index = (convert(slot, int64) * self.tiling.rows + row) * self.tiling.columns + column
        return self.pointer + index * self.dtype.itemsize
