"""Lays a matrix's codes out for the tensor cores. A thread makes one word."""

from typing import Any

from nbkern import tile
from nbkern.kernels.packed.fields import Table, new_block, own_place, read_field
from nbkern.kernels.packed.plan import PackCodes
from nbkern.tile import convert, int32, minimum, select, uint32, when
from nbkern.tile.experimental import QUAD, Kernel, Scalar, as_kernel


def build(plan: PackCodes) -> Kernel:
    packing, format = plan.packing, plan.packing.format
    own_terms = [atom + step for atom in range(0, packing.chunk_terms, 8) for step in (0, 1)]

    def term_at(place: Scalar, sources: Any, terms: Scalar) -> Scalar:
        """Padding repeats a weight, so it is finite if that is."""
        return (
            select(sources[place] < 0, ~sources[place], sources[place])
            if packing.is_reordered
            else minimum(place, terms - 1)
        )

    def is_wrong(code: Scalar) -> Scalar:
        return code & 0x7F == 0x7F if format.name == "fp8" else code >> format.bits != 0

    def pack(source: Any, sources: Any, terms: Scalar, words: Any, faults: Any) -> None:
        row, column = own_place(words.shape[1])
        first, word = column // QUAD * packing.chunk_terms + column % QUAD * 2, convert(0, uint32)
        for own in own_terms:
            code = read_field(plan.source, source, row, term_at(first + own, sources, terms))
            word |= convert(code, uint32) << packing.code_place(own)[1]
            with when(is_wrong(code)):
                faults.atomic_max(0, 1)
        words[row, column] = word

    Source, Words, Faults = tile.Input(plan.source.dtype), tile.Output(uint32), tile.Output(int32, 1)

    @as_kernel(new_block())
    def pack_codes(source: Source, sources: Table, terms: int32, words: Words, faults: Faults) -> None:
        pack(source, sources, terms, words, faults)

    return pack_codes
