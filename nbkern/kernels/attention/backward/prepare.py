"""Writes the row stats and the mark of a tile of queries, and clears its sums of dq. Eight lanes share a query."""

import functools
import math

from nbkern.kernels.attention.arithmetic import LOG2_E
from nbkern.kernels.attention.backward.plan import COARSE_LSE, Prepare
from nbkern.kernels.attention.backward.row_stats import LSE, MINUS_MEAN, REFERENCE, DqSums, Marks, RowStats
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.kernels.reductions import larger
from nbkern.tile import block_index, convert, float32, lane_index, select, sync_block, thread_index, warp_index, when
from nbkern.tile.experimental import (
    WARP,
    Kernel,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    over_lanes,
    sum_over_lanes,
)

_LANES = 8
_LARGEST_VALUE = 65504.0  # of float16

Pair = tuple[Scalar, Scalar]
Sums = tuple[Pair, ...]  # for each of a thread's queries, its part of grad_out * out and of abs(grad_out)


def build(plan: Prepare) -> Kernel:
    block = PlannedBlock(plan.block)
    starts, dtype = range(0, plan.stats.rows, plan.threads // _LANES), plan.stats.dtype
    step = _LANES * plan.vec

    def vector_of(array: StridedArray, task: Task, start: int, column: Scalar, count: int) -> tuple[Scalar, ...]:
        row, matrix = start + thread_index() // _LANES, array[(task.head, *task.batch)]
        query = select(row < task.queries, task.first_query + row, matrix.rows)
        return matrix.load_run(query, column, count)

    def no_sums() -> Sums:
        return ((convert(0, dtype),) * 2,) * len(starts)

    def added(sums: Sums, grad_out: StridedArray, out: StridedArray, task: Task, first: Scalar) -> Sums:
        column = first + thread_index() % _LANES * plan.vec
        vectors = [[vector_of(array, task, start, column, plan.vec) for array in (grad_out, out)] for start in starts]
        return tuple(
            (sum((x * y for x, y in zip(*pair, strict=True)), mean), sum(map(abs, pair[0]), norm))
            for pair, (mean, norm) in zip(vectors, sums, strict=True)
        )

    def record(stats: RowStats, task: Task, row: Scalar, given: list[Scalar], sums: Pair) -> Pair:
        """Gives what the query adds to the mark."""
        lse, grad_lse = given
        has_keys, is_writer = (row < task.queries) & (lse != -math.inf), thread_index() % _LANES == 0
        minus_mean = select(has_keys, grad_lse - sum_over_lanes(sums[0], _LANES), 0.0)
        stats.store(task, row, MINUS_MEAN, minus_mean, is_writer)
        reference = bound = convert(0, dtype)
        if plan.stats.has_references:
            reference = select((abs(lse) > COARSE_LSE) & (abs(lse) < math.inf), lse, 0.0)
            stats.store(task, row, REFERENCE, reference, is_writer)
        stats.store(task, row, LSE, select(has_keys, (lse - reference) * LOG2_E + stats.headroom, math.inf), is_writer)
        if plan.stats.may_overflow:
            bound = sum_over_lanes(sums[1], _LANES) * _LARGEST_VALUE + abs(minus_mean)
        return convert(reference != 0, float32), convert(select(has_keys & (bound < math.inf), bound, 0.0), float32)

    def record_all(stats: RowStats, lse: StridedArray, grad_lse: StridedArray, task: Task, sums: Sums) -> list[Pair]:
        loaded = [[vector_of(array, task, start, 0, 1)[0] for array in (lse, grad_lse)] for start in starts]
        rows = (start + thread_index() // _LANES for start in starts)
        return [record(stats, task, row, pair, own) for row, pair, own in zip(rows, loaded, sums, strict=True)]

    def finish(
        stats: RowStats, marks: Marks, lse: StridedArray, grad_lse: StridedArray, task: Task, sums: Sums
    ) -> None:
        words = list(zip(*record_all(stats, lse, grad_lse, task, sums), strict=True))[: 1 + plan.stats.may_overflow]
        slabs, warps = [block.scratch("maxima")[index] for index in range(len(words))], plan.threads // WARP
        for slab, values in zip(slabs, words, strict=True):
            largest = over_lanes(larger, functools.reduce(larger, values), WARP // _LANES, _LANES)
            with when(lane_index() == 0):
                slab.moved(warp_index()).store_run(0, (largest,))
        sync_block()
        with when(warp_index() == 0):
            maxima = [over_lanes(larger, slab.moved(lane_index() % warps).read(0, 1)[0], warps) for slab in slabs]
            marks.store(block_index(), 0, (*maxima, 0.0, 0.0, 0.0)[:4], lane_index() == 0)

    def attention_prepare(
        grad_out: StridedArray,
        out: StridedArray,
        lse: StridedArray,
        grad_lse: StridedArray,  # with no columns, and so all zeros, if there is none
        stats: RowStats,
        marks: Marks,
        dq_sums: DqSums,
        scheduler: TileScheduler,
    ) -> None:
        block.enter()
        task = scheduler.only_task()
        if task.queries > 0:
            if plan.clears_sums:
                dq_sums.clear(task, plan.threads)
            sums = no_sums()
            for first in range(0, out.columns, step):
                sums = added(sums, grad_out, out, task, first)
            finish(stats, marks, lse, grad_lse, task, sums)
        else:
            marks.store(block_index(), 0, (0.0,) * 4, thread_index() == 0)

    arrays = dict.fromkeys(("grad_out", "out"), StridedArray.describe(StridedAccess(plan.dtype)))
    arrays |= dict.fromkeys(("lse", "grad_lse"), StridedArray.describe(StridedAccess(dtype)))
    others = {
        "stats": RowStats.describe(plan.stats),
        "marks": Marks(),
        "dq_sums": DqSums(),
        "scheduler": TileScheduler(),
    }
    return Kernel(attention_prepare, block.plan, {**arrays, **others})
