"""Where a task's keys and values lie. The forward kernels count keys within a sequence, and leave the rest to this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.tasks import Task
from nbkern.tile.experimental import DType, Scalar, StridedAccess, StridedArray, StridedMatrix


@dataclass(frozen=True)
class KeySource:
    """A kernel parameter, for `k` or `v`: a sequence is one range of rows, in its own matrix or a shared one."""

    array: Any  # GlobalTiles, or a StridedArray

    @classmethod
    def strided(cls, dtype: DType) -> KeySource:
        return cls(StridedArray.describe(StridedAccess(dtype)))

    def load(self, empty: Any, task: Task, block: KeyBlock) -> None:
        empty.load(self.array, *_corner(task, block), 0)

    def load_only(self, empty: Any, task: Task, block: KeyBlock, is_read: Callable[[Scalar], Scalar]) -> None:
        """By cp.async. The other lines are zeros."""
        empty.load(self.array, *_corner(task, block), 0, is_read=is_read)

    def load_except(self, empty: Any, task: Task, block: KeyBlock, cleared: tuple[Scalar, ...], via: Any) -> None:
        """By TMA, with a whole warp, which then zeroes some lines."""
        empty.load_except(self.array, *_corner(task, block), cleared, via=via)

    def matrix_of(self, task: Task, key: Scalar, column: Scalar) -> StridedMatrix:
        """From that key of the task's sequence on, to be read by elements."""
        return self.array[task.key_batch].moved(task.first_key + key, column)


def _corner(task: Task, block: KeyBlock) -> tuple[tuple[Scalar, ...], Scalar]:
    return task.key_batch, task.first_key + block.first_key
