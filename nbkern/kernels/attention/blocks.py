"""The blocks of keys that a task visits, from its last to its first. Those that are wholly masked are skipped."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from nbkern.kernels.attention.plan import SUMMARY_ENTRY_BYTES, SUMMARY_WORDS
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import device_function, int64, lane_index, minimum, select, uint32
from nbkern.tile.experimental import POINTER, WARP, Parameter, Scalar, ceil_div, elements


@dataclass(frozen=True)
class Summary:
    """A kernel parameter: what a mask does to each block, as `summarize` wrote it."""

    pointer: Scalar = Parameter(POINTER)
    strides: tuple[Scalar, ...] = (Parameter(int64),) * 4

    def entries_of(self, task: Task) -> Scalar:
        place = (task.tile, task.group, *task.batch)
        return self.pointer + sum(index * stride for index, stride in zip(place, self.strides, strict=True))


@dataclass(frozen=True)
class KeyBlock:
    size: int
    index: Scalar
    lowest: Scalar
    clear: tuple[Scalar, Scalar]  # the range of keys that the window leaves to every query of the tile
    entries: Scalar  # None if there is no mask

    @property
    def exists(self) -> Scalar:
        return self.index >= self.lowest

    @property
    def first_key(self) -> Scalar:
        return self.index * self.size

    @property
    def meets_window(self) -> Scalar:
        return (self.first_key < self.clear[0]) | (self.first_key + self.size > self.clear[1])

    @property
    def used_words(self) -> tuple[Scalar, ...]:
        """A bit for each key that the mask leaves to some query."""
        return self._summary(0)

    @property
    def is_skipped(self) -> Scalar:
        return functools.reduce(operator.or_, self.used_words) == 0

    @property
    def meets_mask(self) -> Scalar:
        return functools.reduce(operator.or_, self._summary(1)) != 0

    @property
    def has_unused(self) -> Scalar:
        words = self.used_words[: ceil_div(self.size, WARP)]
        return functools.reduce(operator.and_, words) != 2**WARP - 1

    def following(self) -> KeyBlock:
        return self.stepped() if self.entries is None else _past_skipped(self.stepped())

    def stepped(self) -> KeyBlock:
        return replace(self, index=self.index - 1)

    def is_used(self, task: Task, line: Scalar) -> Scalar:
        """Whether some query may use this key of the block. The values of the others must count as zero, even NaN."""
        key = self.first_key + line
        in_window = (key >= task.used[0]) & (key < task.used[1])
        if self.entries is None:
            return in_window
        (word,) = elements.load(self._entry + line // WARP * 4, uint32, 1, self.exists)
        return in_window & (word >> line % WARP & 1 != 0)

    def unused_in_array(self, task: Task) -> tuple[tuple[Scalar, ...], Scalar]:
        in_array = minimum(task.scheduler.all_keys - task.first_key - self.first_key, self.size)
        return unused_lines(self.size, in_array, functools.partial(self.is_used, task))

    @property
    def _entry(self) -> Scalar:
        return self.entries + self.index * SUMMARY_ENTRY_BYTES

    def _summary(self, half: int) -> tuple[Scalar, ...]:
        return elements.load(self._entry + half * SUMMARY_ENTRY_BYTES // 2, uint32, SUMMARY_WORDS, self.exists)


def unused_lines(size: int, in_array: Scalar, is_used: Callable[[Scalar], Scalar]) -> tuple[tuple[Scalar, ...], Scalar]:
    """Which of lines lane, 32 + lane and so on are unused, and whether any is. TMA zeroes those beyond the array."""
    if size % WARP:
        in_array = minimum(in_array, size)
    lines = [start + lane_index() for start in range(0, size, WARP)]
    unused = tuple((line < in_array) & ~is_used(line) for line in lines)
    return unused, functools.reduce(operator.or_, unused)


@device_function
def _past_skipped(block: KeyBlock) -> KeyBlock:
    while block.exists & block.is_skipped:
        block = block.stepped()
    return block


def first_block(task: Task, size: int, summary: Summary | None) -> KeyBlock:
    """Its `exists` is false if the task has no query, or no key."""
    first, last = task.window_of(0), task.window_of(task.queries - 1)
    has_work = (task.queries > 0) & (first[0] < last[1])
    lowest, end = task.share_of(first[0] // size, select(has_work, (last[1] + size - 1) // size, 0))
    entries = None if summary is None else summary.entries_of(task)
    return KeyBlock(size, end, lowest, (last[0], first[1]), entries).following()
