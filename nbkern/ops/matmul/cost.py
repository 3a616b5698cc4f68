"""Predicts a tiled product's time, in clock cycles, from its waves and its traffic.

A step takes about as long as the slowest of the things it needs: arithmetic, shared memory, its SM's path from L2, its
share of L2, and a load's latency spread over the stages. Blocks take their tiles in waves, and the whole cannot beat
the card's memory or its power limit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.ops.matmul.problem import Problem
from nbkern.ops.matmul.variants import Fit, Variant
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.card import Card
from nbkern.plan.gemm import NARROW_TILE, Gemm, sum_dtype
from nbkern.plan.schedule import Division
from nbkern.plan.tiles import Major
from nbkern.plan.view import View

_LINE = 128  # bytes of a request to L2


@dataclass(frozen=True)
class Rates:
    """Cycles, or bytes for each SM and cycle. `python -m benchmarks.tune` fits them to measurements on a Hopper card."""

    shared_bytes: float = 161
    request: float = 0.86  # of an SM's port to L2, for a line
    zeroed_bytes: float = 31  # that TMA fills in beyond an edge
    unmerged: float = 2  # what stream-K costs L2, whose blocks do not ask for the same lines at the same time
    l2_bytes: float = 90  # when all SMs read at once
    memory_bytes: float = 16.7
    store_bytes: float = 27.7  # out of one SM
    combine_bytes: float = 9.8
    latency: float = 1890  # of a load
    launch: float = 3980  # to start, fill the ring and end
    cluster_launch: float = 285
    overlapped_launch: float = 628  # saved where the next kernel's blocks can start beside these
    extra_launch: float = 3080
    task: float = 831  # to pass from one tile to the next
    hidden_task: float = 376  # the same, with ping-pong
    direct_store: float = 4.9  # for each 32 elements stored one by one
    straddling: float = 2  # what the second request of a line that straddles two costs, as a share of the first
    straddling_l2: float = 1.7  # the same, for L2
    throttling: float = 0.08  # what arithmetic costs on top, since the clock drops with the power drawn
    overlap: float = 3.2  # as `sharpness`, between the SMs' work and memory's
    sharpness: float = 4.6  # how nearly the slowest of several things alone decides


RATES = Rates()

# By path and element size: multiply-adds a cycle, and how many more each row and column of a tile costs to load.
_ARITHMETIC = {
    ("sm90", 2): (2048, 0),
    ("sm90", 4): (1024, 0),
    ("sm80", 2): (1660, 64),
    ("sm80", 4): (800, 64),
    ("sm80", 8): (128, 8),
    ("portable", 4): (115, 16),
    ("portable", 8): (55, 16),
}


class Model:
    """The costs of one problem, in one orientation, on one path."""

    def __init__(self, problem: Problem, fit: Fit, path: str, card: Card, rates: Rates = RATES) -> None:
        self._fit, self._path, self._sms, self._rates = fit, path, card.sms, rates
        self._rows, self._columns, self._depth = problem.sizes
        self._result_size = problem.c.dtype.itemsize
        self._a_straddles = 0.0 if fit.repacks_a else _straddling_share(problem.a, fit.a_major)
        self._b_straddles = 0.0 if fit.repacks_b else _straddling_share(problem.b, fit.b_major)
        self._has_adjacent_columns = problem.c.strides[-1] == self._result_size
        a, b, c = (self._moving(view) for view in (problem.a, problem.b, problem.c))
        self._memory = a + b + c
        self._repacking = fit.repacks_a * (rates.extra_launch + 2 * a) + fit.repacks_b * (rates.extra_launch + 2 * b)
        self._repacking_c = rates.extra_launch + 2 * c

    def _moving(self, view: View) -> float:
        size = math.prod(view.without_broadcast_batch().shape) * view.dtype.itemsize
        return size / (self._rates.memory_bytes * self._sms)

    def _slowest(self, *cycles: float) -> float:
        return sum(part**self._rates.sharpness for part in cycles) ** (1 / self._rates.sharpness)

    def _loading(self, kernel: Gemm, width: int, inside: int, k_major: bool, straddles: float) -> tuple[float, float]:
        """For an operand's tile, `inside` of whose rows or columns exist: the cycles of its SM's port, and L2's bytes."""
        rates, size, depth = self._rates, kernel.dtype.itemsize, kernel.tiling.depth
        lines, length, full_length = (inside, min(depth, self._depth), depth) if k_major else (depth, inside, width)
        line_bytes = math.gcd(full_length * size, _LINE)
        requests = lines * ceil_div(full_length * size if k_major else length * size, line_bytes)
        zeroed = requests * line_bytes - lines * length * size
        port = requests * rates.request * (1 + rates.straddling * straddles) + zeroed / rates.zeroed_bytes
        return port, lines * length * size * (1 + rates.straddling_l2 * straddles)

    def at_least(self, variant: Variant, patches: int, steps: int) -> float:
        """A quick bound on `cycles`, whatever the division."""
        kernel, tiling = variant.kernel, variant.kernel.tiling
        arithmetic = patches * tiling.cluster * steps * self._arithmetic(kernel) / self._sms
        return self._fixed(kernel) - self._rates.overlapped_launch + max(arithmetic, self._memory)

    def _fixed(self, kernel: Gemm) -> float:
        launch = self._rates.launch + self._rates.cluster_launch * (kernel.tiling.cluster > 1)
        return launch + self._repacking + self._repacking_c * self._fit.repacks_c(kernel)

    def _element_size(self, kernel: Gemm) -> int:
        return sum_dtype(kernel.dtype).itemsize if self._path == "portable" else kernel.dtype.itemsize

    def _arithmetic(self, kernel: Gemm) -> float:
        """The cycles of one step's."""
        (rate, edge), tiling = _ARITHMETIC[self._path, self._element_size(kernel)], kernel.tiling
        return (tiling.rows * tiling.columns + edge * (tiling.rows + tiling.columns)) * tiling.depth / rate

    def cycles(self, variant: Variant, division: Division) -> float:
        rates, kernel, tiling = self._rates, variant.kernel, variant.kernel.tiling
        size, arithmetic = self._element_size(kernel), self._arithmetic(kernel)
        blocks = division.workers * tiling.cluster
        per_sm = ceil_div(blocks, self._sms)
        rows, columns = min(tiling.rows, self._rows), min(tiling.columns, self._columns)
        a_own, a_bytes = self._loading(kernel, tiling.rows, rows, kernel.a_major == "row", self._a_straddles)
        b_own, b_bytes = self._loading(kernel, tiling.columns, columns, kernel.b_major == "column", self._b_straddles)
        from_l2 = (a_bytes / tiling.cluster_columns + b_bytes / tiling.cluster_rows) * blocks / self._sms
        step_needs = (
            per_sm * arithmetic,
            per_sm
            * (tiling.rows + tiling.columns * ceil_div(tiling.rows, 64))
            * tiling.depth
            * size
            / rates.shared_bytes,
            per_sm * (a_own / tiling.cluster_columns + b_own / tiling.cluster_rows),
            rates.latency / kernel.stages,
        )
        step = self._slowest(*step_needs, from_l2 / rates.l2_bytes)

        store = rows * columns * self._result_size / rates.store_bytes
        if self._path == "sm90" and tiling.columns <= NARROW_TILE:
            store += rows * columns / 32 * rates.direct_store * (2 if self._has_adjacent_columns else 1)
        between_tiles = rates.hidden_task if getattr(kernel, "ping_pong", False) else rates.task
        waves = ceil_div(division.whole, division.workers)
        working, after = 0.0, 0.0
        if waves:
            working = (waves - 1) * (
                self._slowest(division.steps * step, store) + between_tiles
            ) + division.steps * step
            after = store
        if division.shared_patches:
            partial = tiling.rows * tiling.columns * sum_dtype(kernel.dtype).itemsize
            tasks = 1 if division.pitch % division.quota == 0 else 2
            if tasks == 2:
                step = self._slowest(*step_needs, from_l2 * rates.unmerged / rates.l2_bytes)
            working += division.quota * step + (tasks - 1) * between_tiles
            parts = ceil_div(division.pitch, division.quota) + tasks - 1
            all_partials = division.shared_patches * tiling.cluster * parts * partial
            after = rates.extra_launch + all_partials / (rates.combine_bytes * self._sms)
            after += (parts - 1) // 8 * rates.latency / 2  # the second kernel reads eight parts at a time
        powered = division.patches * tiling.cluster * division.steps * arithmetic * rates.throttling / self._sms

        fixed = self._fixed(kernel) - rates.overlapped_launch * (2 * blocks <= variant.resident * self._sms)
        return fixed + (working**rates.overlap + self._memory**rates.overlap) ** (1 / rates.overlap) + powered + after


def _straddling_share(view: View, major: Major) -> float:
    """Of an operand's lines, those that do not start on a request's boundary."""
    return 1 - math.gcd(view.strides[-2 if major == "row" else -1], _LINE) / _LINE
