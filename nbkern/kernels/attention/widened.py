"""What the sm80 kernel does around its two products, for a cache of 16 bits or more and for one of FP8."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.attention.arithmetic import warp_mma
from nbkern.kernels.attention.plan import AmpereAttention
from nbkern.tile import Fragment, SharedTile, float16
from nbkern.tile.experimental import WideningMma

_HEADROOM = 2.0**12  # a weight is 8 at most. So scaled, only those under 2⁻³⁷ vanish in float16


def products_of(plan: AmpereAttention) -> Plain:
    return Widened(plan) if plan.cache.narrow else Plain(plan)


@dataclass(frozen=True)
class Plain:
    plan: AmpereAttention

    def mma(self, columns: int) -> Any:
        return warp_mma(self.plan, self.plan.rows, columns)

    def queries(self, tile: SharedTile) -> Any:
        return tile

    def weights(self, weights: Fragment) -> Fragment:
        return weights.to(self.plan.dtype)

    def sums(self, sums: Fragment) -> Fragment:
        return sums


@dataclass(frozen=True)
class Widened(Plain):
    """Both products are in float16, which FP8 reaches in one instruction. bfloat16 would take four."""

    def mma(self, columns: int) -> Any:
        return WideningMma(self.plan.rows, columns, float16, self.plan.warps, 1)

    def queries(self, tile: SharedTile) -> Any:
        return self.mma(self.plan.keys).in_halves(tile)

    def weights(self, weights: Fragment) -> Fragment:
        return weights.each(lambda it, *_: it * _HEADROOM).to(float16)

    def sums(self, sums: Fragment) -> Fragment:
        return WideningMma.in_order(sums).each(lambda it, *_: it * (1 / _HEADROOM))
