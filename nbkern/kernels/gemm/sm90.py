"""The Hopper GEMM: persistent blocks in which one thread feeds a ring by TMA and warpgroups multiply from it."""

from nbkern.compiler import Kernel, Parameter
from nbkern.plan.dtypes import int32
from nbkern.plan.gemm import HopperGemm
from nbkern.tile.block import Block
from nbkern.tile.schedule import Schedule
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.wgmma import Wgmma
from nbkern.tile.writer import TileWriter


def build(plan: HopperGemm) -> Kernel:
    block = Block(plan.block)
    producer, consumer, ring = block.role("producer"), block.role("consumer"), block.pipeline("operands")
    mma = Wgmma(plan.tiling.rows, plan.tiling.columns, plan.warpgroups)
    writer = TileWriter(mma.layout, block.scratch("result"), consumer.plan.warps, plan.defers_stores)

    def gemm_sm90(a: GlobalTiles, b: GlobalTiles, c: GlobalTiles, schedule: Schedule, steps: int) -> None:
        block.enter(a, b, c)
        if producer.is_mine:
            producer.enter()
            if producer.is_leader:
                for tile in schedule:
                    for step in range(steps):
                        empty = ring.acquire()
                        empty.a.load(a, tile.batch, tile.row, step * plan.depth)
                        empty.b.load(b, tile.batch, step * plan.depth, tile.column)
                        empty.commit()
                ring.close()
        else:
            consumer.enter()
            previous = writer.hold_nothing(c)
            for tile in schedule:
                product = mma.start(ring)
                for _ in range(steps):
                    stage = ring.wait()
                    product = mma.issue(stage.a, stage.b, product, release=stage)
                    previous = previous.write_piece()
                previous.write_rest()
                previous = writer.hold(product.wait(), c, tile)
            previous.write_rest()
            writer.close()

    arrays = {"a": GlobalTiles(plan.a), "b": GlobalTiles(plan.b), "c": GlobalTiles(plan.c)}
    return Kernel(gemm_sm90, block.plan, {**arrays, "schedule": Schedule(plan.tiling), "steps": Parameter(int32)})
