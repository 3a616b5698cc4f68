"""The cost model of Hopper's float64 kernels, whose steps are long enough to hide nearly all but their arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.passes.plan import Combine
from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.plan.double import DoubleGemm
from nbkern.ops.gemm.cost import slowest
from nbkern.ops.gemm.extent import Extent
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.variants import Variant
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import WARPGROUP
from nbkern.plan.card import Card
from nbkern.plan.schedule import Division

_SIZE = 8  # bytes of an element


@dataclass(frozen=True)
class DoubleRates:
    """`python -m benchmarks.tune` fits them, given measurements in 64 bits."""

    # For each SM and cycle
    multiply_adds: float = 125  # a cycle is 1 / 1.75 GHz, whatever the card's clock
    shared_bytes: float = 19500  # that warps read, as far as they slow the arithmetic
    l2_bytes: float = 62  # when all SMs read
    own_bytes: float = 68.8  # the most that one SM can load
    memory_bytes: float = 18.9
    store_bytes: float = 65
    partial_bytes: float = 15.4  # of partial sums, as a block writes them
    combine_bytes: float = 23.6  # of partial sums, as a second kernel reads them

    # Cycles
    launch: float = 4000
    wait: float = 67.2  # of each step
    lone_wait: float = 101  # more, with one warp on each scheduler
    task: float = 201  # to pass from one tile to the next
    joining: float = 0.0156  # for each part of a complex result
    exchange: float = 0.053  # the same, where its products lie in two lanes
    combine_launch: float = 3190
    combine_wait: float = 1140  # for each further round of its loads

    # Factors and surcharges
    run_bytes: float = 4.18  # in memory, beside each run of adjacent bytes that a step reads
    writing: float = 1.12  # of the result's bytes in memory
    rereading: float = 0.0702  # on memory, for an operand that several tiles read
    unmerged: float = 0.68  # of what stream-K loads again, the share that a large operand must bring from memory
    filling: float = 0.162  # steps' loads before the first product
    last_store: float = 0.872  # of a tile's store, what shows after the last product
    by_columns: float = 0.309  # on stores of single elements

    # Exponents: how nearly the slowest of several things alone decides
    sharpness: float = 3.36  # within an SM
    overlap: float = 3.88  # between the SMs and memory


DOUBLE_RATES = DoubleRates()


class DoubleModel:
    """The costs of one problem, in one orientation. It is used as `cost.Model` is."""

    def __init__(self, extent: Extent, fit: Fit, path: str, card: Card, rates: DoubleRates = DOUBLE_RATES) -> None:
        self._extent, self._card, self._rates = extent, card, rates

    def at_least(self, variant: Variant, patches: int, steps: int) -> float:
        return self._rates.launch + patches * steps * self._arithmetic(variant.kernel) / self._card.sms

    def cycles(self, variant: Variant, division: Division) -> float:
        rates, kernel, tiling = self._rates, variant.kernel, variant.kernel.tiling
        assert isinstance(kernel, DoubleGemm)
        rows, columns = self._extent.shape[-2:]
        store = min(tiling.rows, rows) * min(tiling.columns, columns) * _SIZE / rates.store_bytes
        store = store * (1 + rates.by_columns * (not kernel.vectorized))
        waves, rest = divmod(division.whole, division.workers)
        working = waves * self._wave(kernel, division.workers, division.steps, store) if waves else 0
        if rest:
            working = working + self._wave(kernel, rest, division.steps, store)
        after, memory = rates.last_store * store, self._memory(kernel)
        if shared := division.shared_patches:
            streams = division.pitch % division.quota > 0  # a block's share then lies in two tiles
            busy = min(ceil_div(shared * division.pitch, division.quota), division.workers)
            partial = tiling.rows * tiling.columns * _SIZE / rates.partial_bytes
            working = working + self._wave(kernel, busy, division.quota, streams * partial)
            memory = memory + streams * self._unmerged(kernel, division)
            parts = ceil_div(division.pitch, division.quota) + streams
            after = partial * ceil_div(busy, self._card.sms) + self._combine(kernel, shared, parts)
        filling = rates.filling * self._loaded(kernel) / rates.memory_bytes
        return rates.launch + filling + slowest(rates.overlap, working, memory) + after

    def _wave(self, kernel: DoubleGemm, blocks: int, steps: int, store: float) -> float:
        """In which so many blocks each take a task."""
        rates, tiling, (down, across) = self._rates, kernel.tiling, kernel.warps
        per_sm, loaded = ceil_div(blocks, self._card.sms), self._loaded(kernel)
        (rows, columns), terms = kernel.multiplied, tiling.depth // (2 if kernel.parts_side else 1)
        own = self._arithmetic(kernel) + terms * (rows * across + columns * down) * _SIZE / rates.shared_bytes
        joining = tiling.rows * tiling.columns * {"a": rates.exchange, "b": rates.joining, None: 0}[kernel.parts_side]
        own = per_sm * own + rates.wait + rates.lone_wait * (per_sm * down * across == WARPGROUP)
        loading = per_sm * loaded / rates.own_bytes, blocks * loaded / (rates.l2_bytes * self._card.sms)
        return steps * slowest(rates.sharpness, own, *loading) + rates.task + per_sm * (store + joining)

    def _arithmetic(self, kernel: Gemm) -> float:
        """Of one step."""
        return kernel.tiling.rows * kernel.tiling.columns * kernel.tiling.depth / self._rates.multiply_adds

    def _loaded(self, kernel: Gemm) -> float:
        """The bytes of one step, in the mean."""
        tiles, lengths = (kernel.a_tile, kernel.b_tile), (kernel.tiling.rows, kernel.tiling.columns)
        inside = (size / (ceil_div(size, it) * it) for size, it in zip(self._extent.shape[-2:], lengths, strict=True))
        return sum(tile.bytes * share for tile, share in zip(tiles, inside, strict=True))

    def _memory(self, kernel: Gemm) -> float:
        rates, (*operands, c, others) = self._rates, self._extent.sizes
        moved = c * rates.writing + others
        readers = kernel.tiling.patches(self._extent.shape)[::-1]
        for size, tile, count in zip(operands, (kernel.a_tile, kernel.b_tile), readers, strict=True):
            moved = moved + size * (1 + rates.run_bytes / (tile.line_length * _SIZE) + rates.rereading * (count > 1))
        return moved / (rates.memory_bytes * self._card.sms)

    def _unmerged(self, kernel: Gemm, division: Division) -> float:
        """Stream-K's blocks ask for the same lines at different times, by when L2 may have lost them."""
        size, share = sum(self._extent.sizes[:2]), division.shared_patches / division.patches
        again = max(0, division.patches * division.steps * self._loaded(kernel) - size) * share
        lost = size * share / (size * share + self._card.l2_bytes)
        return again * lost * self._rates.unmerged / (self._rates.memory_bytes * self._card.sms)

    def _combine(self, kernel: Gemm, patches: int, parts: int) -> float:
        rates, size = self._rates, patches * parts * kernel.tiling.rows * kernel.tiling.columns * _SIZE
        waits = (parts - 1) // Combine.IN_FLIGHT * rates.combine_wait
        return rates.combine_launch + size / (rates.combine_bytes * self._card.sms) + waits
