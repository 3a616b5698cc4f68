"""Gives some columns of a packed matrix, as weights or as codes."""

from typing import Any

from nbkern import tile
from nbkern.kernels.decoding import Scaling, weight_of
from nbkern.kernels.packed.fields import Table, new_block, own_place
from nbkern.kernels.packed.plan import Unpack
from nbkern.tile import convert, int32, uint8, uint32
from nbkern.tile.experimental import Kernel, Scalar, as_kernel


def build(plan: Unpack) -> Kernel:
    packing = plan.packing

    def element(words: Any, scales: Any, row: Scalar, place: Scalar) -> Scalar:
        (word, shift), (line, along) = packing.code_place(place), packing.scale_place(row, place // packing.span)
        code = words[row, word] >> convert(shift, uint32) & (1 << packing.format.bits) - 1
        if plan.dtype == uint8:
            return code
        return weight_of(packing.format, code, Scaling.read(packing, lambda entry: scales[line, along + entry]))

    def place_of(term: Scalar, places: Any) -> Scalar:
        return places[term] if packing.is_reordered else term

    Words, Scales, Result = tile.Input(uint32), tile.Input(packing.scale_dtype), tile.Output(plan.dtype)

    @as_kernel(new_block())
    def unpack(words: Words, scales: Scales, places: Table, first: int32, out: Result) -> None:
        row, column = own_place(out.shape[1])
        out[row, column] = element(words, scales, row, place_of(first + column, places))

    return unpack
