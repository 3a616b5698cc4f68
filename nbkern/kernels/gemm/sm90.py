"""The Hopper GEMM: persistent blocks in which one thread feeds a ring by TMA and warpgroups multiply from it."""

from nbkern.kernels.gemm.head_start import take_head_start
from nbkern.kernels.gemm.mma.block_scales import BlockScales
from nbkern.kernels.gemm.mma.late_promotion import hopper_promoting
from nbkern.kernels.gemm.mma.slicing import bring_slices
from nbkern.kernels.gemm.mma.staged_scales import StagedScales, bring_scales
from nbkern.kernels.gemm.operands import loader_of, source_for
from nbkern.kernels.gemm.parameters import hopper_parameters, step_parameters
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.gemm.prologue import Prologue
from nbkern.kernels.gemm.repair import Repair, repaired
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.gemm.rewrite import Rewrite
from nbkern.tile.experimental import GlobalTiles, Kernel, Partials, PlannedBlock, PlannedSchedule, Turns


def build(plan: HopperGemm) -> Kernel:
    block = PlannedBlock(plan.block)
    producer, consumer, ring = block.role("producer"), block.role("consumer"), block.pipeline("operands")
    turns, copies_together = Turns(block.pipeline("turns") if plan.ping_pong else None), plan.copying_warps > 0
    mma = loader_of(plan.a).hopper_mma(plan)

    def gemm_sm90(
        a: GlobalTiles,
        b: GlobalTiles,
        scales: StagedScales | BlockScales | None,
        prologue: Prologue,
        rewrite: Rewrite,
        repair: Repair | None,
        results: Results,
        partials: Partials,
        schedule: PlannedSchedule,
    ) -> None:
        if producer.is_leader:
            take_head_start(a, b, schedule)
        block.enter(a, b, prologue.arrays, results.arrays, reads_at_once=not prologue.starts_early)
        if prologue.starts_early:
            block.admit_next()
        if producer.is_mine:
            producer.enter()
            bring_scales(scales, schedule)
            if bring_slices(mma, schedule) and (producer.is_leader or copies_together):
                for task in schedule:
                    rows, columns = source_for(a, task), source_for(b, task)
                    for step in range(task.steps):
                        empty = ring.acquire()
                        empty.a.load(rows, task.batch, task.row, task.k(step))
                        empty.b.load(columns, task.batch, task.k(step), task.column)
                        prologue.load(empty, task, step)
                        empty.commit()
                        results.load_operands(task, step)
                ring.close()
        else:
            consumer.enter()
            previous = results.hold_nothing()
            for task in schedule:
                if not turns.take():
                    ring.skip(task.steps)
                    results.skip()
                    continue
                results.expect(task)
                on_a, on_b, multiplier = prologue.start(task), rewrite.start(task), hopper_promoting(mma, scales, task)
                turns.wait()
                product = results.start(multiplier.start(ring))
                for step in range(task.steps):
                    stage = ring.wait()
                    product = multiplier.issue(on_a.of(stage, step), on_b.of(stage.b, step), product, release=stage)
                    previous = previous.write_piece()
                turns.pass_on()
                previous = previous.write_rest()
                sums = repaired(product.wait(), repair, task)
                if task.is_partial:
                    partials.write(sums, task.slot)
                else:
                    previous = results.hold(sums, task)
            previous.write_rest()
            results.close()
            if prologue.starts_early:
                block.wait_for_previous()

    return Kernel(gemm_sm90, block.plan, hopper_parameters(plan, mma.layout) | step_parameters(plan, mma.layout))
