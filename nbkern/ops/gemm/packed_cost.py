"""The cost model of Hopper's kernel with a packed weight, beside so few rows that decoding takes much of the time."""

from __future__ import annotations

from collections.abc import Callable

from nbkern.kernels.gemm.plan import Gemm
from nbkern.ops.gemm.cost import Loading, Model, slowest
from nbkern.ops.gemm.extent import Extent
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.rates import RATES, Rates
from nbkern.plan.block import WARPGROUP
from nbkern.plan.card import Card

_MOST_ROWS = 512  # with more, the card is short of power rather than of instructions
# All are fitted to an H200's times.
_WAITING = 105  # cycles of a step in which a warpgroup neither decodes nor multiplies
_DECODING = 1.23  # more, for each term and each unit of the load's cost
_CROWDED = 0.437  # of those, that other warpgroups cannot use either
_WIDE = 0.154  # a surcharge on tiles of over 128 columns, whose steps are shallow
_RATES = Rates(
    memory_bytes=15.5,
    launch=3640,
    combine_launch=3880,
    cluster_sum=2910,
    cluster_launch=74.1,
    column_pieces=0.761,
    throttling=0.0102,
    overlap=7.83,
    sharpness=4.21,
    task=1100,
    l2_bytes=425,
    combine_bytes=24.1,
    overlapped_launch=1370,
    unmerged=0.166,
    partial_bytes=33.6,
)


class PackedModel(Model):
    def __init__(self, extent: Extent, fit: Fit, path: str, card: Card, rates: Rates = _RATES) -> None:
        self._has_few_rows = extent.shape[-1] <= _MOST_ROWS
        super().__init__(extent, fit, path, card, rates if self._has_few_rows else RATES)

    def _step(self, kernel: Gemm, a: Loading, b: Loading, per_sm: int) -> Callable[[float], float]:
        if not self._has_few_rows:
            return super()._step(kernel, a, b, per_sm)
        rates, arithmetic, warpgroups = self._rates, self._arithmetic(kernel), kernel.warps[0] // WARPGROUP
        decoding = _DECODING * kernel.a.making_cost * kernel.tiling.depth
        shared = per_sm * (arithmetic + _CROWDED * decoding * warpgroups), per_sm * (a.issuing + b.issuing)
        own = slowest(rates.sharpness, _WAITING + decoding, *shared, rates.latency / kernel.stages)
        return self._beside_l2(own * (1 + _WIDE * (kernel.tiling.columns > 128)), a, b)
