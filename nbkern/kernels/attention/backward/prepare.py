"""Writes the row stats and any mark of a tile of queries, and clears its sums of dq. Eight lanes share a query."""

import functools
import math

from nbkern.kernels.attention.arithmetic import LOG2_E
from nbkern.kernels.attention.backward.adder import DqSums
from nbkern.kernels.attention.backward.passes_plan import Prepare
from nbkern.kernels.attention.backward.plan import COARSE_LSE
from nbkern.kernels.attention.backward.row_stats import (
    GRADIENT_BOUND,
    LSE,
    MINUS_MEAN,
    REFERENCE,
    Marks,
    RowStats,
)
from nbkern.kernels.attention.backward.totals import Operands, build_totals
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.kernels.reductions import larger
from nbkern.tile import block_index, convert, float32, lane_index, select, sync_block, thread_index, warp_index, when
from nbkern.tile.experimental import (
    WARP,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    any_lane,
    over_lanes,
    sum_over_lanes,
)

_LANES = 8
_LARGEST_VALUE = 65504.0  # of float16

Pair = tuple[Scalar, Scalar]
Given = tuple[tuple[Scalar, ...], ...]  # for each of a thread's queries, its lse and grad_lse
Sums = tuple[Pair, ...]  # for each of a thread's queries, its part of grad_out * out and of abs(grad_out)


def build(plan: Prepare) -> Kernel:
    block = PlannedBlock(plan.block)
    starts, dtype = range(0, plan.stats.rows, plan.threads // _LANES), plan.stats.dtype
    step = _LANES * plan.vec
    operands, total = build_totals(plan.totals, block) if plan.totals else (None, None)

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

    def record(
        stats: RowStats, share: Scalar | None, task: Task, row: Scalar, given: tuple[Scalar, ...], sums: Pair
    ) -> Pair:
        """Gives 1 if the lse is coarse, and a bound on the scores' gradient."""
        lse, grad_lse = given
        has_keys, is_writer = (row < task.queries) & (lse != -math.inf), thread_index() % _LANES == 0
        minus_mean = select(has_keys, grad_lse - sum_over_lanes(sums[0], _LANES), 0.0)
        if share is not None:
            minus_mean *= share
        stats.store(task, row, MINUS_MEAN, minus_mean, is_writer)
        reference = bound = convert(0, dtype)
        if plan.stats.has_references:
            reference = select((abs(lse) > COARSE_LSE) & (abs(lse) < math.inf), lse, 0.0)
            stats.store(task, row, REFERENCE, reference, is_writer)
        stats.store(task, row, LSE, select(has_keys, (lse - reference) * LOG2_E + stats.headroom, math.inf), is_writer)
        if plan.stats.may_overflow:
            bound = sum_over_lanes(sums[1], _LANES) * _LARGEST_VALUE + abs(minus_mean)
        return convert(reference != 0, float32), convert(select(has_keys & (bound < math.inf), bound, 0.0), float32)

    def load_given(lse: StridedArray, grad_lse: StridedArray, task: Task) -> Given:
        return tuple(tuple(vector_of(array, task, start, 0, 1)[0] for array in (lse, grad_lse)) for start in starts)

    def largest_of_warps(values: tuple[Scalar, ...], index: int) -> Scalar:
        """Each lane gets one warp's."""
        slab = block.scratch("maxima")[index]
        largest = over_lanes(larger, functools.reduce(larger, values), WARP // _LANES, _LANES)
        with when(lane_index() == 0):
            slab.moved(warp_index()).store_run(0, (largest,))
        sync_block()
        return slab.moved(lane_index() % plan.warps).read(0, 1)[0]

    def finish(stats: RowStats, share: Scalar | None, marks: Marks, given: Given, task: Task, sums: Sums) -> Scalar:
        """Gives whether any lse is coarse."""
        rows = (start + thread_index() // _LANES for start in starts)
        are_coarse, bounds = zip(
            *(record(stats, share, task, *own) for own in zip(rows, given, sums, strict=True)), strict=True
        )
        if plan.stats.may_overflow:
            mark(marks, over_lanes(larger, largest_of_warps(bounds, 0), plan.warps))
        return plan.stats.has_references and any_lane(largest_of_warps(are_coarse, 1) != 0)

    def mark(marks: Marks, bound: Scalar) -> None:
        if plan.stats.may_overflow:
            marks.store(block_index(), GRADIENT_BOUND, (bound, 0.0, 0.0, 0.0), thread_index() == 0)

    def settle_references(stats: RowStats, totals: Operands | None, task: Task) -> None:
        if total:
            total(totals, stats, task)
            sync_block()
        if plan.stats.has_references:
            stats.flag_references(task, thread_index() == 0)

    def attention_prepare(
        grad_out: StridedArray,
        out: StridedArray,
        lse: StridedArray,
        grad_lse: StridedArray,  # with no columns, and so all zeros, if there is none
        stats: RowStats,
        marks: Marks,
        dq_sums: DqSums,
        totals: Operands | None,
        scheduler: TileScheduler,
        kept_share: Scalar | None,  # of the weights, by dropout
    ) -> None:
        block.enter()
        task = scheduler.only_task()
        if task.queries > 0:
            if plan.clears_sums:
                dq_sums.clear(task, plan.threads)
            sums, given = no_sums(), load_given(lse, grad_lse, task)  # early, to wait for memory only once
            for first in range(0, out.columns, step):
                sums = added(sums, grad_out, out, task, first)
            if finish(stats, kept_share, marks, given, task, sums):
                settle_references(stats, totals, task)
        else:
            mark(marks, 0.0)

    arrays = dict.fromkeys(("grad_out", "out"), StridedArray.describe(StridedAccess(plan.dtype)))
    arrays |= dict.fromkeys(("lse", "grad_lse"), StridedArray.describe(StridedAccess(dtype)))
    others = {
        "stats": RowStats.describe(plan.stats),
        "marks": Marks(),
        "dq_sums": DqSums(plan.stats.rows),
        "totals": operands,
        "scheduler": TileScheduler(),
        "kept_share": Parameter(dtype) if plan.has_dropout else None,
    }
    return Kernel(attention_prepare, block.plan, {**arrays, **others})
