"""Writes the facts of a tile of queries, and clears its sums of dq. Eight lanes share a query."""

import math

from nbkern.kernels.attention.arithmetic import LOG2_E
from nbkern.kernels.attention.backward.facts import CORRECTION, LSE, MINUS_MEAN, DqSums, Facts
from nbkern.kernels.attention.tasks import Task, Work
from nbkern.plan.attention_backward import Prepare, SumsPlan
from nbkern.tile import convert, float32, select, thread_index
from nbkern.tile.experimental import (
    CHUNK,
    BlockPlan,
    Kernel,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    elements,
)

_LANES = 8


def build(plan: Prepare) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.threads, resident_blocks=1024 // plan.threads))
    starts, dtype = range(0, plan.facts.rows, plan.threads // _LANES), plan.facts.dtype
    step = _LANES * plan.run

    def run_of(array: StridedArray, task: Task, start: int, column: Scalar, count: int) -> tuple[Scalar, ...]:
        row, matrix = start + thread_index() // _LANES, array[(task.head, *task.batch)]
        query = select(row < task.queries, task.first_query + row, matrix.rows)
        return matrix.load_run(query, column, count)

    def no_sums() -> tuple[Scalar, ...]:
        return (convert(0, dtype),) * len(starts)

    def added(
        sums: tuple[Scalar, ...], grad_out: StridedArray, out: StridedArray, task: Task, first: Scalar
    ) -> tuple[Scalar, ...]:
        column = first + thread_index() % _LANES * plan.run
        runs = [[run_of(array, task, start, column, plan.run) for array in (grad_out, out)] for start in starts]
        return tuple(
            sum((x * y for x, y in zip(*pair, strict=True)), old) for pair, old in zip(runs, sums, strict=True)
        )

    def record(facts: Facts, lse: StridedArray, task: Task, sums: tuple[Scalar, ...]) -> None:
        values = [run_of(lse, task, start, 0, 1)[0] for start in starts]
        for start, part, value in zip(starts, sums, values, strict=True):
            row, is_writer = start + thread_index() // _LANES, thread_index() % _LANES == 0
            has_keys = (row < task.queries) & (value != -math.inf)
            scaled = value if plan.facts.has_bias else value * LOG2_E
            facts.store(task, row, LSE, select(has_keys, scaled, math.inf), is_writer)
            facts.store(task, row, MINUS_MEAN, select(has_keys, -elements.sum_over_lanes(part, _LANES), 0.0), is_writer)
            if plan.facts.has_bias:
                facts.store(task, row, CORRECTION, convert(1, dtype), is_writer)

    def clear(address: Scalar) -> None:
        first = address + thread_index() * CHUNK
        for offset in range(0, SumsPlan.entry_bytes * plan.clears_sums, plan.threads * CHUNK):
            elements.store(first + offset, float32, (0.0,) * 4)

    def attention_prepare(
        grad_out: StridedArray, out: StridedArray, lse: StridedArray, facts: Facts, dq_sums: DqSums, work: Work
    ) -> None:
        block.enter()
        task = work.only_task()
        if task.queries > 0:
            clear(dq_sums.of(task))
            sums = no_sums()
            for first in range(0, out.columns, step):
                sums = added(sums, grad_out, out, task, first)
            record(facts, lse, task, sums)

    arrays = dict.fromkeys(("grad_out", "out"), StridedArray.describe(StridedAccess(plan.dtype)))
    arrays["lse"] = StridedArray.describe(StridedAccess(dtype))
    others = {"facts": Facts(plan.facts), "dq_sums": DqSums(), "work": Work()}
    return Kernel(attention_prepare, block.plan, {**arrays, **others})
