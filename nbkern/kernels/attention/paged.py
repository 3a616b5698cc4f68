"""Keys and values that lie in the pages of a pool."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.sources import IsRead, KeySource
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.pages import PageTable
from nbkern.tile import Fragment, convert, device_function, lane_index, minimum, select, uint32
from nbkern.tile.experimental import WARP, Scalar, StridedMatrix, any_lane, ballot


@dataclass(frozen=True)
class PagedSource(KeySource):
    """The array's inner batch axis counts pages. A key with no page reads as zeros, and its scores are excluded."""

    table: PageTable = PageTable()

    def row(self, task: Task, key: Scalar, is_read: Scalar = True) -> StridedMatrix:
        page, row, exists = self.table.slot(task.entry, key, is_read & (key < task.keys))
        return replace(self.array[task.key_head, page, 0].moved(row, 0), rows=select(exists, 1, 0))

    def gaps(self, task: Task, block: KeyBlock) -> Gaps:
        """Each lane looks at one of the block's pages. If there are more of them, the slow way looks at all."""
        ends = block.first_key, minimum(block.first_key + block.size, task.keys) - 1
        first, last = (self.table.page_size.divide(key)[0] for key in ends)
        is_read = first + lane_index() <= last
        exists = self.table.page(task.entry, first + lane_index(), is_read)[1]
        return Gaps(self.table, task, block.first_key, (is_read & ~exists) | (last - first >= WARP))

    def copy(self, empty: Any, task: Task, block: KeyBlock, is_read: IsRead | None = None) -> None:
        def line_at(line: Scalar) -> tuple[Scalar, Scalar]:
            row = self.row(task, block.first_key + line, block.exists)
            return row.pointer, row.has_row(0) & (is_read(line) if is_read else True)

        empty.gather(line_at, self.array.columns)

    def _corner(self, task: Task, block: KeyBlock) -> tuple[tuple[Scalar, ...], Scalar]:
        """Of this lane's box. Where there is no page it lies beyond one's end, so TMA gives zeros."""
        key = block.first_key + self.array.first_line
        page, row, exists = self.table.slot(task.entry, key, self.array.is_loader() & (key < task.keys))
        return (task.key_head, select(exists, page, 0), 0), select(exists, row, self.table.page_size.value)


@dataclass(frozen=True)
class Gaps:
    table: PageTable
    task: Task
    first_key: Scalar
    is_suspect: Scalar

    def excluded_from(self, scores: Fragment) -> Fragment:
        return _excluded_if_needed(self, scores)

    def excluded(self, scores: Fragment) -> Fragment:
        words, shift = [], convert(scores.layout.thread_column(), uint32)
        for start in range(0, scores.layout.warp_columns, WARP):
            key = self.first_key + start + lane_index()
            words.append(ballot(~self.table.slot(self.task.entry, key, key < self.task.keys)[2]) >> shift)
        return scores.each(lambda x, _, column: select(words[column // WARP] >> column % WARP & 1 != 0, -math.inf, x))


@device_function
def _excluded_if_needed(gaps: Gaps, scores: Fragment) -> Fragment:
    return gaps.excluded(scores) if any_lane(gaps.is_suspect) else scores
