"""Scales and rounds the sums of dq. A block takes a tile of queries, and each warp reads what its namesakes added."""

from nbkern.kernels.attention.backward.adder import load_sums
from nbkern.kernels.attention.backward.gradients import write_rows
from nbkern.kernels.attention.backward.passes import Pass, describe_pass
from nbkern.kernels.attention.backward.plan import PIECE, SumsPlan
from nbkern.kernels.attention.backward.row_stats import DqSums
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import Wgmma, float32, warp_index
from nbkern.tile.experimental import (
    WARP,
    WARPGROUP,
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

    def write(dq: StridedArray, task: Task, address: Scalar, scale: Scalar, this_pass: Pass) -> None:
        start = warp_index() // WARPGROUP * PIECE
        corner = (start, 0) if plan.rows > PIECE else (0, start)
        write_rows(dq, task, load_sums(layout, address), scale, this_pass, plan.vec, *corner)

    def attention_finish(
        dq: StridedArray, dq_sums: DqSums, scale: float, this_pass: Pass, scheduler: TileScheduler
    ) -> None:
        block.enter()
        if this_pass.is_needed:
            for task in scheduler:
                if task.queries > 0:
                    write(dq, task, dq_sums.of(task), scale, this_pass)

    arrays = {"dq": StridedArray.describe(StridedAccess(plan.dtype)), "dq_sums": DqSums()}
    others = {"scale": Parameter(float32), "this_pass": describe_pass(plan.may_overflow), "scheduler": TileScheduler()}
    return Kernel(attention_finish, block.plan, {**arrays, **others})
