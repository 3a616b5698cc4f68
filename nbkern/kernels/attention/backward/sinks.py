"""The gradient of the sinks. A sink is a key with no value, so each row gives its weight times minus the row's mean.

A block adds up the row stats of one head of one batch entry.
"""

import math

from nbkern.kernels.attention.arithmetic import LOG2_E, exp2
from nbkern.kernels.attention.backward.derivatives import below
from nbkern.kernels.attention.backward.passes_plan import SinkGradient
from nbkern.kernels.attention.backward.row_stats import LSE, MINUS_MEAN, REFERENCE, RowStats
from nbkern.kernels.attention.heads import PerHead
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import block_index, convert, lane_index, select, thread_index, warp_index
from nbkern.tile.experimental import (
    REDUCER_SLAB,
    WARP,
    BlockPlan,
    BlockReducer,
    Kernel,
    Parameter,
    PlannedBlock,
    RolePlan,
    Scalar,
    ScratchPlan,
    StridedAccess,
    StridedArray,
)

_WARPS = 16


def build(plan: SinkGradient) -> Kernel:
    roles, scratch = (RolePlan("worker", _WARPS),), (ScratchPlan("reducer", REDUCER_SLAB, 1),)
    block = PlannedBlock(BlockPlan(roles, (), scratch, overlaps_previous=True))
    reducer, dtype = BlockReducer(block.scratch("reducer").offset, _WARPS), plan.stats.dtype

    def terms(stats: RowStats, task: Task, sink: Scalar) -> Scalar:
        """Of this lane's rows."""
        total = convert(0, dtype)
        for first in range(0, plan.stats.rows, WARP):
            row = first + lane_index()
            exists = row < task.queries
            lse, mean, reference = (stats.load(task, row, plane, exists) for plane in (LSE, MINUS_MEAN, REFERENCE))
            weight = exp2(select(reference == 0, sink, below(sink, reference)) * LOG2_E - lse)
            weight = select(lse == math.inf, exp2(-stats.headroom), weight)  # with no key, all of it
            total += select(exists, weight * mean, 0.0)
        return total

    def store(gradient: StridedArray, task: Task, value: Scalar) -> None:
        gradient[(task.head, *task.batch)].store(0, 0, value)

    def attention_sinks(
        stats: RowStats, sinks: PerHead, gradient: StridedArray, gain: Scalar, scheduler: TileScheduler
    ) -> None:
        block.enter()
        first = block_index() * scheduler.tiles
        task = scheduler.task(first)
        sink, total = sinks.of(task.head, dtype), convert(0, dtype)
        for tile in range(warp_index(), scheduler.tiles, _WARPS):
            total += terms(stats, scheduler.task(first + tile), sink)
        total = reducer.sum(total)
        if thread_index() == 0:
            store(gradient, task, total * gain)

    parameters = {
        "stats": RowStats.describe(plan.stats),
        "sinks": PerHead(plan.sinks),
        "gradient": StridedArray.describe(StridedAccess(plan.gradient)),
        "gain": Parameter(dtype),
        "scheduler": TileScheduler(),
    }
    return Kernel(attention_sinks, block.plan, parameters)
