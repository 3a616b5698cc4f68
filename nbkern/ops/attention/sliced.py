"""Tiles for float32 on the tensor cores."""

from __future__ import annotations

from nbkern.kernels.attention.plan import Cache, Scoring
from nbkern.kernels.attention.sliced_plan import SlicedAttention
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float32


def sliced_kernels(
    scoring: Scoring, dims: tuple[int, int], cache: Cache, card: Card, arch: str
) -> tuple[SlicedAttention, ...]:
    """The smallest tile first."""
    is_wide, on_hopper = max(dims) > 64, card.highest_path(arch) == "sm90"
    tiles = (64, 32 if is_wide else 64), (128, 32 if is_wide and not on_hopper else 64)
    return tuple(SlicedAttention(float32, scoring, *tile, *dims, False, on_hopper, cache=cache) for tile in tiles)
