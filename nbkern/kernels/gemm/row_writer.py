"""Writes a group's fragments to rows that lie anywhere. TMA could neither scatter them nor stop at the group's end."""

from __future__ import annotations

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
class RowWriter(TmaWriter):
    """It stages pieces in the same way, and the warp itself copies each to an `IndexedArray`, 16 bytes a lane."""

    def close(self) -> None:
        """It has nothing to wait for."""

    def _located(self, target: Any, place: Place) -> _Rows:
        matrix = place.matrix_of(target)
        first = place.row + self.layout.warp_row() + lane_index() % ATOM_ROWS
        return _Rows(
            target, tuple(matrix.index(first + at * self.layout.strip_pitch) for at in range(self.layout.strips))
        )

    def _wait_for_buffer(self, buffers: int) -> None:
        sync_warp()

    def _send(self, buffer: SharedTile, target: Any, place: Place, strip: int, column: Scalar) -> None:
        piece = buffer.tile
        per_chunk = CHUNK // piece.dtype.itemsize
        chunks = piece.columns // per_chunk
        line, along = lane_index() // chunks, lane_index() % chunks * per_chunk
        matrix = target.array[(0,) * BATCH_AXES].with_adjacent_columns().moved(0, column + along)
        sync_warp()
        for further in range(0, piece.rows, WARP // chunks):
            words = _memory.load_shared_vector(buffer.address_of(line, along, further), count=4)
            row = matrix.row_at(from_lane(target.indices[strip], line + further))
            _memory.store_global_vector(row.pointer, words, row.contains(0, 0), count=4)
