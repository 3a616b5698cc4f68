"""The Hopper GEMM: persistent blocks in which one thread feeds a ring by TMA and warpgroups multiply from it."""

from typing import Any

from nbkern.compiler import Kernel
from nbkern.kernels.gemm.parameters import parameters
from nbkern.plan.gemm import HopperGemm
from nbkern.plan.tiles import TmaAccess
from nbkern.tile.block import Block
from nbkern.tile.schedule import Schedule
from nbkern.tile.strided import StridedArray
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.tma_writer import TmaWriter
from nbkern.tile.turns import Turns
from nbkern.tile.wgmma import Wgmma
from nbkern.tile.writer import DirectWriter, Partials


def build(plan: HopperGemm) -> Kernel:
    block = Block(plan.block)
    producer, consumer, ring = block.role("producer"), block.role("consumer"), block.pipeline("operands")
    turns = Turns(block.pipeline("turns") if plan.ping_pong else None)
    mma = Wgmma(plan.tiling.rows, plan.tiling.columns, plan.warpgroups)
    result: Any
    writer: Any
    if isinstance(plan.c, TmaAccess):
        result = GlobalTiles.describe(plan.c)
        writer = TmaWriter(mma.layout, block.scratch("result"), consumer.plan.warps, plan.defers_stores)
    else:
        result, writer = StridedArray.describe(plan.c), DirectWriter(by_runs=False)

    def gemm_sm90(a: GlobalTiles, b: GlobalTiles, c: Any, partials: Partials, schedule: Schedule) -> None:
        block.enter(a, b, c)
        if producer.is_mine:
            producer.enter()
            if producer.is_leader:
                for task in schedule:
                    for step in range(task.steps):
                        empty = ring.acquire()
                        empty.a.load(a, task.batch, task.row, task.k(step))
                        empty.b.load(b, task.batch, task.k(step), task.column)
                        empty.commit()
                ring.close()
        else:
            consumer.enter()
            previous = writer.hold_nothing(c)
            for task in schedule:
                if not turns.take():
                    ring.skip(task.steps)
                    continue
                turns.wait()
                product = mma.start(ring)
                for _ in range(task.steps):
                    stage = ring.wait()
                    product = mma.issue(stage.a, stage.b, product, release=stage)
                    previous = previous.write_piece()
                turns.pass_on()
                previous = previous.write_rest()
                sums = product.wait()
                if task.is_partial:
                    partials.write(sums, task.slot)
                else:
                    previous = writer.hold(sums, c, task)
            previous.write_rest()
            writer.close()

    a, b = GlobalTiles.describe(plan.a), GlobalTiles.describe(plan.b)
    return Kernel(gemm_sm90, block.plan, parameters(plan, a=a, b=b, c=result))
