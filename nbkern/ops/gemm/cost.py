"""Predicts a tiled product's time, in clock cycles, from its waves and its traffic.

A step takes about as long as the slowest of the things it needs: arithmetic, shared memory, TMA's requests, its
share of L2, and a load's latency spread over the stages. Blocks take their tiles in waves, and the whole cannot beat
the card's memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nbkern.kernels.gemm.passes.plan import Combine
from nbkern.kernels.gemm.plan import K_MAJOR, SIDES, Gemm, Load, Side
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.gemm.extent import LINE, Extent
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.rates import RATES, Rates
from nbkern.ops.gemm.variants import Variant
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.card import Card
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.schedule import Division, Tiling

_FUNCTION_INSTRUCTIONS = 50  # of a prologue, or an epilogue that is not light, for each SM and cycle
_EXPOSED_EPILOGUE = 3000  # cycles more for such an epilogue
_REWRITE_WAIT = 200  # cycles for a tile's way out of shared memory and back, and the barrier; a guess
_PROMOTION_WAIT = 150  # cycles for each part of a step, beside one for each of a thread's sums
_SCALES_WAIT = 50  # more, with block scales
_LOCKSTEP_WAIT = 40  # in place of those, for two warpgroups with no scales and no parts
_LONE_PAIR = 1000  # cycles; with aligned lines and a single wave, a cluster mostly adds waits
_BURST_BYTES = 30  # for each SM and cycle, when all store at once; integer tiles are made so fast that this shows
_SECTOR = 32  # bytes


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


class Loading(NamedTuple):
    """Of a block's part of an operand's tile."""

    issuing: float  # cycles
    l2_bytes: float
    run: int  # adjacent bytes in a line of the whole tile


class Model:
    """The costs of one problem, in one orientation, on one path."""

    def __init__(self, extent: Extent, fit: Fit, path: str, card: Card, rates: Rates = RATES) -> None:
        self._fit, self._path, self._sms, self._rates = fit, path, card.sms, rates
        self._resident_clusters, self._splits_sectors = card.resident_clusters, extent.alignments[2] < _SECTOR
        self._alignments, self._is_aligned = dict(zip(SIDES, extent.alignments, strict=False)), extent.is_aligned
        (self._rows, self._columns), self._depth = extent.shape[-2:], extent.depth
        self._result_size, self._has_adjacent_columns = fit.result_dtype.itemsize, extent.has_adjacent_columns
        a, b, c, others = (size / (rates.memory_bytes * card.sms) for size in extent.sizes)
        self._a_memory, self._b_memory = a * _growth(fit.a.load), b * _growth(fit.b.load)
        self._c_memory, self._memory = c, self._a_memory + self._b_memory + c + others
        passes = (fit.a, a + self._a_memory), (fit.b, b + self._b_memory)
        self._repacking = sum(rates.extra_launch + moving for it, moving in passes if it.repacks)
        self._repacking_c = rates.extra_launch + 2 * c
        self._loadings: dict[tuple[Any, ...], Loading] = {}

    def at_least(self, variant: Variant, patches: int, steps: int) -> float:
        """A quick bound on `cycles`, whatever the division."""
        kernel = variant.kernel
        arithmetic = patches * kernel.tiling.cluster * steps * self._arithmetic(kernel) / self._sms
        return self._fixed(kernel) - self._rates.overlapped_launch + max(arithmetic, self._memory)

    def cycles(self, variant: Variant, division: Division) -> float:
        rates, kernel, tiling = self._rates, variant.kernel, variant.kernel.tiling
        a, b = self._loading(kernel, "a"), self._loading(kernel, "b")
        room = max(1, self._resident_clusters(kernel.cluster, variant.resident))
        per_sm = min(ceil_div(division.workers * variant.resident, room), variant.resident)
        step = self._step(kernel, a, b, per_sm)
        if kernel.cluster_splits > 1:
            working, after = self._split_in_clusters(kernel, division, step, room)
        else:
            working, after = self._in_waves(kernel, division, step)
        rereading = rates.rereading if kernel.cluster > 1 else rates.lone_rereading
        down, across = tiling.patches((self._rows, self._columns))
        memory = self._memory + self._a_memory * (rates.run_bytes / a.run + rereading * (across > 1))
        memory += self._b_memory * (rates.run_bytes / b.run + rereading * (down > 1))
        memory += self._c_memory * rates.edge_bytes / self._written_run(tiling) * self._splits_sectors
        arithmetic = division.patches * tiling.cluster * division.steps * self._arithmetic(kernel) / self._sms
        fixed = self._fixed(kernel) + rates.filling * (a.issuing + b.issuing)
        fixed -= rates.overlapped_launch * (2 * division.workers <= room)
        fixed += _LONE_PAIR * (self._is_aligned and tiling.cluster > 1 and division.patches <= division.workers)
        return fixed + slowest(rates.overlap, working, memory) + rates.throttling * arithmetic + after

    def _written_run(self, tiling: Tiling) -> int:
        """Adjacent bytes that a cluster writes together. Others drift away in time, so L2 cannot join their sectors."""
        by_rows = self._fit.result_major == "row"
        tiling, length = (tiling, self._columns) if by_rows else (tiling.T, self._rows)
        return min(tiling.columns * tiling.cluster_columns, length) * self._result_size

    def _in_waves(self, kernel: Gemm, division: Division, step: Callable[[float], float]) -> tuple[float, float]:
        """The cycles until the last product ends, and those afterwards."""
        rates, waves = self._rates, ceil_div(division.whole, division.workers)
        store, epilogue = self._store(kernel), self._epilogue(kernel)
        is_piecewise = _is_piecewise(kernel)
        after = slowest(rates.sharpness, store, epilogue) if is_piecewise else store + epilogue
        if kernel.ping_pong:  # a tile's epilogue and store overlap the next tile
            beside, between = after, rates.hidden_task
        else:
            is_deferred = not isinstance(kernel, HopperGemm) or (kernel.defers_stores and kernel.stages_results)
            beside, between = store * is_deferred, rates.task + epilogue + self._exposed_waits(kernel)
            between += rates.undeferred * store * (not (is_deferred or is_piecewise))
        working = 0.0
        if waves:
            tile = division.steps * step(division.whole * kernel.cluster / waves)
            working = (waves - 1) * (slowest(rates.sharpness, tile, beside) + between) + tile
        if shared := division.shared_patches:
            streams = division.pitch % division.quota > 0  # a block's share then lies in two tiles
            busy = min(ceil_div(shared * division.pitch, division.quota), division.workers) * kernel.cluster
            share = division.quota * step(busy * (1 + rates.unmerged * streams)) + streams * self._partial(kernel)
            working += slowest(rates.sharpness, share, beside) + between if waves else share
            after = self._combine(kernel, shared, ceil_div(division.pitch, division.quota) + streams)
        return working, after

    def _split_in_clusters(
        self, kernel: Gemm, division: Division, step: Callable[[float], float], room: int
    ) -> tuple[float, float]:
        """Each block takes one task, and the card starts the next where one has left."""
        rounds, after = ceil_div(division.workers, room), self._cluster_sum(kernel, self._epilogue(kernel))
        steps = rounds * ceil_div(division.steps, kernel.cluster_splits)
        working = steps * step(division.workers * kernel.cluster / rounds)
        return working + (rounds - 1) * (after + self._rates.latency), after

    def _step(self, kernel: Gemm, a: Loading, b: Loading, per_sm: int) -> Callable[[float], float]:
        """Its cycles, by the number of blocks that load at the same time."""
        rates, tiling = self._rates, kernel.tiling
        lines = tiling.rows + tiling.columns * ceil_div(tiling.rows, 64)
        lines += tiling.rows + tiling.columns  # on their way in
        prologue = kernel.a.making_cost * tiling.rows * tiling.depth / _FUNCTION_INSTRUCTIONS
        rewrite = (
            _REWRITE_WAIT + 2 * _function(kernel.b.transform, tiling.depth * tiling.columns)
            if kernel.b.transform
            else 0
        )
        takes_turns = _has_two_warpgroups(kernel)  # one runs its prologue while the other multiplies
        own = slowest(
            rates.sharpness,
            per_sm * self._arithmetic(kernel) + prologue * (0.25 if takes_turns else 2) + rewrite,
            self._promoted_step(kernel),
            per_sm * lines * tiling.depth * self._size(kernel) / rates.shared_bytes,
            per_sm * (a.issuing + b.issuing),
            rates.arrival * tiling.cluster * math.prod(kernel.warps),
            rates.latency * (1 + rates.lockstep * (tiling.cluster - 1)) * self._fit.batching.latency / kernel.stages,
        )
        return self._beside_l2(own, a, b)

    def _beside_l2(self, own: float, a: Loading, b: Loading) -> Callable[[float], float]:
        from_l2 = (a.l2_bytes + b.l2_bytes) / (self._rates.l2_bytes * self._sms)
        return lambda blocks: slowest(self._rates.sharpness, own, from_l2 * blocks)

    def _promoted_step(self, kernel: Gemm) -> float:
        """A warp waits for each of its products, and adds it to its sums before it starts the next."""
        if not kernel.promotion:
            return 0
        warps = math.prod(kernel.warps)
        sums = kernel.tiling.rows * kernel.tiling.columns / (WARP * warps)
        arithmetic, has_scales = self._arithmetic(kernel), kernel.scale_warps > 0
        if _has_two_warpgroups(kernel) and kernel.parts == 1:  # they fall into step
            return arithmetic + sums + (_PROMOTION_WAIT if has_scales else _LOCKSTEP_WAIT)
        wait = _PROMOTION_WAIT * (has_scales or not kernel.promotes_late) + _SCALES_WAIT * has_scales
        return arithmetic * WARPGROUP / warps + sums + wait * kernel.parts

    def _loading(self, kernel: Gemm, side: Side) -> Loading:
        tiling = kernel.tiling if side == "a" else kernel.tiling.T
        key = side, tiling.rows, tiling.depth, tiling.cluster_rows, tiling.cluster_columns
        if key not in self._loadings:
            self._loadings[key] = self._load(kernel.load(side), side, tiling)
        return self._loadings[key]

    def _load(self, load: Load, side: Side, tiling: Tiling) -> Loading:
        """The tiling is turned so that the operand has its rows."""
        rates, depth, alignment = self._rates, tiling.depth, self._alignments[side]
        extent, height = self._rows if side == "a" else self._columns, tiling.rows * tiling.cluster_rows
        inside, k_major = min(tiling.rows, extent), load.major == K_MAJOR[side]
        terms = self._depth / ceil_div(self._depth, depth)  # of a step, in the mean
        lines, *lengths = (inside, terms, depth) if k_major else (depth, inside, tiling.rows)
        length, full_length = (it * load.source_dtype.bits / 8 for it in lengths)
        panel = math.gcd(int(full_length), LINE)
        pieces = lines * math.ceil((full_length if k_major else length) / panel)
        requests = pieces * (1 + max(panel - alignment, 0) / LINE)  # a piece may straddle two lines of L2
        issuing = requests * rates.request + (pieces * panel - lines * length) / rates.zeroed_bytes
        moved = lines * length + requests * rates.request_bytes + pieces * rates.sector_bytes * (alignment < _SECTOR)
        share = load.slices / (1 if load.by_threads else tiling.cluster_columns)
        moved *= extent / (ceil_div(extent, height) * tiling.cluster_rows * inside)  # beyond the edge, nothing is read
        run = full_length if k_major else length * tiling.cluster_rows
        return Loading(share * issuing + rates.box * load.slices * full_length / panel, share * moved, int(run))

    def _epilogue(self, kernel: Gemm) -> float:
        elements, epilogue = kernel.tiling.rows * kernel.result_columns, kernel.epilogue
        if not (epilogue and _is_piecewise(kernel)):
            return _function(epilogue, elements)
        is_alone = math.prod(kernel.warps) <= WARPGROUP
        return (
            elements * (epilogue.cost + 1) / (self._rates.lone_instructions if is_alone else self._rates.instructions)
        )

    def _exposed_waits(self, kernel: Gemm) -> float:
        """Of an epilogue that no other consumer's product hides. All SMs ask for their operands' tiles at once."""
        is_bare_integer = kernel.epilogue is None and kernel.sum_dtype.is_integer
        if is_bare_integer and isinstance(kernel, HopperGemm) and not kernel.defers_stores:
            return kernel.tiling.rows * kernel.tiling.columns * self._result_size / _BURST_BYTES
        if kernel.epilogue is None or kernel.epilogue.is_light:
            return 0
        sizes = [it.dtype.itemsize for it in kernel.epilogue.operands if it and it.dtype and it.by_row and it.by_column]
        if _is_piecewise(kernel) and not sizes:
            return 0
        return _EXPOSED_EPILOGUE + kernel.tiling.rows * kernel.result_columns * sum(sizes) / self._rates.memory_bytes

    def _store(self, kernel: Gemm) -> float:
        rates, tiling = self._rates, kernel.tiling
        elements = min(tiling.rows, self._rows) * min(tiling.columns, self._columns)
        is_thin = self._has_adjacent_columns and tiling.columns * self._result_size % LINE > 0
        pieces = rates.column_pieces if kernel.result_major == "column" else rates.thin_pieces * is_thin
        surcharge = pieces + rates.split_sectors * self._splits_sectors
        cycles = elements * self._result_size / rates.store_bytes * (1 + surcharge)
        one_by_one = not kernel.stages_results if isinstance(kernel, HopperGemm) else not self._fit.vectorized
        # A warp's lanes hold eight neighbouring rows, but only every other column.
        cycles += one_by_one * elements / 32 * rates.direct_store * (2 if self._has_adjacent_columns else 1)
        return cycles * len(kernel.stored_dtypes) * kernel.result_columns / tiling.columns

    def _partial(self, kernel: Gemm) -> float:
        """For a block to write a tile of partial sums."""
        return kernel.tiling.rows * kernel.tiling.columns * kernel.sum_dtype.itemsize / self._rates.partial_bytes

    def _combine(self, kernel: Gemm, patches: int, parts: int) -> float:
        rates, tiling = self._rates, kernel.tiling
        elements = patches * tiling.cluster * tiling.rows * tiling.columns / self._sms
        reading = elements * parts * kernel.sum_dtype.itemsize / rates.combine_bytes
        reading += (parts - 1) // Combine.IN_FLIGHT * rates.combine_wait
        turning = elements * min(1, self._columns / tiling.columns) * (self._fit.result_major == "column")
        return self._partial(kernel) + rates.combine_launch + reading + turning * rates.turned_combine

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


def _has_two_warpgroups(kernel: Gemm) -> bool:
    """That work on one tile."""
    return isinstance(kernel, HopperGemm) and kernel.warpgroups > 1


def _is_piecewise(kernel: Gemm) -> bool:
    """Whether its epilogue's stores overlap its arithmetic."""
    return bool(kernel.epilogue and kernel.epilogue.is_light) or kernel.forks_results


def _growth(load: Load) -> float:
    """Of an operand's bytes, where they are cut into slices."""
    return load.slices * load.dtype.bits / 32 if load.slices > 1 else 1


def _function(plan: FunctionPlan | None, elements: int) -> float:
    return elements * (plan.cost + 1) / _FUNCTION_INSTRUCTIONS if plan else 0


def slowest(sharpness: float, *cycles: float) -> float:
    return sum([part**sharpness for part in cycles]) ** (1 / sharpness)
