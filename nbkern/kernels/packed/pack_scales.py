"""Gives each row and span its group's scale and zero point."""

from typing import Any

from nbkern import tile
from nbkern.kernels.packed.fields import Table, new_block, own_place, read_field
from nbkern.kernels.packed.plan import PackScales
from nbkern.tile import convert, float32, int32, when
from nbkern.tile.experimental import Kernel, as_kernel


def build(plan: PackScales) -> Kernel:
    def pack(scales: Any, zeros: Any, groups: Any, stored: Any, faults: Any) -> None:
        row, span = own_place(groups.shape[0])
        line, along = plan.packing.scale_place(row, span)
        stored[line, along] = scale = scales[row, groups[span]]
        with when(~(abs(convert(scale, float32)) <= plan.packing.format.largest_scale)):
            faults.atomic_max(0, 1)
        if plan.zeros:
            stored[line, along + 1] = convert(read_field(plan.zeros, zeros, row, groups[span]), float32)

    Scales, Zeros = tile.Input(plan.source), tile.Input(plan.zeros.dtype if plan.zeros else plan.source)
    Stored, Faults = tile.Output(plan.packing.scale_dtype), tile.Output(int32, 1)

    @as_kernel(new_block())
    def pack_scales(scales: Scales, zeros: Zeros, groups: Table, stored: Stored, faults: Faults) -> None:
        pack(scales, zeros, groups, stored, faults)

    return pack_scales
