"""FP8 keys and values, which threads widen on their way to shared memory. So the products keep `q`'s 16 bits."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.sources import IsRead, KeySource
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Tile, thread_index, warp_index, when
from nbkern.tile.experimental import WARP, WARPGROUP, NarrowLines, Pipeline, Scalar, elect_one

_AHEAD = 2  # blocks. Only L2 can hold enough loads in flight to keep memory busy
_CACHE_LINE = 128  # bytes


@dataclass(frozen=True)
class WidenedSource:
    """A kernel parameter that is used as the `KeySource` in it is. One warpgroup makes each tile."""

    source: KeySource
    tile: Tile
    warpgroup: int  # of the block

    @property
    def array(self) -> Any:
        return self.source.array

    def gaps(self, task: Task, block: KeyBlock) -> Any:
        return self.source.gaps(task, block)

    def copy(self, empty: Any, task: Task, block: KeyBlock, is_read: IsRead | None = None) -> None:
        empty.fill(self._fetch(task, block, is_read))

    def feeds(self, producer: Any) -> Scalar:
        return True

    def feed_used(self, ring: Pipeline, name: str, task: Task, block: KeyBlock, via: Pipeline) -> None:
        self.feed(ring, name, task, block, functools.partial(block.is_used, task))

    def feed(self, ring: Pipeline, name: str, task: Task, block: KeyBlock, is_read: IsRead | None = None) -> None:
        with when(warp_index() // WARPGROUP == self.warpgroup):
            lines, empty = self._fetch(task, block, is_read), ring.acquire()
            getattr(empty, name).fill(lines)
            empty.publish()
            with when(elect_one() & (warp_index() % WARPGROUP == 0)):
                empty.commit()

    def _fetch(self, task: Task, block: KeyBlock, is_read: IsRead | None) -> NarrowLines:
        def row_at(line: Scalar) -> Any:
            row = self.source.row(task, block.first_key + line, block.exists & (is_read(line) if is_read else True))
            return row.with_adjacent_columns()

        lines = NarrowLines.fetch(self.tile, self.array.access.dtype, row_at)
        self._prefetch(task, replace(block, index=block.index - _AHEAD))
        return lines

    def _prefetch(self, task: Task, block: KeyBlock) -> None:
        line = thread_index() % (WARP * WARPGROUP)
        row = self.source.row(task, block.first_key + line, block.exists & (line < block.size)).with_adjacent_columns()
        for column in range(0, self.tile.columns, _CACHE_LINE):
            row.prefetch(0, column)
