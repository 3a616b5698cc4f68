"""FP8 that a warpgroup widens into a tile of 16 bits. A thread takes a chunk of some lines in each of its panels."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import bind
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.dtypes import uint32
from nbkern.plan.tiles import CHUNK
from nbkern.tile import fp8
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import lane_index, thread_index

_memory = bind("memory")

_AT_ONCE = 4  # chunks in a thread's registers


@dataclass(frozen=True)
class NarrowTile:
    """In shared memory. Lanes run down the lines, so neither their loads nor their stores meet in a bank."""

    tile: SharedTile

    def store(self, to: SharedTile) -> None:
        tile, first = to.tile, (lane_index(), thread_index() // WARP % WARPGROUP * CHUNK)
        if tile.panel_width != WARPGROUP * CHUNK or tile.rows % WARP or tile.major != "row":
            raise TypeError(f"{tile} is not whole squares of {WARP} rows and {WARPGROUP * CHUNK} columns")
        places = [(line, at) for line in range(0, tile.rows, WARP) for at in range(0, tile.columns, tile.panel_width)]
        for start in range(0, len(places), _AT_ONCE):
            chunks = {
                place: _memory.load_shared_vector(self.tile.address_of(*first, *place), count=4)
                for place in places[start : start + _AT_ONCE]
            }
            for (line, column), words in chunks.items():
                wide = sum((fp8.widen_word(word, self.tile.tile.dtype, tile.dtype) for word in words), ())
                for half in range(2):
                    address = to.address_of(*first, line, column + half * CHUNK // 2)
                    _memory.store_shared_vector(address, wide[4 * half :][:4], type=uint32, count=4)
