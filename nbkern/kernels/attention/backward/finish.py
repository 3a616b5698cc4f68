"""Scales and rounds the sums of dq. A block takes a tile of queries, and each warp reads what its namesakes added."""

from nbkern.kernels.attention.backward.adder import DqSums
from nbkern.kernels.attention.backward.gradients import write_rows
from nbkern.kernels.attention.backward.passes import Pass, describe_pass
from nbkern.kernels.attention.backward.passes_plan import SumsPlan
from nbkern.kernels.attention.backward.plan import PIECE
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import Wgmma, float32, warp_index
from nbkern.tile.experimental import (
    WARP,
    BlockPlan,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
)


def build(plan: SumsPlan) -> Kernel:
    block, layout = PlannedBlock(BlockPlan.uniform(WARP * plan.warps, resident_blocks=4)), Wgmma(PIECE, PIECE, 1).layout

    def write(dq: StridedArray, task: Task, dq_sums: DqSums, scale: Scalar, this_pass: Pass) -> None:
        sums = dq_sums.strip(task, warp_index()).load(layout)
        write_rows(dq, task, sums, scale, this_pass, plan.vec, *dq_sums.corner(warp_index()))

    def attention_finish(
        dq: StridedArray, dq_sums: DqSums, scale: float, this_pass: Pass, scheduler: TileScheduler
    ) -> None:
        block.enter()
        if this_pass.is_needed:
            for task in scheduler:
                if task.queries > 0:
                    write(dq, task, dq_sums, scale, this_pass)

    arrays = {"dq": StridedArray.describe(StridedAccess(plan.dtype)), "dq_sums": DqSums(plan.rows)}
    others = {"scale": Parameter(float32), "this_pass": describe_pass(plan.may_overflow), "scheduler": TileScheduler()}
    return Kernel(attention_finish, block.plan, {**arrays, **others})
