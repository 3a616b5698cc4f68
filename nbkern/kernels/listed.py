"""A list of unrelated matrices, and of their tiles. An entry is a batch entry whose sizes and strides are its own."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.tile import convert, int32, int64, select
from nbkern.tile.experimental import (
    ENTRIES,
    POINTER,
    Divisor,
    Parameter,
    ParameterTable,
    Place,
    Scalar,
    StridedAccess,
    StridedMatrix,
)


@dataclass(frozen=True)
class ListedMatrices:
    """A kernel parameter, filled by `matrices_argument`, that is used as a `StridedArray` with one batch axis is."""

    table: ParameterTable

    @classmethod
    def describe(cls, access: StridedAccess) -> ListedMatrices:
        matrix = StridedMatrix(access, Parameter(POINTER), *map(Parameter, (int32, int32, int64, int64)))
        return cls(ParameterTable.describe(matrix, ENTRIES))

    def __getitem__(self, batch: tuple[Scalar, ...]) -> StridedMatrix:
        return self.table[batch[0]]


@dataclass(frozen=True)
class _Grid:
    first: Scalar = Parameter(int32)  # the number of an entry's first tile
    across: Divisor = Divisor()


@dataclass(frozen=True)
class ListedTiles:
    """A kernel parameter, filled by `tiles_argument`. Tiles are numbered along the rows of one entry after another."""

    rows: int
    columns: int
    grids: ParameterTable
    entries: Scalar = Parameter(int32)
    count: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, rows: int, columns: int) -> ListedTiles:
        return cls(rows, columns, ParameterTable.describe(_Grid(), ENTRIES))

    def place(self, tile: Scalar) -> Place:
        """By a binary search."""
        entry = convert(0, int32)
        for shift in range(1, ENTRIES.bit_length()):
            later = entry + (ENTRIES >> shift)
            entry = select((later < self.entries) & (self.grids[later].first <= tile), later, entry)
        grid = self.grids[entry]
        down, across = grid.across.divide(tile - grid.first)
        return Place((entry,), down * self.rows, across * self.columns)
