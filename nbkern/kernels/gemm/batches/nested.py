"""The stores of a result whose rows and columns each run over two axes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.kernels.gemm.batches.row_writer import WarpWriter
from nbkern.tile import SharedTile, Tile, int64
from nbkern.tile.experimental import (
    Divisor,
    DType,
    Parameter,
    Place,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
)


@dataclass(frozen=True)
class _Nesting:
    inner: Divisor = Divisor()  # its length
    gap: Scalar = Parameter(int64)  # bytes from the end of the inner axis to its next start

    def gaps_before(self, index: Scalar) -> Scalar:
        return self.inner.divide(index)[0] * self.gap


@dataclass(frozen=True)
class NestedArray:
    """A kernel parameter that is stored to as a `StridedArray` is. No vector crosses a gap."""

    array: StridedArray  # with the inner axes' strides
    rows: _Nesting = _Nesting()
    columns: _Nesting = _Nesting()

    def __getitem__(self, batch: tuple[Scalar, ...]) -> _NestedMatrix:
        return _NestedMatrix(self.array[batch].with_adjacent_columns(), self.rows, self.columns)


@dataclass(frozen=True)
class _NestedMatrix:
    _whole: StridedMatrix
    _rows: _Nesting
    _columns: _Nesting
    _row: Scalar = 0  # from which it is counted
    _column: Scalar = 0

    def with_adjacent_columns(self) -> _NestedMatrix:
        return self

    def moved(self, row: Scalar, column: Scalar) -> _NestedMatrix:
        return replace(self, _row=self._row + row, _column=self._column + column)

    def store(self, row: Scalar, column: Scalar, value: Scalar) -> None:
        self.store_run(row, column, (value,))

    def store_run(self, row: Scalar, column: Scalar, values: tuple[Scalar, ...]) -> None:
        self.at(row, column).store_run(0, 0, values)

    def at(self, row: Scalar, column: Scalar) -> StridedMatrix:
        """A matrix that starts at that element, and is right up to the next gaps."""
        row, column = self._row + row, self._column + column
        rest = self._whole.moved(row, column)
        return replace(rest, pointer=rest.pointer + self._rows.gaps_before(row) + self._columns.gaps_before(column))


@dataclass(frozen=True)
class NestedWriter(WarpWriter):
    def _send(self, buffer: SharedTile, target: Any, place: Place, strip: int, column: Scalar) -> None:
        matrix = target[place.batch].moved(place.row + self.layout.warp_row() + strip * self.layout.strip_pitch, column)
        first, along = self._first_chunk(buffer)
        for line, words in self._chunks(buffer, first, along):
            matrix.at(line, along).store_words(0, 0, words)


class NestedBatch(EvenBatch):
    staging_writer = NestedWriter

    def target(self, dtype: DType) -> NestedArray:
        return NestedArray(StridedArray.describe(StridedAccess(dtype)))

    def staged_target(self, piece: Tile) -> NestedArray:
        return self.target(piece.dtype)
