"""Predicts a tiled product's time, in clock cycles, from its waves and its traffic.

A step takes about as long as the slowest of the things it needs: arithmetic, shared memory, its SM's port to L2, its
share of L2, and a load's latency spread over the stages. Blocks take their tiles in waves, and the whole cannot beat
the card's memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.kernels.gemm.passes_plan import Combine
from nbkern.kernels.gemm.plan import K_MAJOR, NARROW_TILE, Gemm, Load, Side
from nbkern.ops.gemm.extent import LINE, Extent
from nbkern.ops.gemm.variants import Fit, Variant
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.card import Card
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.schedule import Division

_FUNCTION_INSTRUCTIONS = 50  # of a user's function, for each SM and cycle
_EXPOSED_EPILOGUE = 3000  # cycles
_REWRITE_WAIT = 200  # cycles for a tile's way out of shared memory and back, and the barrier; a guess
_PROMOTION_WAIT = 150  # cycles for each part of a step, beside one for each of a thread's sums
_SCALES_WAIT = 90  # more, with block scales


@dataclass(frozen=True)
class Rates:
    """`python -m benchmarks.tune` fits them to a Hopper card. They rank kernels; they are not the card's limits."""

    # Bytes for each SM and cycle
    shared_bytes: float = 145
    l2_bytes: float = 94.7  # when all SMs read at once, many of them the same lines
    memory_bytes: float = 17.4
    store_bytes: float = 30.5
    zeroed_bytes: float = 24.6  # that TMA fills in beyond an edge
    combine_bytes: float = 11.7  # of partial sums, written and read again
    cluster_bytes: float = 24  # of partial sums that a cluster's blocks read from each other; a guess

    # Cycles
    latency: float = 1800  # of a load
    launch: float = 3950  # to start, fill the ring and end
    cluster_launch: float = 359  # more, with clusters
    overlapped_launch: float = 614  # less, where the next kernel's blocks can start beside these
    extra_launch: float = 3410  # for a kernel before or after the product
    cluster_sum: float = 1200  # for the barriers and a first read, where a cluster splits K; a guess
    task: float = 623  # to pass from one tile to the next
    hidden_task: float = 336  # the same, with ping-pong
    direct_store: float = 5.29  # for each 32 elements stored one by one
    straddling: float = 3.03  # of an SM's port, for a line that straddles two requests

    # Surcharges, as shares
    straddling_l2: float = 1.52  # on L2, for such a line
    unmerged: float = 0.51  # on L2, for stream-K, whose blocks do not ask for the same lines at the same time
    rereading: float = 0.22  # on memory, for an operand that several blocks read
    thin_pieces: float = 0.359  # on stores, for pieces under 128 bytes wide
    throttling: float = 0.108  # on arithmetic, since the clock drops with the power drawn

    # Exponents: how nearly the slowest of several things alone decides
    sharpness: float = 4.68  # within an SM
    overlap: float = 3.57  # between the SMs and memory


RATES = Rates()

# By path and element size: multiply-adds a cycle, and how many more each row and column of a tile costs to load.
_ARITHMETIC = {
    ("sm90", 1): (4096, 0),
    ("sm90", 2): (2048, 0),
    ("sm90", 4): (1024, 0),
    ("sm80", 1): (3320, 64),
    ("sm80", 2): (1660, 64),
    ("sm80", 4): (800, 64),
    ("sm80", 8): (128, 8),
    ("portable", 4): (115, 16),
    ("portable", 8): (55, 16),
}


class Model:
    """The costs of one problem, in one orientation, on one path."""

    def __init__(self, extent: Extent, fit: Fit, path: str, card: Card, rates: Rates = RATES) -> None:
        self._fit, self._path, self._sms, self._rates = fit, path, card.sms, rates
        self._resident_clusters = card.resident_clusters
        (self._rows, self._columns), self._depth = extent.shape[-2:], extent.depth
        self._result_size, self._has_adjacent_columns = fit.result_dtype.itemsize, extent.has_adjacent_columns
        self._a_straddles, self._b_straddles = extent.straddling
        a, b, c, others = (size / (rates.memory_bytes * card.sms) for size in extent.sizes)
        self._a_memory, self._b_memory = a * _growth(fit.a.load), b * _growth(fit.b.load)
        self._memory = self._a_memory + self._b_memory + c + others
        passes = (fit.a, a + self._a_memory), (fit.b, b + self._b_memory)
        self._repacking = sum(rates.extra_launch + moving for it, moving in passes if it.repacks)
        self._repacking_c = rates.extra_launch + 2 * c

    def at_least(self, variant: Variant, patches: int, steps: int) -> float:
        """A quick bound on `cycles`, whatever the division."""
        kernel = variant.kernel
        arithmetic = patches * kernel.tiling.cluster * steps * self._arithmetic(kernel) / self._sms
        return self._fixed(kernel) - self._rates.overlapped_launch + max(arithmetic, self._memory)

    def cycles(self, variant: Variant, division: Division) -> float:
        rates, kernel, tiling = self._rates, variant.kernel, variant.kernel.tiling
        blocks, waves = division.workers * kernel.cluster, ceil_div(division.whole, division.workers)
        room = max(1, self._resident_clusters(kernel.cluster, variant.resident))
        per_sm = ceil_div(division.workers * variant.resident, room)
        is_hidden = getattr(kernel, "ping_pong", False)
        epilogue = _function(kernel.epilogue, tiling.rows * kernel.result_columns)
        between_tiles = rates.hidden_task if is_hidden else rates.task + epilogue + self._exposed_waits(kernel)
        working = after = 0.0
        if kernel.cluster_splits > 1:  # each block takes one task, and the card starts the next where one has left
            rounds = ceil_div(division.workers, room)
            step = self._step(kernel, ceil_div(blocks, rounds), min(per_sm, variant.resident))
            after = self._cluster_sum(kernel, epilogue)
            working = rounds * ceil_div(division.steps, kernel.cluster_splits) * step
            working += (rounds - 1) * (after + rates.latency)
        elif waves:  # each tile's store overlaps the next tile, so only the last one's is left over
            tile, after = division.steps * self._step(kernel, blocks, per_sm), self._store(kernel) + epilogue
            beside = after if is_hidden else after - epilogue
            working = (waves - 1) * (_slowest(rates.sharpness, tile, beside) + between_tiles) + tile
        if division.shared_patches:
            streams = division.pitch % division.quota > 0  # a block's share then lies in two tiles
            working += division.quota * self._step(kernel, blocks, per_sm, streams) + streams * between_tiles
            after = self._combine(kernel, division.shared_patches, ceil_div(division.pitch, division.quota) + streams)

        down, across = tiling.patches((self._rows, self._columns))
        memory = self._memory + rates.rereading * (self._a_memory * (across > 1) + self._b_memory * (down > 1))
        arithmetic = division.patches * tiling.cluster * division.steps * self._arithmetic(kernel) / self._sms
        fixed = self._fixed(kernel) - rates.overlapped_launch * (2 * division.workers <= room)
        return fixed + _slowest(rates.overlap, working, memory) + rates.throttling * arithmetic + after

    def _step(self, kernel: Gemm, blocks: int, per_sm: int, streams: bool = False) -> float:
        rates, tiling = self._rates, kernel.tiling
        a_port, a_bytes = self._loading(kernel, "a", tiling.rows, self._rows, self._a_straddles)
        b_port, b_bytes = self._loading(kernel, "b", tiling.columns, self._columns, self._b_straddles)
        a_sharers = 1 if kernel.a.by_threads else tiling.cluster_columns
        b_sharers = 1 if kernel.b.by_threads else tiling.cluster_rows
        from_l2 = (a_bytes / a_sharers + b_bytes / b_sharers) * (1 + rates.unmerged * streams)
        from_shared = (tiling.rows + tiling.columns * ceil_div(tiling.rows, 64)) * tiling.depth * self._size(kernel)
        from_shared *= kernel.products
        prologue = kernel.a.making_cost * tiling.rows * tiling.depth / _FUNCTION_INSTRUCTIONS
        rewrite = (
            _REWRITE_WAIT + 2 * _function(kernel.b.transform, tiling.depth * tiling.columns)
            if kernel.b.transform
            else 0
        )
        takes_turns = getattr(kernel, "warpgroups", 1) > 1  # one runs its prologue while the other multiplies
        return _slowest(
            rates.sharpness,
            per_sm * self._arithmetic(kernel) + prologue * (0.25 if takes_turns else 2) + rewrite,
            self._promoted_step(kernel),
            per_sm * from_shared / rates.shared_bytes,
            per_sm * (a_port / a_sharers + b_port / b_sharers),
            from_l2 * blocks / (rates.l2_bytes * self._sms),
            rates.latency * self._fit.batching.latency / kernel.stages,
        )

    def _promoted_step(self, kernel: Gemm) -> float:
        """A warp waits for each of its products, and adds it to its sums before it starts the next."""
        if not kernel.promotion:
            return 0
        warps = math.prod(kernel.warps)
        sums = kernel.tiling.rows * kernel.tiling.columns / (WARP * warps)
        has_scales = getattr(kernel, "scale_warps", 0) > 0
        if has_scales and warps > WARPGROUP and kernel.parts == 1:  # neither warpgroup's product hides the other's wait
            return self._arithmetic(kernel) + sums + _PROMOTION_WAIT
        wait = _PROMOTION_WAIT + _SCALES_WAIT * has_scales
        return self._arithmetic(kernel) * WARPGROUP / warps + sums + wait * kernel.parts

    def _loading(self, kernel: Gemm, side: Side, width: int, extent: int, straddles: float) -> tuple[float, float]:
        """For one operand's tile: the cycles of its SM's port, and the bytes from L2."""
        rates, load, depth, inside = self._rates, kernel.load(side), kernel.tiling.depth, min(width, extent)
        k_major = load.major == K_MAJOR[side]
        lines, *lengths = (inside, min(depth, self._depth), depth) if k_major else (depth, inside, width)
        length, full_length = map(load.source_dtype.bytes_of, lengths)
        line_bytes = math.gcd(full_length, LINE)
        requests = lines * ceil_div(full_length if k_major else length, line_bytes)
        zeroed = requests * line_bytes - lines * length
        port = requests * rates.straddling * straddles + zeroed / rates.zeroed_bytes
        return load.slices * port, load.slices * lines * length * (1 + rates.straddling_l2 * straddles)

    def _exposed_waits(self, kernel: Gemm) -> float:
        """Of an epilogue that no other consumer's product hides. All SMs ask for their operands' tiles at once."""
        if kernel.epilogue is None:  # integer tiles are made so fast that an undeferred store shows
            return self._store(kernel) * (kernel.sum_dtype.is_integer and not getattr(kernel, "defers_stores", True))
        sizes = (it.dtype.itemsize for it in kernel.epilogue.operands if it and it.dtype and it.by_row and it.by_column)
        return _EXPOSED_EPILOGUE + kernel.tiling.rows * kernel.result_columns * sum(sizes) / self._rates.memory_bytes

    def _store(self, kernel: Gemm) -> float:
        rates, tiling = self._rates, kernel.tiling
        elements = min(tiling.rows, self._rows) * min(tiling.columns, self._columns)
        is_thin = tiling.columns * self._result_size % LINE > 0
        cycles = elements * self._result_size / rates.store_bytes * (1 + rates.thin_pieces * is_thin)
        one_by_one = tiling.columns <= NARROW_TILE if self._path == "sm90" else not self._fit.vectorized
        # A warp's lanes hold eight neighbouring rows, but only every other column.
        cycles += one_by_one * elements / 32 * rates.direct_store * (2 if self._has_adjacent_columns else 1)
        return cycles * len(kernel.stored_dtypes) * kernel.result_columns / tiling.columns

    def _combine(self, kernel: Gemm, patches: int, parts: int) -> float:
        rates, tiling = self._rates, kernel.tiling
        size = patches * tiling.cluster * parts * tiling.rows * tiling.columns * kernel.sum_dtype.itemsize
        waits = (parts - 1) // Combine.IN_FLIGHT * rates.latency / 2
        return rates.extra_launch + size / (rates.combine_bytes * self._sms) + waits

    def _cluster_sum(self, kernel: Gemm, epilogue: float) -> float:
        """A block lays out its whole tile, reads the others' parts of its slice, and finishes that."""
        rates, tiling, blocks = self._rates, kernel.tiling, kernel.cluster_splits
        inside, size = min(tiling.rows, self._rows) * min(tiling.columns, self._columns), kernel.sum_dtype.itemsize
        own = tiling.rows * tiling.columns * size / rates.shared_bytes
        others = inside * size * (blocks - 1) / blocks / rates.cluster_bytes
        stores = inside * self._result_size / rates.store_bytes
        stores += (self._fit.vector_major is None) * inside / 32 * rates.direct_store * 4
        return rates.cluster_sum + own + others + (stores * len(kernel.stored_dtypes) + epilogue) / blocks

    def _fixed(self, kernel: Gemm) -> float:
        launch = self._rates.launch + self._rates.cluster_launch * (kernel.cluster > 1)
        return launch + self._repacking + self._repacking_c * self._fit.repacks_c(kernel)

    def _arithmetic(self, kernel: Gemm) -> float:
        """Of one step."""
        (rate, edge), tiling = _ARITHMETIC[self._path, self._size(kernel)], kernel.tiling
        edge *= 2 if self._path == "portable" and not self._fit.vectorized else 1
        terms = tiling.depth * kernel.products
        return (tiling.rows * tiling.columns + edge * (tiling.rows + tiling.columns)) * terms / rate

    def _size(self, kernel: Gemm) -> int:
        """Of an element in shared memory."""
        return kernel.sum_dtype.itemsize if self._path == "portable" else kernel.dtype.itemsize


def _growth(load: Load) -> float:
    """Of an operand's bytes, where they are cut into slices."""
    return load.slices * load.dtype.bits / 32 if load.slices > 1 else 1


def _function(plan: FunctionPlan | None, elements: int) -> float:
    return elements * (plan.cost + 1) / _FUNCTION_INSTRUCTIONS if plan else 0


def _slowest(sharpness: float, *cycles: float) -> float:
    return sum([part**sharpness for part in cycles]) ** (1 / sharpness)
