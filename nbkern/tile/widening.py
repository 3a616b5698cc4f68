"""FP8 that a warpgroup widens into a tile of 16 bits. A thread takes a chunk of some lines in each of its panels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbkern.compiler import Scalar, bind
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.dtypes import DType, uint32
from nbkern.plan.tiles import CHUNK
from nbkern.tile import elements, fp8
from nbkern.tile.shared import SharedTile
from nbkern.tile.strided import StridedMatrix
from nbkern.tile.threads import lane_index, thread_index

_memory = bind("memory")

_AT_ONCE = 4  # chunks in a thread's registers


@dataclass(frozen=True)
class NarrowTile:
    """In shared memory. Lanes run down the lines, so neither their loads nor their stores meet in a bank."""

    tile: SharedTile

    def store(self, to: SharedTile) -> None:
        first = lane_index(), thread_index() // WARP % WARPGROUP * CHUNK

        def chunk_at(*further: int) -> elements.Words:
            return _memory.load_shared_vector(self.tile.address_of(*first, *further), count=4)

        _widen(to, self.tile.tile.dtype, first, chunk_at)


@dataclass(frozen=True)
class NarrowRows:
    """In global memory, along which lanes run."""

    dtype: DType
    row_at: Callable[[Scalar], StridedMatrix]  # a line, as one row of whole aligned chunks, or as none for zeros

    def store(self, to: SharedTile) -> None:
        line, column = thread_index() // WARPGROUP % WARP, thread_index() % WARPGROUP * CHUNK

        def chunk_at(below: int, panel: int) -> elements.Words:
            return self.row_at(line + below).load_words(0, column + panel, CHUNK)

        _widen(to, self.dtype, (line, column), chunk_at)


def _widen(to: SharedTile, dtype: DType, first: tuple[Scalar, Scalar], chunk_at: Callable[..., elements.Words]) -> None:
    """`first` is this thread's place among 32 lines of one panel."""
    tile = to.tile
    if tile.panel_width != WARPGROUP * CHUNK or tile.rows % WARP or tile.major != "row":
        raise TypeError(f"{tile} is not whole squares of {WARP} rows and {WARPGROUP * CHUNK} columns")
    places = [(line, at) for line in range(0, tile.rows, WARP) for at in range(0, tile.columns, tile.panel_width)]
    for start in range(0, len(places), _AT_ONCE):
        for (line, column), words in [(place, chunk_at(*place)) for place in places[start : start + _AT_ONCE]]:
            wide = sum((fp8.widen_word(word, dtype, tile.dtype) for word in words), ())
            for half in range(2):
                address = to.address_of(*first, line, column + half * CHUNK // 2)
                _memory.store_shared_vector(address, wide[4 * half :][:4], type=uint32, count=4)
