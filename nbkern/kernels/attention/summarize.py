"""Finds, for each tile of queries and block of keys, which keys a mask leaves in use and whether it changes a score.

A thread walks down one key's column. A dense bias shows both at once, so little of it is read.
"""

import math

from numba import cuda

from nbkern.kernels.attention.blocks import Summary
from nbkern.kernels.attention.plan import SUMMARY_ENTRY_BYTES, SUMMARY_WORDS
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import bool_, int32, uint32, unrolled
from nbkern.tile.experimental import (
    WARP,
    BlockPlan,
    DType,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    any_lane,
    ballot,
    elements,
)

IN_FLIGHT = 8  # rows that a thread asks for at a time


def build(dtype: DType) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(WARP * SUMMARY_WORDS, resident_blocks=8))

    def judge(mask: StridedArray, task: Task, row: Scalar, key: Scalar, has_key: Scalar) -> tuple[Scalar, Scalar]:
        """Whether the row uses the key, and whether the mask changes that score."""
        batch, query, exists = task.locate_row(row)
        low, high = task.window_of(query - task.first_query)
        counts = has_key & exists & (low <= key) & (key < high)
        (entry,) = elements.load(mask[batch].address(query, key), dtype, 1, counts)
        keeps, changes = (entry, ~entry) if dtype == bool_ else (entry != -math.inf, entry != 0)
        return counts & keeps, counts & changes

    def record(summary: Summary, task: Task, word: Scalar, used: Scalar, changed: Scalar) -> None:
        address = summary.entries_of(task) + task.part * SUMMARY_ENTRY_BYTES + 4 * word
        elements.store(address, uint32, (used,))
        elements.store(address + 4 * SUMMARY_WORDS, uint32, (changed,))

    def summarize(mask: StridedArray, summary: Summary, scheduler: TileScheduler, size: int) -> None:
        block.enter()
        task = scheduler.only_task()  # its part is the block of keys
        key, has_key = task.part * size + cuda.threadIdx.x, cuda.threadIdx.x < size
        is_used = is_changed = False
        for first in range(0, task.queries * scheduler.packed.value, IN_FLIGHT):
            for row in unrolled(IN_FLIGHT):
                uses, changes = judge(mask, task, first + row, key, has_key)
                is_used, is_changed = is_used | uses, is_changed | changes
            if any_lane(is_changed) & ~any_lane(has_key & (key < task.keys) & ~is_used):
                break
        used, changed = ballot(is_used), ballot(is_changed)
        if cuda.threadIdx.x % WARP == 0:
            record(summary, task, cuda.threadIdx.x // WARP, used, changed)

    arrays = {"mask": StridedArray.describe(StridedAccess(dtype)), "summary": Summary()}
    return Kernel(summarize, block.plan, {**arrays, "scheduler": TileScheduler(), "size": Parameter(int32)})
