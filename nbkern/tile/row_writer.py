"""Writes a group's fragments to rows that lie anywhere. TMA could neither scatter them nor stop at the group's end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Scalar, bind
from nbkern.plan.block import WARP
from nbkern.plan.tiles import CHUNK
from nbkern.tile.schedule import Place
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import lane_index, sync_warp
from nbkern.tile.tma_writer import TmaWriter

_memory = bind("memory")


@dataclass(frozen=True)
class RowWriter(TmaWriter):
    """It stages pieces in the same way, and the warp itself copies each to a `PickedArray`, 16 bytes a lane."""

    def close(self) -> None:
        """It has nothing to wait for."""

    @property
    def _nowhere(self) -> Place:
        return replace(super()._nowhere, end=0)

    def _wait_for_buffer(self, buffers: int) -> None:
        sync_warp()

    def _send(self, buffer: SharedTile, target: Any, place: Place, row: Scalar, column: Scalar) -> None:
        piece = buffer.tile
        per_chunk = CHUNK // piece.dtype.itemsize
        chunks = piece.columns // per_chunk
        line, along = lane_index() // chunks, lane_index() % chunks * per_chunk
        matrix = place.matrix_of(target).with_adjacent_columns().moved(row + line, column + along)
        sync_warp()
        for further in range(0, piece.rows, WARP // chunks):
            words = _memory.load_shared_vector(buffer.address_of(line, along, further), count=4)
            address, exists = matrix.line(further)
            _memory.store_global_vector(address, words, exists & (matrix.columns > 0), count=4)
