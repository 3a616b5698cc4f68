"""Lines of FP8 that a warpgroup holds in registers, on their way into a tile of 16 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nbkern.compiler import Scalar, bind
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.dtypes import DType, uint16, uint32
from nbkern.plan.tiles import CHUNK, Tile
from nbkern.tile import elements, fp8
from nbkern.tile.shared import SharedTile
from nbkern.tile.strided import StridedMatrix
from nbkern.tile.threads import thread_index

_memory = bind("memory")


@dataclass(frozen=True)
class NarrowLines:
    """A thread has one chunk of some lines in each panel, which becomes two. Nothing waits for them until `store`."""

    tile: Tile
    dtype: DType
    _chunks: tuple[elements.Words, ...]

    @classmethod
    def fetch(cls, tile: Tile, dtype: DType, row_at: Callable[[Scalar], StridedMatrix]) -> NarrowLines:
        """`row_at` gives a line as a matrix of one row, in whole aligned chunks, or of none for zeros."""
        line, column = _first_chunk(tile)
        rows = {further: row_at(line + further) for further in dict.fromkeys(further for further, _ in _steps(tile))}
        chunks = tuple(rows[further].load_words(0, column + panel, CHUNK) for further, panel in _steps(tile))
        return cls(tile, dtype, chunks)

    def store(self, to: SharedTile) -> None:
        first = _first_chunk(self.tile)
        for (further, panel), words in zip(_steps(self.tile), self._chunks, strict=True):
            pairs = elements.unpack(words, uint16, CHUNK // 2)
            wide = tuple(fp8.widen_to_word(pair, self.dtype, self.tile.dtype) for pair in pairs)
            for half in range(2):
                address = to.address_of(*first, further, panel + half * CHUNK // 2)
                _memory.store_shared_vector(address, wide[4 * half :][:4], type=uint32, count=4)


def _first_chunk(tile: Tile) -> tuple[Scalar, Scalar]:
    thread, across = thread_index() % (WARP * WARPGROUP), tile.panel_width // CHUNK
    return thread // across, thread % across * CHUNK


def _steps(tile: Tile) -> Iterator[tuple[int, int]]:
    """From a thread's first chunk to each of its chunks, in lines and columns."""
    apart = WARP * WARPGROUP * CHUNK // tile.panel_width
    return ((line, at) for line in range(0, tile.rows, apart) for at in range(0, tile.columns, tile.panel_width))
