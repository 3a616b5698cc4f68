"""The GEMM for Ampere and later: all warps fill a ring with cp.async, and multiply from it with mma.sync."""

from nbkern.compiler import Kernel
from nbkern.kernels.gemm.parameters import block_scales, strided_parameters
from nbkern.plan.gemm import AmpereGemm
from nbkern.tile.block import Block
from nbkern.tile.mma import WarpMma
from nbkern.tile.prologue import Prologue
from nbkern.tile.promotion import BlockScales
from nbkern.tile.results import Results
from nbkern.tile.schedule import Schedule, Task
from nbkern.tile.strided import StridedArray
from nbkern.tile.writer import Partials


def build(plan: AmpereGemm) -> Kernel:
    block = Block(plan.block)
    ring = block.pipeline("operands")
    mma = WarpMma(plan.tiling.rows, plan.tiling.columns, plan.dtype, *plan.warps, plan.b_dtype)

    def fetch(a: StridedArray, b: StridedArray, task: Task, step: int) -> None:
        empty = ring.acquire(needed=step < task.steps)
        empty.a.load(a, task.batch, task.row, task.k(step))
        empty.b.load(b, task.batch, task.k(step), task.column)
        empty.commit()

    def gemm_sm80(
        a: StridedArray,
        b: StridedArray,
        scales: BlockScales,
        prologue: Prologue,
        results: Results,
        partials: Partials,
        schedule: Schedule,
    ) -> None:
        block.enter()
        for task in schedule:
            ring.restart()
            results.expect(task)
            transform, multiplier = prologue.start(task), scales.around(mma, task)
            for step in range(ring.lookahead):
                fetch(a, b, task, step)
            product = multiplier.start(ring)
            for step in range(task.steps):
                stage = ring.wait()
                product = multiplier.issue(transform.of(stage.a, step), stage.b, product, release=stage)
                fetch(a, b, task, step + ring.lookahead)
            sums = product.wait()
            if task.is_partial:
                partials.write(sums, task.slot)
            else:
                results.write(sums, task)

    prologue = Prologue.describe(plan.prologue, mma.layout, plan.dtype)
    return Kernel(
        gemm_sm80, block.plan, strided_parameters(plan) | {"scales": block_scales(plan), "prologue": prologue}
    )
