"""Gives some columns of a packed matrix, as weights or as codes."""

from typing import Any

from nbkern import tile
from nbkern.kernels.decoding import code_at, weight_at
from nbkern.kernels.packed.fields import Table, new_block, own_place
from nbkern.kernels.packed.plan import Unpack
from nbkern.tile import int32, uint32
from nbkern.tile.experimental import Kernel, Scalar, as_kernel


def build(plan: Unpack) -> Kernel:
    packing = plan.packing

    def element(words: Any, scales: Any, row: Scalar, place: Scalar) -> Scalar:
        read = weight_at if plan.dtype.kind == "float" else code_at
        return read(packing, lambda *at: words[at], lambda *at: scales[at], row, place)

    def place_of(term: Scalar, places: Any) -> Scalar:
        return places[term] if packing.is_reordered else term

    Words, Scales, Result = tile.Input(uint32), tile.Input(packing.scale_dtype), tile.Output(plan.dtype)

    @as_kernel(new_block())
    def unpack(words: Words, scales: Scales, places: Table, first: int32, out: Result) -> None:
        row, column = own_place(out.shape[1])
        out[row, column] = element(words, scales, row, place_of(first + column, places))

    return unpack
