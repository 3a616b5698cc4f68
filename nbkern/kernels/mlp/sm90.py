"""Linear, activation, linear on Hopper, with the hidden values in registers.

Each consumer warpgroup has 64 rows of x, and walks along the hidden width. It starts the next step's first product and
the present step's second, and activates the one while the other runs. The weights stay in their rings if they fit.
"""

from nbkern.kernels.mlp.layers import Hidden, Output, element_function
from nbkern.kernels.mlp.narrowing import Narrowed
from nbkern.kernels.mlp.plan import ROWS, STEP, HopperMlp
from nbkern.tile import Wgmma, device_function, warp_index
from nbkern.tile.experimental import (
    BATCH_AXES,
    WARPGROUP,
    GlobalTiles,
    Kernel,
    Pipeline,
    Place,
    PlannedBlock,
    PlannedSchedule,
    ReusedRing,
    Scalar,
    TmaWriter,
    elect_one,
)

_NO_BATCH = (0,) * BATCH_AXES  # with batch axes, ptxas runs out of uniform registers and spills


def _load(ring: Pipeline, source: GlobalTiles, row: Scalar, column: Scalar) -> None:
    empty = ring.acquire()
    empty.tile.load(source, _NO_BATCH, row, column)
    empty.commit()


def build(plan: HopperMlp) -> Kernel:
    block, warpgroups, prefetches = PlannedBlock(plan.block), plan.warpgroups, plan.x_stages == 1
    producer, consumer = block.role("producer"), block.role("consumer")
    inputs, ring0, ring1 = map(block.pipeline, ("x", "weight0", "weight1"))
    weights0, weights1 = ReusedRing(ring0), ReusedRing(ring1)
    first, second = Wgmma(ROWS, STEP, 1), Wgmma(ROWS, plan.outputs, 1)

    @device_function
    def load_inputs(x: GlobalTiles, schedule: PlannedSchedule) -> None:
        for task in schedule:
            if prefetches:  # the only stage is in use until the last step of the task before
                for warpgroup in range(warpgroups):
                    x.prefetch_tile(_NO_BATCH, task.row + warpgroup * ROWS, 0)
            for warpgroup in range(warpgroups):
                _load(inputs, x, task.row + warpgroup * ROWS, 0)

    @device_function
    def load_weights(weight0: GlobalTiles, weight1: GlobalTiles, schedule: PlannedSchedule) -> None:
        for task in schedule:
            _load(ring0, weight0, 0, 0)
            for step in range(1, task.steps):  # in the order in which the stages come free
                _load(ring0, weight0, step * STEP, 0)
                _load(ring1, weight1, 0, (step - 1) * STEP)
            _load(ring1, weight1, 0, (task.steps - 1) * STEP)
            if weights0.keeps(task.steps):
                break

    def mlp_sm90(
        x: GlobalTiles,
        weight0: GlobalTiles,
        weight1: GlobalTiles,
        hidden: Hidden,
        out: Output,
        schedule: PlannedSchedule,
    ) -> None:
        block.enter(x, weight0, weight1, out.target)
        if producer.is_mine:
            producer.enter()
            if producer.is_leader:
                load_inputs(x, schedule)
            elif elect_one() & (warp_index() == producer.first_warp + 1):  # so neither waits for the other's ring
                load_weights(weight0, weight1, schedule)
        else:
            consumer.enter()
            warpgroup, steps = warp_index() // WARPGROUP, schedule.steps
            inputs.skip(warpgroup)
            for task in schedule:
                place = Place(_NO_BATCH, task.row + warpgroup * ROWS, 0)
                out.expect(place, plan.outputs)
                rows, stage0, start = inputs.wait(), weights0.wait(0, steps), Narrowed.start(second, plan.dtype)
                values = hidden.activated(first.issue(rows.tile, stage0.tile.T, release=stage0).wait(), place, 0)
                latest = start.followed_by(values, start.sums, hidden.width)
                for step in range(1, steps):
                    stage0 = weights0.wait(step, steps)
                    making = first.issue(rows.tile, stage0.tile.T, release=stage0)
                    stage1 = weights1.wait(step - 1, steps)
                    summing = second.issue(latest.values, stage1.tile.T, onto=latest.sums, release=stage1)
                    values = hidden.activated(making.wait(leaving=summing), place, step)
                    latest = latest.followed_by(values, summing.wait(after=values), hidden.width - step * STEP)
                rows.release_unfenced()
                inputs.skip(warpgroups - 1)
                rounded, stage1 = hidden.cleared(latest.values, steps - 1), weights1.wait(steps - 1, steps)
                summing = second.issue(rounded, stage1.tile.T, onto=latest.sums, release=stage1)
                out.write(latest.unscaled(summing.wait()), place)
            out.writer.close()

    arrays = {name: GlobalTiles.describe(access) for name, access in plan.accesses.items()}
    writer = TmaWriter(first.layout, block.scratch("result"), consumer.plan.warps, defers=False)
    out = Output(element_function(plan.epilogue), writer, arrays.pop("result"))
    hidden, schedule = Hidden(element_function(plan.activation)), PlannedSchedule(plan.tiling)
    return Kernel(mlp_sm90, block.plan, {**arrays, "hidden": hidden, "out": out, "schedule": schedule})
