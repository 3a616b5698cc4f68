"""Finds, for each tile of queries and block of keys, which keys a mask leaves in use and whether it changes a score.

A warp walks down 32 keys' columns, a vector to a thread. A dense bias shows both at once, so little of it is read.
"""

import functools
import math
import operator
from collections.abc import Iterable

from nbkern.kernels.attention.blocks import Summary
from nbkern.kernels.attention.plan import SUMMARY_ENTRY_BYTES, SUMMARY_WORDS, Summarize
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import bool_, convert, int32, lane_index, maximum, minimum, select, uint32, warp_index
from nbkern.tile.experimental import (
    WARP,
    BlockPlan,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    elements,
    over_lanes,
)

IN_FLIGHT = 8  # vectors that a thread asks for at a time

Bits = tuple[Scalar, Scalar]  # one for each key: whether a row uses it, and whether the mask changes that score


def build(plan: Summarize) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(WARP * SUMMARY_WORDS, resident_blocks=8))
    dtype, vec, across = plan.dtype, plan.vec, WARP // plan.vec  # lanes to a row; a warp takes `vec` rows at once

    def bits_below(count: Scalar) -> Scalar:
        return (convert(1, uint32) << minimum(maximum(count, 0), vec)) - 1

    def first_key(task: Task, size: Scalar) -> tuple[Scalar, Scalar]:
        """Of this thread's vector, and the bits of its keys that are in the block and the sequence."""
        place = warp_index() * WARP + lane_index() % across * vec
        return task.part * size + place, bits_below(minimum(size, task.keys - task.part * size) - place)

    def fetch(mask: StridedArray, task: Task, size: Scalar, row: Scalar) -> tuple[Scalar, elements.Words]:
        (key, in_block), (batch, query, exists) = first_key(task, size), task.locate_row(row)
        low, high = task.window_of(query - task.first_query)
        visible = select(exists, in_block & bits_below(high - key) & ~bits_below(low - key), 0)
        return visible, elements.load_words(mask[batch].address(query, key), vec * dtype.itemsize, visible != 0)

    def as_bits(tests: Iterable[Scalar]) -> Scalar:
        return functools.reduce(operator.or_, (convert(it, uint32) << at for at, it in enumerate(tests)))

    def of_warp(bits: Scalar) -> Scalar:
        return over_lanes(operator.or_, bits << lane_index() % across * vec)

    def judged(mask: StridedArray, task: Task, size: Scalar, first: Scalar, count: int) -> Bits:
        """The `count * vec` rows from the first."""
        used = changed = convert(0, uint32)
        for visible, words in [
            fetch(mask, task, size, first + at * vec + lane_index() // across) for at in range(count)
        ]:
            entries = elements.unpack(words, dtype, vec)
            keeps = as_bits(entries if dtype == bool_ else (it != -math.inf for it in entries))
            changes = ~keeps if dtype == bool_ else as_bits(it != 0 for it in entries)
            used, changed = used | visible & keeps, changed | visible & changes
        return of_warp(used), of_warp(changed)

    def record(summary: Summary, task: Task, used: Scalar, changed: Scalar) -> None:
        address = summary.entries_of(task) + task.part * SUMMARY_ENTRY_BYTES + 4 * warp_index()
        elements.store(address, uint32, (used,), lane_index() == 0)
        elements.store(address + 4 * SUMMARY_WORDS, uint32, (changed,), lane_index() == 0)

    def summarize(mask: StridedArray, summary: Summary, scheduler: TileScheduler, size: int) -> None:
        block.enter()
        task = scheduler.only_task()  # its part is the block of keys
        all_keys = of_warp(first_key(task, size)[1])
        used, changed = judged(mask, task, size, 0, 1)
        for first in range(vec, task.queries * scheduler.packed.value, IN_FLIGHT * vec):
            if (changed != 0) & (used == all_keys):
                break
            uses, changes = judged(mask, task, size, first, IN_FLIGHT)
            used, changed = used | uses, changed | changes
        record(summary, task, used, changed)

    arrays = {"mask": StridedArray.describe(StridedAccess(dtype)), "summary": Summary()}
    return Kernel(summarize, block.plan, {**arrays, "scheduler": TileScheduler(), "size": Parameter(int32)})
