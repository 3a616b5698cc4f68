"""The cost model of the kernel that slices float32."""

from __future__ import annotations

from collections.abc import Callable

from nbkern.kernels.gemm.plan import Gemm
from nbkern.ops.gemm.cost import Loading, Model, slowest
from nbkern.ops.gemm.extent import Extent
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.rates import Rates
from nbkern.plan.block import WARPGROUP
from nbkern.plan.card import Card
from nbkern.plan.dtypes import bfloat16

# All are fitted to an H200's times.
_CUTTING = 579  # cycles of a step in which a warpgroup has no product under way
_ADDING = 1.36  # more, for each of the tile's columns
_CROWDING = 0.0346  # a surcharge on arithmetic
_CUTTING_B = 0.18  # more, where the kernel cuts `b` too
_RATES = Rates(
    l2_bytes=261,
    memory_bytes=25.9,
    store_bytes=81.2,
    partial_bytes=108,
    combine_bytes=11.8,
    latency=2030,
    launch=4880,
    combine_launch=3120,
    combine_wait=523,
    task=852,
    direct_store=2.06,
    turned_combine=0.545,
    column_pieces=0.752,
    undeferred=0.307,
    throttling=0.0932,
    sharpness=4.84,
    overlap=2.17,
)


class SlicingModel(Model):
    def __init__(self, extent: Extent, fit: Fit, path: str, card: Card, rates: Rates = _RATES) -> None:
        super().__init__(extent, fit, path, card, rates)

    def _size(self, kernel: Gemm) -> int:
        return bfloat16.itemsize

    def _step(self, kernel: Gemm, a: Loading, b: Loading, per_sm: int) -> Callable[[float], float]:
        rates, arithmetic = self._rates, self._arithmetic(kernel)
        alone = arithmetic * WARPGROUP / kernel.warps[0] + _CUTTING + _ADDING * kernel.tiling.columns
        shared = arithmetic * (1 + _CROWDING + _CUTTING_B * (kernel.b.slices == 1)), a.issuing + b.issuing
        own = slowest(rates.sharpness, alone, *(per_sm * it for it in shared), rates.latency / kernel.stages)
        return self._beside_l2(own, a, b)
