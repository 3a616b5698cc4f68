"""Gives each row and span its group's scale and zero point."""

from typing import Any

from nbkern import tile
from nbkern.kernels.packed.fields import Table, new_block, own_place, read_field
from nbkern.kernels.packed.plan import PackScales
from nbkern.tile import convert, float32
from nbkern.tile.experimental import Kernel, as_kernel


def build(plan: PackScales) -> Kernel:
    def pack(scales: Any, zeros: Any, groups: Any, stored: Any) -> None:
        row, span = own_place(groups.shape[0])
        line, along = plan.packing.scale_place(row, span)
        stored[line, along] = scales[row, groups[span]]
        if plan.zeros:
            stored[line, along + 1] = convert(read_field(plan.zeros, zeros, row, groups[span]), float32)

    Scales, Zeros = tile.Input(plan.source), tile.Input(plan.zeros.dtype if plan.zeros else plan.source)
    Stored = tile.Output(plan.packing.scale_dtype)

    @as_kernel(new_block())
    def pack_scales(scales: Scales, zeros: Zeros, groups: Table, stored: Stored) -> None:
        pack(scales, zeros, groups, stored)

    return pack_scales
