"""Where a task's keys and values lie. The forward kernels count keys within a sequence, and leave the rest to this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import select, when
from nbkern.tile.experimental import Pipeline, Scalar, StridedMatrix, any_lane, elect_one

IsRead = Callable[[Scalar], Scalar]  # of a line of a block
TileOf = Callable[[Any], Any]  # a stage


@dataclass(frozen=True)
class KeySource:
    """A kernel parameter, for `k` or `v`: a sequence is one range of rows, in its own matrix or a shared one."""

    array: Any  # tiles for TMA, or a StridedArray

    def row(self, task: Task, key: Scalar, is_read: Scalar = True) -> StridedMatrix:
        """A matrix of that one key, or of none."""
        matrix = self.array[task.key_batch].moved(task.first_key + key, 0)
        return replace(matrix, rows=select(is_read & (key < task.keys), 1, 0))

    def copy(self, empty: Any, task: Task, block: KeyBlock, is_read: IsRead | None = None) -> None:
        """By all threads, into a tile of a cp.async ring. Lines that are not read are zeros."""
        empty.load(self.array, *self._corner(task, block), 0, is_read=is_read)

    def feed(self, ring: Pipeline, tile_of: TileOf, task: Task, block: KeyBlock) -> None:
        """By TMA, with a whole warp."""
        corner, empty = self._corner(task, block), ring.acquire()
        with when(self.array.is_loader()):
            tile_of(empty).load(self.array, *corner, 0)
        with when(elect_one()):
            empty.commit()

    def feed_used(self, ring: Pipeline, tile_of: TileOf, task: Task, block: KeyBlock, via: Pipeline) -> None:
        """Unused values are cleared once they have landed, since zero times NaN would be NaN."""
        corner, (unused, has_unused) = self._corner(task, block), block.unused_in_array(task)
        empty, clears = ring.acquire(), any_lane(has_unused)
        with when(clears):
            tile_of(empty).load_except(self.array, *corner, unused, via=via)
        with when(~clears), when(self.array.is_loader()):
            tile_of(empty).load(self.array, *corner, 0)
        if ring.plan.storing_warps:
            empty.publish()
        with when(elect_one()):
            empty.commit()

    def _corner(self, task: Task, block: KeyBlock) -> tuple[tuple[Scalar, ...], Scalar]:
        return task.key_batch, task.first_key + block.first_key
