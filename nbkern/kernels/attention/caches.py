"""The parameters `k` and `v` for each kind of cache."""

from __future__ import annotations

from typing import Any

from nbkern.kernels.attention.paged import PagedSource
from nbkern.kernels.attention.plan import Attention, HopperAttention
from nbkern.kernels.attention.sources import KeySource
from nbkern.tile.experimental import GlobalTiles, ScatteredTiles, StridedAccess, StridedArray


def by_rows(plan: Attention) -> KeySource:
    """For threads that read elements."""
    array = StridedArray.describe(StridedAccess(plan.cache.narrow or plan.dtype))
    return PagedSource(array) if plan.cache.is_paged else KeySource(array)


def by_tiles(plan: Attention) -> dict[str, Any]:
    """For the tensor cores."""
    if not isinstance(plan, HopperAttention):
        return dict.fromkeys("kv", by_rows(plan))
    source, tiles = (PagedSource, ScatteredTiles) if plan.cache.is_paged else (KeySource, GlobalTiles)
    return {name: source(tiles.describe(plan.access(name))) for name in "kv"}
