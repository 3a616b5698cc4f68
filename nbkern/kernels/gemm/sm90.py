"""The Hopper GEMM: persistent blocks in which one thread feeds a ring by TMA and warpgroups multiply from it."""

from nbkern.kernels.gemm.block_scales import BlockScales
from nbkern.kernels.gemm.gathered import looked_up
from nbkern.kernels.gemm.parameters import hopper_parameters, multiplying
from nbkern.kernels.gemm.prologue import Prologue
from nbkern.kernels.gemm.results import Results
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.gemm import HopperGemm
from nbkern.tile import Wgmma
from nbkern.tile.experimental import GlobalTiles, Kernel, Partials, PlannedBlock, PlannedSchedule, Turns


def build(plan: HopperGemm) -> Kernel:
    block = PlannedBlock(plan.block)
    producer, consumer, ring = block.role("producer"), block.role("consumer"), block.pipeline("operands")
    turns = Turns(block.pipeline("turns") if plan.ping_pong else None)
    cores = Wgmma(plan.tiling.rows, plan.tiling.columns, plan.warpgroups, sum_dtype(plan.dtype))

    def gemm_sm90(
        a: GlobalTiles,
        b: GlobalTiles,
        scales: BlockScales,
        prologue: Prologue,
        mma: Wgmma,
        results: Results,
        partials: Partials,
        schedule: PlannedSchedule,
    ) -> None:
        block.enter(a, b, results.arrays)
        if producer.is_mine:
            producer.enter()
            if producer.is_leader or plan.producers_copy:
                for task in schedule:
                    rows, factors = looked_up(a, task), scales.looked_up(task)
                    for step in range(task.steps):
                        empty = ring.acquire()
                        empty.a.load(rows, task.batch, task.row, task.k(step))
                        empty.b.load(b, task.batch, task.k(step), task.column)
                        factors.load(empty, step)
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
                transform = prologue.start(task)
                turns.wait()
                product = mma.start(ring)
                for step in range(task.steps):
                    stage = ring.wait()
                    product = mma.issue(transform.of(stage.a, step), stage.b, product, release=stage)
                    previous = previous.write_piece()
                turns.pass_on()
                previous = previous.write_rest()
                sums = product.wait()
                if task.is_partial:
                    partials.write(sums, task.slot)
                else:
                    previous = results.hold(sums, task)
            previous.write_rest()
            results.close()

    parameters = hopper_parameters(plan, cores.layout) | multiplying(plan, cores, WARP * WARPGROUP)
    return Kernel(gemm_sm90, block.plan, parameters)
