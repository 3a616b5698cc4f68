"""Attention for any GPU, floating type, layout and head size.

The scores are summed a few terms at a time, and a task makes only some of the result's columns.
"""

from numba import cuda

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.caches import by_rows
from nbkern.kernels.attention.dropout import dropped
from nbkern.kernels.attention.output import Output
from nbkern.kernels.attention.plan import PortableAttention
from nbkern.kernels.attention.repair import Repair, has_gaps, repair_rows
from nbkern.kernels.attention.schedule import OneTask
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.softmax import start_softmax
from nbkern.kernels.attention.sources import KeySource
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import select
from nbkern.tile.experimental import (
    Kernel,
    PlannedBlock,
    Scalar,
    ScalarMma,
    StridedAccess,
    StridedArray,
    any_lane,
    fill,
)


def build(plan: PortableAttention) -> Kernel:
    block = PlannedBlock(plan.block)
    queries, keys, values = map(block.scratch, "qkv")
    qk, pv = (ScalarMma(plan.WARPS, columns, plan.sum_dtype) for columns in (plan.keys, plan.value_dim))
    threads = block.plan.threads

    def stage_terms(q: StridedArray, k: KeySource, task: Task, part: KeyBlock, first: Scalar) -> None:
        def query_at(row: Scalar, term: Scalar) -> Scalar:
            batch, query, exists = task.locate_row(row)
            return q[batch].load(select(exists, query, q.rows), first + term)

        fill(queries[0], query_at, threads)
        fill(keys[0], lambda key, term: k.row(task, part.first_key + key).load(0, first + term), threads)

    def stage_values(v: KeySource, task: Task, part: KeyBlock, column: Scalar) -> None:
        def value_at(key: Scalar, at: Scalar) -> Scalar:
            return v.row(task, part.first_key + key, part.is_used(task, key)).load(0, column + at)

        fill(values[0], value_at, threads)

    def attention_portable(
        q: StridedArray,
        k: KeySource,
        v: KeySource,
        out: Output,
        scorer: Scorer,
        schedule: OneTask,
        repair: Repair | None,
    ) -> None:
        block.enter()
        task = schedule.scheduler.only_task()
        softmax, sums = start_softmax(scorer, task), pv.zeros()
        part, column = scorer.first_block(task), task.scheduler.key_parts.divide(task.part)[0] * plan.value_dim
        own, mod, pattern = scorer.for_task(task), scorer.mod_for(task), scorer.pattern_for(task)
        while part.exists:
            products = qk.zeros()
            for first in range(0, q.columns, plan.dim):
                cuda.syncthreads()
                stage_terms(q, k, task, part, first)
                if first == 0:
                    stage_values(v, task, part, column)
                cuda.syncthreads()
                products = qk.add(queries[0], keys[0].T, products)
            scores = own.scores(products, task, part, own.fetch(task, part), mod)
            softmax, weights, decay = softmax.absorb(scores)
            sums = pv.add(dropped(weights, pattern, task, part), values[0], decay.applied(sums))
            part = part.following()
        if any_lane(out.write(task, softmax, sums, column) | has_gaps(repair, scorer, task)):
            repair_rows(repair, scorer, out, task, column)

    arrays = {"q": StridedArray.describe(StridedAccess(plan.dtype)), **dict.fromkeys("kv", by_rows(plan))}
    shared = {
        "out": Output.describe(plan),
        "scorer": Scorer.describe(plan, qk.layout),
        "schedule": OneTask(TileScheduler()),
    }
    return Kernel(attention_portable, block.plan, {**arrays, **shared, "repair": Repair.describe(plan)})
