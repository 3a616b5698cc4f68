"""Keys and values that lie in the pages of a pool."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.sources import IsRead, KeySource
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.pages import PageTable
from nbkern.tile import device_function, lane_index, select
from nbkern.tile.experimental import WARP, Scalar, StridedMatrix, any_lane

_IN_FLIGHT = 8  # entries of the table that a lane asks for at a time


@dataclass(frozen=True)
class PagedSource(KeySource):
    """The array's inner batch axis counts pages. A key with no page reads as zeros, and its task is repaired."""

    table: PageTable = PageTable()

    def row(self, task: Task, key: Scalar, is_read: Scalar = True) -> StridedMatrix:
        page, row, exists = self.table.slot(task.entry, key, is_read & (key < task.keys))
        return replace(self.array[task.key_head, page, 0].moved(row, 0), rows=select(exists, 1, 0))

    def has_gaps(self, task: Task, keys: tuple[Scalar, Scalar]) -> Scalar:
        """Whether some of that range have no page. A whole warp calls it."""
        return _has_gaps(self, task, keys)

    def lacks_any(self, task: Task, first: Scalar, last: Scalar) -> Scalar:
        """Of this lane's next pages."""
        numbers = [first + at * WARP + lane_index() for at in range(_IN_FLIGHT)]
        lacks = [(it <= last) & ~self.table.page(task.entry, it, it <= last)[1] for it in numbers]
        return functools.reduce(operator.or_, lacks)

    def copy(self, empty: Any, task: Task, block: KeyBlock, is_read: IsRead | None = None) -> None:
        def line_at(line: Scalar) -> tuple[Scalar, Scalar]:
            row = self.row(task, block.first_key + line, block.exists)
            return row.pointer, row.has_row(0) & (is_read(line) if is_read else True)

        empty.gather_by_lanes(line_at, self.array.columns)

    def _corner(self, task: Task, block: KeyBlock) -> tuple[tuple[Scalar, ...], Scalar]:
        """Of this lane's box. Where there is no page it lies beyond one's end, so TMA gives zeros."""
        key = block.first_key + self.array.first_line
        table = replace(self.table, entries=replace(self.table.entries, is_reread=True))  # so, before the wait
        page, row, exists = table.slot(task.entry, key, self.array.is_loader() & (key < task.keys))
        return (task.key_head, select(exists, page, 0), 0), select(exists, row, self.table.page_size.value)


@device_function
def _has_gaps(source: PagedSource, task: Task, keys: tuple[int, int]) -> Scalar:
    found = False
    if keys[0] < keys[1]:
        last = source.table.page_size.divide(keys[1] - 1)[0]
        for first in range(source.table.page_size.divide(keys[0])[0], last + 1, _IN_FLIGHT * WARP):
            found |= source.lacks_any(task, first, last)
    return any_lane(found)
