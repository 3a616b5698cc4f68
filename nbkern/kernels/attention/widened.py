"""FP8 keys and values for a cp.async ring. Threads widen them on the way, so the products keep the queries' 16 bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.sources import IsRead, KeySource
from nbkern.kernels.attention.tasks import Task
from nbkern.tile.experimental import NarrowRows, Scalar, StridedMatrix


@dataclass(frozen=True)
class WidenedSource:
    """A kernel parameter that is used as the `KeySource` in it is."""

    source: KeySource

    def copy(self, empty: Any, task: Task, block: KeyBlock, is_read: IsRead | None = None) -> None:
        def row_at(line: Scalar) -> StridedMatrix:
            row = self.source.row(task, block.first_key + line, is_read(line) if is_read else True)
            return row.with_adjacent_columns()

        empty.fill(NarrowRows(self.source.array.access.dtype, row_at))
