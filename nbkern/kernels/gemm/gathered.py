"""Matrices whose tiles are gathered row by row with cp.async, which TMA cannot do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.indexed import IndexedArray
from nbkern.tile import Tile, thread_index
from nbkern.tile.experimental import CHUNK, LineSource, Place, Scalar, StridedMatrix


@dataclass(frozen=True)
class GatheredTiles:
    """A kernel parameter: row-major tiles of indexed rows, which so many threads copy together.

    The host found that the rows' stride fits 32 bits.
    """

    source: IndexedArray
    tile: Tile
    threads: int


@dataclass(frozen=True)
class LookedUp(LineSource):
    """The source of one row of tiles. It holds the indices of the rows that this thread copies."""

    _matrix: StridedMatrix
    _indices: tuple[Scalar, ...]  # -1 for none
    _apart: int

    def line_at(self, further: int, column: Scalar) -> tuple[Scalar, Scalar]:
        index = self._indices[further // self._apart]
        return self._matrix.moved(0, column).near_address(index), index >= 0

    @property
    def columns(self) -> Scalar:
        return self._matrix.columns


def looked_up(array: Any, place: Place) -> Any:
    """What to load the tiles in the rows of `place` from: the array itself, unless they are gathered."""
    if not isinstance(array, GatheredTiles):
        return array
    tile, matrix = array.tile, place.matrix_of(array.source)
    chunks = tile.columns * tile.dtype.itemsize // CHUNK
    first, apart = place.row + thread_index() % array.threads // chunks, array.threads // chunks
    indices = tuple(matrix.index(first + further) for further in range(0, tile.rows, apart))
    return LookedUp(array.source.array[place.batch].with_adjacent_columns(), indices, apart)
