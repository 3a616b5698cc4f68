"""With sinks, the lse of a query with no key is finite. This marks its row stats as having none, if it holds NaN."""

import math

from nbkern.kernels.attention.backward.passes_plan import Screen
from nbkern.kernels.attention.backward.row_stats import LSE, MINUS_MEAN, RowStats
from nbkern.kernels.attention.backward.screening import Pairs, is_finite, is_used
from nbkern.kernels.attention.heads import PerHead
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import convert, device_function, thread_index
from nbkern.tile.experimental import Kernel, Parameter, PlannedBlock, Scalar, StridedAccess, StridedArray

_ROUNDING = 2.0**-20  # of an lse that is the sink's alone


@device_function
def _has_key(pairs: Pairs, task: Task, query: int) -> bool:
    low, high = task.window_of(query)
    for key in range(low, high):  # noqa: SIM110
        if is_used(pairs, task, query, key):
            return True
    return False


def build(plan: Screen) -> Kernel:
    block, dtype = PlannedBlock(plan.block), plan.sum_dtype

    def own(column: StridedArray, task: Task) -> Scalar:
        return column[(task.head, *task.batch)].load(task.first_query + thread_index(), 0)

    def is_all_sink(lse: StridedArray, sinks: PerHead, task: Task) -> Scalar:
        sink = sinks.of(task.head, dtype)
        return own(lse, task) - sink < _ROUNDING * (1 + abs(sink))

    def attention_screen_queries(
        pairs: Pairs,
        lse: StridedArray,
        grad_lse: StridedArray,
        sinks: PerHead,
        stats: RowStats,
        kept_share: Scalar,
        scheduler: TileScheduler,
    ) -> None:
        block.enter()
        task, row = scheduler.only_task(), thread_index()
        if row < task.queries and is_all_sink(lse, sinks, task):
            is_clean = abs(stats.load(task, row, MINUS_MEAN, True)) < math.inf and is_finite(pairs.query(task, row))
            if not (is_clean or _has_key(pairs, task, row)):
                stats.store(task, row, LSE, convert(math.inf, dtype), True)
                stats.store(task, row, MINUS_MEAN, own(grad_lse, task) * kept_share, True)

    assert plan.sinks and plan.stats
    columns = dict.fromkeys(("lse", "grad_lse"), StridedArray.describe(StridedAccess(dtype)))
    others = {"sinks": PerHead(plan.sinks), "stats": RowStats.describe(plan.stats), "kept_share": Parameter(dtype)}
    parameters = {"pairs": Pairs.describe(plan), **columns, **others, "scheduler": TileScheduler()}
    return Kernel(attention_screen_queries, block.plan, parameters)
