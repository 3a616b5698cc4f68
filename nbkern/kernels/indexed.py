"""Matrices whose rows are named by indices that lie on the device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.counts import Counts
from nbkern.tile import int32, select
from nbkern.tile.experimental import Parameter, Scalar, StridedAccess, StridedArray, StridedMatrix, Value


@dataclass(frozen=True)
class IndexedArray:
    """A kernel parameter, filled by `indexed_argument`, that is used as a `StridedArray` is.

    Row r is the array's row `indices[r]`, or with no indices its row r. A bad index is as a row beyond the edge.
    """

    array: StridedArray
    indices: Counts = Counts(is_reread=False)
    rows: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, access: StridedAccess) -> IndexedArray:
        return cls(StridedArray.describe(access))

    def __getitem__(self, batch: tuple[Scalar, ...]) -> IndexedMatrix:
        return IndexedMatrix(self.array[batch], self.indices, 0, self.rows)


@dataclass(frozen=True)
class IndexedMatrix:
    _matrix: StridedMatrix
    _indices: Counts
    _first: Scalar  # of the indices
    rows: Scalar

    @property
    def columns(self) -> Scalar:
        return self._matrix.columns

    def moved(self, row: Scalar, column: Scalar) -> IndexedMatrix:
        return IndexedMatrix(self._matrix.moved(0, column), self._indices, self._first + row, self.rows - row)

    def ending_at(self, row: Scalar) -> IndexedMatrix:
        return replace(self, rows=row)

    def with_adjacent_columns(self) -> IndexedMatrix:
        return replace(self, _matrix=self._matrix.with_adjacent_columns())

    def load(self, row: Scalar, column: Scalar) -> Value:
        return self._row(row).load(0, column)

    def store(self, row: Scalar, column: Scalar, value: Scalar) -> None:
        self._row(row).store(0, column, value)

    def prefetch(self, row: Scalar, column: Scalar) -> None:
        self._row(row).prefetch(0, column)

    def load_run(self, row: Scalar, column: Scalar, count: int) -> tuple[Value, ...]:
        return self._row(row).load_run(0, column, count)

    def store_run(self, row: Scalar, column: Scalar, values: tuple[Scalar, ...]) -> None:
        self._row(row).store_run(0, column, values)

    def index(self, row: Scalar) -> Scalar:
        """Of the array's row that this one is, or -1."""
        place, is_inside, count = self._first + row, row < self.rows, self._matrix.rows
        index = select(self._indices.is_given, self._indices.read(place, 0, -1, count, is_inside), place)
        return select(is_inside & (index < count), index, -1)

    def row_at(self, index: Scalar) -> StridedMatrix:
        """A matrix of that one row, or of none."""
        return replace(self._matrix.moved(index, 0), rows=select(index >= 0, 1, 0))

    def _row(self, row: Scalar) -> StridedMatrix:
        return self.row_at(self.index(row))


@dataclass(frozen=True)
class Transposed:
    """An `IndexedArray` or one of its matrices, with the indices naming its columns."""

    T: Any

    def __getitem__(self, batch: tuple[Scalar, ...]) -> Transposed:
        return Transposed(self.T[batch])

    def moved(self, row: Scalar, column: Scalar) -> Transposed:
        return Transposed(self.T.moved(column, row))

    def ending_at(self, column: Scalar) -> Transposed:
        return Transposed(self.T.ending_at(column))

    def store(self, row: Scalar, column: Scalar, value: Scalar) -> None:
        self.T.store(column, row, value)
