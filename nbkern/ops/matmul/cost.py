"""Predicts a tiled product's time, in clock cycles, from its waves and its traffic.

The rates are those of an H100. Only their ratios matter, and those differ little between cards.
"""

from __future__ import annotations

import math

from nbkern.ops.matmul.problem import Problem
from nbkern.ops.matmul.variants import Fit
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.card import Card
from nbkern.plan.gemm import Gemm, sum_dtype
from nbkern.plan.schedule import Division

# Each is per SM and cycle.
_MULTIPLY_ADDS = {"sm90": 8192, "sm80": 4800, "portable": 200}  # times bytes an element
_SHARED_BYTES = 128
_INGEST_BYTES = 64  # from L2 into one SM
_L2_BYTES = 26  # when all SMs read at once
_MEMORY_BYTES = 15

_LAUNCH = 3000
_TASK = 500  # to start and end one
_LATENCY = 1200  # of a load


def cycles(kernel: Gemm, path: str, division: Division, resident: int, problem: Problem, fit: Fit, card: Card) -> float:
    tiling, size = kernel.tiling, kernel.dtype.itemsize
    blocks = division.workers * tiling.cluster
    per_sm = min(resident, ceil_div(blocks, card.sms))
    a_bytes, b_bytes = tiling.rows * tiling.depth * size, tiling.columns * tiling.depth * size
    rate = _MULTIPLY_ADDS[path] / (sum_dtype(kernel.dtype).itemsize if path == "portable" else size)
    rate /= {("sm80", 8): 5}.get((path, size), 1)
    from_l2 = a_bytes / tiling.cluster_columns + b_bytes / tiling.cluster_rows
    step = max(
        per_sm * tiling.rows * tiling.columns * tiling.depth / rate,
        per_sm * (a_bytes + b_bytes * max(1, tiling.rows // 64)) / _SHARED_BYTES,
        per_sm * (a_bytes + b_bytes) / _INGEST_BYTES,
        from_l2 * blocks / (_L2_BYTES * card.sms),
        _LATENCY / kernel.stages,
    )
    waves = ceil_div(division.whole, division.workers)
    tile_bytes = tiling.rows * tiling.columns * problem.c.dtype.itemsize
    working = waves * (division.steps * step + _TASK) + tile_bytes / _INGEST_BYTES
    extra = 0.0
    if division.shared_patches:
        partial_bytes = tiling.rows * tiling.columns * sum_dtype(kernel.dtype).itemsize
        tasks = 1 if division.pitch % division.quota == 0 else 2
        working += division.quota * step + tasks * (_TASK + partial_bytes / _L2_BYTES)
        extra += _LAUNCH + division.partial_slots * tiling.cluster * partial_bytes / (_L2_BYTES * card.sms)

    traffic = 0
    for view, repacks in ((problem.a, fit.repacks_a), (problem.b, fit.repacks_b), (problem.c, fit.repacks_c)):
        view_bytes = math.prod(view.without_broadcast_batch().shape) * view.dtype.itemsize
        traffic += view_bytes
        extra += repacks * (_LAUNCH + 2 * view_bytes / (_MEMORY_BYTES * card.sms))
    return _LAUNCH + extra + max(working, traffic / (_MEMORY_BYTES * card.sms)) + 0.01 * working
