"""Between float16's two passes, if the first overflowed: makes the weights so small that the second cannot."""

from nbkern.kernels.attention.backward.adder import DqSums
from nbkern.kernels.attention.backward.passes_plan import Shrink
from nbkern.kernels.attention.backward.row_stats import (
    GRADIENT_BOUND,
    HAS_OVERFLOWED,
    LSE,
    SHRUNK_BY,
    Marks,
    RowStats,
)
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.kernels.reductions import larger
from nbkern.tile import block_index, convert, float32, int32, lane_index, maximum, thread_index
from nbkern.tile.experimental import WARP, BlockPlan, Kernel, PlannedBlock, Scalar, over_lanes, reinterpret

_FRACTION_BITS, _BIAS = 23, 127  # of float32
_SAFE_EXPONENT = 14  # float16 holds twice any number that has it


def build(plan: Shrink) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.threads, resident_blocks=2))

    def halvings_for(bound: Scalar) -> Scalar:
        exponent = (reinterpret(over_lanes(larger, bound), int32) >> _FRACTION_BITS) - _BIAS
        return maximum(exponent - _SAFE_EXPONENT, 0)

    def announce(marks: Marks, halvings: Scalar) -> None:
        factor = reinterpret(halvings + _BIAS << _FRACTION_BITS, float32)
        marks.store(0, SHRUNK_BY, (factor,), (block_index() == 0) & (thread_index() == 0))

    def restart(stats: RowStats, dq_sums: DqSums, task: Task, halvings: Scalar) -> None:
        row = thread_index()
        lse = stats.load(task, row, LSE, row < task.queries)
        stats.store(task, row, LSE, lse + convert(halvings, float32), row < task.queries)
        if plan.clears_sums:
            dq_sums.clear(task, plan.threads)

    def attention_shrink(stats: RowStats, marks: Marks, dq_sums: DqSums, scheduler: TileScheduler) -> None:
        block.enter()
        if marks.load(0, HAS_OVERFLOWED) != 0:
            bound = convert(0, float32)
            for first in range(0, scheduler.units, WARP):
                unit = first + lane_index()
                bound = larger(bound, marks.load(unit, GRADIENT_BOUND, unit < scheduler.units))
            halvings = halvings_for(bound)
            announce(marks, halvings)
            for task in scheduler:
                if task.queries > 0:
                    restart(stats, dq_sums, task, halvings)

    parameters = {
        "stats": RowStats.describe(plan.stats),
        "marks": Marks(),
        "dq_sums": DqSums(plan.stats.rows),
        "scheduler": TileScheduler(),
    }
    return Kernel(attention_shrink, block.plan, parameters)
