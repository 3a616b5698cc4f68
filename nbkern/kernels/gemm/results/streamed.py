"""An epilogue's operand that lies as the result does, such as a residual, and takes the result's way backwards.

A warp loads a piece in whole chunks, and lays it in the buffer through which that piece of the result then leaves. So
it takes no shared memory from the mainloop, and few registers beside the sums.

The fence before a piece leaves waits for all of the warp's loads. So they come in few bursts, each as large as the
registers allow, and not one beside each piece.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.tile import Fragment, SharedTile, lane_index, sync_warp, uint32, when
from nbkern.tile.experimental import (
    ATOM_ROWS,
    CHUNK,
    WARP,
    FragmentLayout,
    GlobalTiles,
    Place,
    Scalar,
    StridedArray,
    Task,
    Tiling,
    bind,
    elements,
    end_basic_block,
    pinned,
)

_memory = bind("memory")

_APART = 2  # steps from one strip's prefetch to the next
_ROOM = 176  # registers for the sums that are left and the pieces on their way
_MOST_AHEAD = 32  # registers for those pieces, beyond the ones that sums have left
_NARROWEST = 16  # columns of a part, while the sums leave no room


@dataclass(frozen=True)
class Prefetcher:
    """A kernel parameter. The producer asks L2 for a tile's strips, spread over its last steps."""

    source: GlobalTiles
    tiling: Tiling

    def load(self, task: Task, step: Scalar) -> None:
        left = task.steps - 1 - step
        row = left // _APART * ATOM_ROWS
        with when((left % _APART == 0) & (row < self.tiling.rows) & ~task.is_partial):
            for column in range(0, self.tiling.columns, self.source.access.tile.columns):
                self.source.prefetch_tile(task.batch, task.row + row, task.column + column)


class Stream:
    """One warp's part of one tile."""

    def __init__(self, source: StridedArray, layout: FragmentLayout, place: Place) -> None:
        self._layout = layout
        self._matrix = source[place.batch].with_adjacent_columns().moved(place.row + layout.warp_row(), place.column)
        (self._lane,) = pinned((lane_index(),))  # or what follows from it would be held through the mainloop
        self._loaded: list[list[elements.Words]] = []
        self._taken = 0

    def next_piece(self, buffer: SharedTile) -> Iterator[tuple[int, Fragment]]:
        """In the writer's order. It comes in parts, each with its first column."""
        layout, piece = self._layout, buffer.tile
        vec, pieces = CHUNK // piece.dtype.itemsize, layout.strips * layout.warp_columns // piece.columns
        chunks, words = piece.columns // vec, piece.bytes // (4 * WARP)
        first, rows = (self._lane // chunks, self._lane % chunks * vec), range(0, piece.rows, WARP // chunks)
        matrix, sums = self._matrix.moved(*first), layout.elements * (pieces - self._taken) // pieces
        ahead = max(min(_ROOM, layout.elements + _MOST_AHEAD) - sums, 0) // words

        def load_if_none_is_left(count: int) -> None:
            if len(self._loaded) > self._taken:
                return
            for index in range(self._taken, min(self._taken + count, pieces)):
                strip, column = divmod(index * piece.columns, layout.warp_columns)
                self._loaded.append([matrix.load_words(strip * layout.strip_pitch + it, column, vec) for it in rows])

        load_if_none_is_left(1 + ahead)
        for row, chunk in zip(rows, self._loaded[self._taken], strict=True):
            _memory.store_shared_vector(buffer.address_of(*first, row), chunk, type=uint32, count=len(chunk))
        sync_warp()
        width = _NARROWEST if sums > _ROOM else piece.columns
        for column in range(0, piece.columns, width):
            if column:
                end_basic_block()
            yield column, buffer.fragment(FragmentLayout(1, width, 1, 1), column, width)
        self._taken += 1
        load_if_none_is_left(ahead)  # after the function's own loads, which would have to wait behind these
        sync_warp()
