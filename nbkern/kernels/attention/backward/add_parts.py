"""Adds the parts of the shared tiles, always in the same order. A block writes one band of one tile's gradient."""

import operator
from dataclasses import replace

from nbkern.kernels.attention.backward.gradients import Gradients, scheduler_of
from nbkern.kernels.attention.backward.partials import Partials
from nbkern.kernels.attention.backward.plan import BAND, AddParts
from nbkern.kernels.attention.backward.schedule import Schedule
from nbkern.tile import Fragment, Wgmma, block_index, float32
from nbkern.tile.experimental import WARPGROUP, Divisor, Kernel, PlannedBlock, Scalar, unravel

_AT_ONCE = 3  # parts, whose loads are in flight together


def build(plan: AddParts) -> Kernel:
    block, layout = PlannedBlock(plan.block), Wgmma(plan.own, BAND, plan.warps // WARPGROUP).layout

    def added(
        sums: Fragment, partials: Partials, slot: Scalar, parts_left: Scalar, gradient: Scalar, band: Scalar
    ) -> Fragment:
        for terms in [partials.load(slot + at, gradient, band, layout, at < parts_left) for at in range(_AT_ONCE)]:
            sums = replace(sums, registers=tuple(map(operator.add, sums.registers, terms.registers)))
        return sums

    def zeros() -> Fragment:
        return Fragment.zeros(layout, float32)

    def attention_add_parts(partials: Partials, out: Gradients, schedule: Schedule, shape: tuple[Divisor, ...]) -> None:
        block.enter()
        band, gradient, shared = unravel(block_index(), shape)
        place = schedule.first_shared + shared
        tile = schedule.tile_at(place)
        if out.this_pass.is_needed & (tile.queries > 0):
            sums = zeros()
            for part in range(0, schedule.parts, _AT_ONCE):
                sums = added(sums, partials, schedule.slot(place, part), schedule.parts - part, gradient, band)
            out.write_one(tile, gradient, sums, band * BAND)

    parameters = {
        "partials": Partials(plan.own, plan.gradients),
        "out": Gradients.describe(plan),
        "schedule": Schedule(scheduler_of(plan)),
        "shape": (Divisor(),) * 2,
    }
    return Kernel(attention_add_parts, block.plan, parameters)
