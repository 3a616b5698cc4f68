"""The GEMM for Ampere and later: all warps fill a ring with cp.async, and multiply from it with mma.sync."""

from nbkern.kernels.gemm.mma.block_scales import BlockScales
from nbkern.kernels.gemm.mma.promotion import promoting
from nbkern.kernels.gemm.operands import loader_of, source_for
from nbkern.kernels.gemm.parameters import step_parameters, strided_parameters
from nbkern.kernels.gemm.plan.sm80 import AmpereGemm
from nbkern.kernels.gemm.prologue import Prologue
from nbkern.kernels.gemm.repair import Repair, repaired
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.gemm.rewrite import Rewrite
from nbkern.tile.experimental import Kernel, Partials, PlannedBlock, PlannedSchedule, StridedArray, Task


def build(plan: AmpereGemm) -> Kernel:
    block = PlannedBlock(plan.block)
    ring = block.pipeline("operands")
    mma = loader_of(plan.a).warp_mma(plan.tiling.rows, plan.tiling.columns, plan.dtype, *plan.warps, plan.b.dtype)

    def fetch(a: StridedArray, b: StridedArray, prologue: Prologue, task: Task, step: int) -> None:
        empty = ring.acquire(needed=step < task.steps)
        empty.a.load(a, task.batch, task.row, task.k(step))
        empty.b.load(b, task.batch, task.k(step), task.column)
        prologue.load(empty, task, step)
        empty.commit()

    def gemm_sm80(
        a: StridedArray,
        b: StridedArray,
        scales: BlockScales | None,
        prologue: Prologue,
        rewrite: Rewrite,
        repair: Repair | None,
        results: Results,
        partials: Partials,
        schedule: PlannedSchedule,
    ) -> None:
        block.enter()
        for task in schedule:
            ring.restart()
            rows, columns = source_for(a, task), source_for(b, task)
            results.expect(task)
            on_a, on_b, multiplier = prologue.start(task), rewrite.start(task), promoting(mma, scales, task)
            for step in range(ring.lookahead):
                fetch(rows, columns, prologue, task, step)
            product = multiplier.start(ring)
            for step in range(task.steps):
                stage = ring.wait()
                product = multiplier.issue(on_a.of(stage, step), on_b.of(stage.b, step), product, release=stage)
                fetch(rows, columns, prologue, task, step + ring.lookahead)
            sums = repaired(product.wait(), repair, task)
            if task.is_partial:
                partials.write(sums, task.slot)
            else:
                results.write(sums, task)

    return Kernel(gemm_sm80, block.plan, strided_parameters(plan) | step_parameters(plan, mma.layout))
