"""Matrices in global memory that threads reach by their strides."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Parameter, Scalar, Value, bind, convert
from nbkern.plan.dtypes import int32, int64
from nbkern.plan.image import POINTER
from nbkern.plan.strided import StridedAccess
from nbkern.tile import elements

_integer, _memory = bind("integer"), bind("memory")


@dataclass(frozen=True)
class StridedArray:
    """A kernel parameter, made by `describe` and filled by `access.argument(view)`.

    Index it by batch, the innermost axis first, to get one matrix.
    """

    access: StridedAccess
    batch_strides: tuple[Scalar, ...]
    pointer: Scalar = Parameter(POINTER)
    rows: Scalar = Parameter(int32)
    columns: Scalar = Parameter(int32)
    row_stride: Scalar = Parameter(int64)
    column_stride: Scalar = Parameter(int64)

    @classmethod
    def describe(cls, access: StridedAccess) -> StridedArray:
        return cls(access, (Parameter(int64),) * access.batch_axes)

    def __getitem__(self, batch: tuple[Scalar, ...]) -> StridedMatrix:
        if not isinstance(batch, tuple | list) or len(batch) != len(self.batch_strides):
            raise TypeError(
                f"a StridedArray takes {len(self.batch_strides)} batch indices, the innermost axis first; "
                "give 0 for an axis that the array lacks"
            )
        offset = sum(index * stride for index, stride in zip(batch, self.batch_strides, strict=True))
        geometry = self.rows, self.columns, self.row_stride, self.column_stride
        return StridedMatrix(self.access, self.pointer + offset, *geometry)

    def near_address(self, start: Scalar, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> Scalar:
        """So far from `start`, in one instruction an axis, where the host found that these strides fit 32 bits."""
        steps = (*zip(batch[::-1], self.batch_strides[: len(batch)][::-1], strict=True), (column, self.column_stride))
        for index, stride in (*steps, (row, self.row_stride)):
            if isinstance(index, Value) or index:
                start = _integer.step_from(start, index, convert(stride, int32))
        return start


@dataclass(frozen=True)
class StridedMatrix:
    """What lies beyond its edges reads as zero and is not written."""

    access: StridedAccess
    pointer: Scalar
    rows: Scalar
    columns: Scalar
    row_stride: Scalar
    column_stride: Scalar

    has_cheap_addresses = True

    @property
    def T(self) -> StridedMatrix:
        return StridedMatrix(self.access, self.pointer, self.columns, self.rows, self.column_stride, self.row_stride)

    def moved(self, row: Scalar, column: Scalar) -> StridedMatrix:
        """The part from (row, column) on."""
        left = self.rows - row, self.columns - column
        return StridedMatrix(self.access, self.address(row, column), *left, self.row_stride, self.column_stride)

    def with_adjacent_columns(self) -> StridedMatrix:
        """For a matrix whose columns the host found adjacent: offsets along a row become constants."""
        geometry = self.rows, self.columns, self.row_stride, convert(self.access.dtype.itemsize, int64)
        return StridedMatrix(self.access, self.pointer, *geometry)

    def address(self, row: Scalar, column: Scalar) -> Scalar:
        return self.pointer + row * self.row_stride + column * self.column_stride

    def near_address(self, row: Scalar, column: Scalar | None = None) -> Scalar:
        """In one instruction for each axis, where the host found that the strides fit 32 bits."""
        address = _integer.step_from(self.pointer, row, convert(self.row_stride, int32))
        return address if column is None else _integer.step_from(address, column, convert(self.column_stride, int32))

    @property
    def adjacent(self) -> Scalar:
        """The elements of a row that lie side by side, if its columns are adjacent."""
        return self.columns

    def has_row(self, row: Scalar) -> Scalar:
        return row < self.rows

    def contains(self, row: Scalar, column: Scalar) -> Scalar:
        return (row < self.rows) & (column < self.columns)

    def load(self, row: Scalar, column: Scalar) -> Value:
        if self.access.bytewise:
            place = self.address(row, column), self.access.dtype, self.access.swapped
            return elements.load_bytewise(*place, self.contains(row, column))
        return self.load_run(row, column, 1)[0]

    def store(self, row: Scalar, column: Scalar, value: Scalar) -> None:
        if self.access.bytewise:
            place = self.address(row, column), self.access.dtype, self.access.swapped
            elements.store_bytewise(*place, value, self.contains(row, column))
        else:
            self.store_run(row, column, (value,))

    def prefetch(self, row: Scalar, column: Scalar, level: str = "L2") -> None:
        _memory.prefetch(self.address(row, column), self.contains(row, column), level=level)

    def load_run(self, row: Scalar, column: Scalar, count: int) -> tuple[Value, ...]:
        """Neighbours in a row, where the host found `has_vectors(view, count)`."""
        return elements.load(self.address(row, column), self.access.dtype, count, self.contains(row, column))

    def store_run(self, row: Scalar, column: Scalar, values: tuple[Scalar, ...]) -> None:
        elements.store(self.address(row, column), self.access.dtype, values, self.contains(row, column))

    def load_words(self, row: Scalar, column: Scalar, count: int) -> elements.Words:
        """A vector of `count` elements, still packed."""
        size = count * self.access.dtype.itemsize
        return elements.load_words(self.address(row, column), size, self.contains(row, column))

    def store_words(self, row: Scalar, column: Scalar, words: elements.Words) -> None:
        elements.store_words(self.address(row, column), 4 * len(words), words, self.contains(row, column))
