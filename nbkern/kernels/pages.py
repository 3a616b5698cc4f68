"""A page table: which page of a pool holds each key of a sequence."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.counts import Counts
from nbkern.tile import int32, int64
from nbkern.tile.experimental import Divisor, Parameter, Scalar


@dataclass(frozen=True)
class PageTable:
    """A kernel parameter, filled by `ops.attention.pages.table_argument`. A bad entry names no page."""

    entries: Counts = Counts(is_reread=False)
    outer_stride: Scalar = Parameter(int64)
    page_size: Divisor = Divisor()
    pages: Scalar = Parameter(int32)  # of the pool

    def page(self, sequence: tuple[Scalar, ...], number: Scalar, is_read: Scalar) -> tuple[Scalar, Scalar]:
        """One of a sequence's pages, and whether there is such a one. The sequence is (inner, outer)."""
        entries = replace(self.entries, pointer=self.entries.pointer + sequence[1] * self.outer_stride)
        page = entries.read(number, sequence[0], -1, self.pages, is_read)
        return page, (page >= 0) & (page < self.pages)

    def slot(self, sequence: tuple[Scalar, ...], key: Scalar, is_read: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """A key's page, its row there, and whether it has a page."""
        number, row = self.page_size.divide(key)
        page, exists = self.page(sequence, number, is_read)
        return page, row, exists
