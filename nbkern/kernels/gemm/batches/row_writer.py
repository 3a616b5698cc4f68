"""Writes fragments to rows that lie anywhere. TMA could neither scatter a group's nor stop at its end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.indexed import IndexedArray
from nbkern.tile import SharedTile, lane_index, sync_warp
from nbkern.tile.experimental import ATOM_ROWS, BATCH_AXES, CHUNK, WARP, Place, Scalar, TmaWriter, bind, from_lane

_memory = bind("memory")


@dataclass(frozen=True)
class _Rows:
    array: IndexedArray  # all groups share its one matrix
    indices: tuple[Scalar, ...]  # of each strip, the row with this lane's number


@dataclass(frozen=True)
class WarpWriter(TmaWriter):
    """It stages pieces in the same way, and the warp itself sends each, 16 bytes a lane."""

    def close(self) -> None:
        """It has nothing to wait for."""

    def _wait_for_buffer(self, buffers: int) -> None:
        sync_warp()

    @staticmethod
    def _first_chunk(buffer: SharedTile) -> tuple[Scalar, Scalar]:
        """This lane's row and column in a piece."""
        per_chunk = CHUNK // buffer.tile.dtype.itemsize
        chunks = buffer.tile.columns // per_chunk
        return lane_index() // chunks, lane_index() % chunks * per_chunk

    @staticmethod
    def _chunks(buffer: SharedTile, line: Scalar, along: Scalar) -> Iterator[tuple[Scalar, Any]]:
        """The row and the words of each of this lane's, from its first on."""
        piece = buffer.tile
        sync_warp()
        for further in range(0, piece.rows, WARP * CHUNK // (piece.columns * piece.dtype.itemsize)):
            words = _memory.load_shared_vector(buffer.address_of(line, along, further), count=4)
            yield line + further, words


@dataclass(frozen=True)
class RowWriter(WarpWriter):
    """To an `IndexedArray`."""

    def _located(self, target: Any, place: Place) -> _Rows:
        matrix = place.matrix_of(target)
        first = place.row + self.layout.warp_row() + lane_index() % ATOM_ROWS
        return _Rows(
            target, tuple(matrix.index(first + at * self.layout.strip_pitch) for at in range(self.layout.strips))
        )

    def _send(self, buffer: SharedTile, target: Any, place: Place, strip: int, column: Scalar) -> None:
        first, along = self._first_chunk(buffer)
        matrix = target.array[(0,) * BATCH_AXES].with_adjacent_columns().moved(0, column + along)
        for line, words in self._chunks(buffer, first, along):
            row = matrix.row_at(from_lane(target.indices[strip], line))
            _memory.store_global_vector(row.pointer, words, row.contains(0, 0), count=4)
