"""Gives each row and group the scale and the zero point of its first span."""

from nbkern import tile
from nbkern.kernels.packed.fields import Table, new_block, own_place
from nbkern.plan.packing import Packing
from nbkern.tile.experimental import Kernel, as_kernel


def build(packing: Packing) -> Kernel:
    Stored, Scales, Zeros = tile.Input(packing.scale_dtype), tile.Output(packing.scale_dtype), tile.Output(tile.uint8)

    @as_kernel(new_block())
    def unpack_scales(stored: Stored, spans: Table, scales: Scales, zeros: Zeros) -> None:
        row, group = own_place(spans.shape[0])
        line, along = packing.scale_place(row, spans[group])
        scales[row, group] = stored[line, along]
        zeros[row, group] = stored[line, along + 1]  # there is no such row if it has none

    return unpack_scales
