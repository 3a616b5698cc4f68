"""Page tables: their checks, their launch argument, and the host's half of `kernels/attention/paged.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nbkern.kernels.attention.plan import Cache
from nbkern.ops.attention.sources import KeySource
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.dtypes import int32, int64
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.strided import counts_argument
from nbkern.plan.tiles import SWIZZLE_ROWS, TmaAccess
from nbkern.plan.traced import gcd
from nbkern.plan.view import View


@dataclass(frozen=True)
class PagedSource(KeySource):
    """`k` and `v` are pools, (1, pages, key heads, page size, dim)."""

    _: KW_ONLY
    table: View  # (batch, batch, most pages), or (1, sequences, most pages) with the queries' offsets

    @property
    def page_size(self) -> int:
        return self.k.shape[3]

    @property
    def length(self) -> int:
        """The most keys that one sequence has."""
        return self.table.shape[-1] * self.page_size

    def typical_length(self, sequences: int) -> int:
        return self.length

    @property
    def cache(self) -> Cache:
        return replace(super().cache, is_paged=True)

    @property
    def suits_hopper(self) -> bool:
        """A box of TMA's is whole periods of the swizzle."""
        return self.page_size % SWIZZLE_ROWS == 0

    def map_counts(self, change: Callable[[View], View]) -> Self:
        return replace(super().map_counts(change), table=change(self.table))

    def _argument(self, array: dict[str, Any]) -> dict[str, Any]:
        return {"array": array, "table": page_table_argument(self.table, self.k.shape[1], self.page_size)}

    def _tiles(self, access: TmaAccess, view: View) -> dict[str, Any]:
        tiles, lines = access.argument(view), gcd(self.page_size, access.tile.lines & -access.tile.lines)
        box = tiles["map"].box
        return tiles | {"map": tiles["map"]._replace(box=(box[0], lines, *box[2:])), "extent": lines}


def page_table_argument(table: View, pages: int, page_size: int) -> dict[str, Any]:
    """The launch argument for a `PageTable`, from plain int32 or int64 with three axes."""
    entries = counts_argument(table.restrided(table.shape[1:], table.strides[1:]))
    return {"entries": entries, "outer_stride": table.strides[0], "page_size": divisor(page_size), "pages": pages}


def check_table(table: Layout, entries: tuple[int, ...]) -> None:
    """`entries` is the shape of the batch, or (sequences,)."""
    if table.size and table.dtype not in (int32, int64):
        raise TypeError(f"page_table has dtype {table.dtype}; it must be int32 or int64.")
    if len(table.shape) != len(entries) + 1 or not broadcasts(table.shape[:-1], entries):
        wanted = ", ".join((*map(str, entries), "most pages"))
        raise ValueError(f"page_table has shape {table.shape}; it needs a row for each sequence, ({wanted}).")


def check_host_table(table: NDArray[Any], lengths: NDArray[Any], pages: int, page_size: int) -> None:
    """Of the entries that lie within the lengths."""
    is_needed = np.arange(table.shape[-1]) < ceil_div(lengths, page_size)[..., None]  # type: ignore[arg-type, index]
    table, is_needed = np.broadcast_arrays(table, is_needed)
    if len(wrong := np.argwhere(is_needed & ((table < 0) | (table >= pages)))):
        at = tuple(wrong[0].tolist())
        raise ValueError(
            f"page_table{list(at)} is {table[at]}, within its sequence's length; the pool has {pages:,} pages, "
            "counted from 0."
        )
