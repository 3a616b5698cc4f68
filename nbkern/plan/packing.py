"""How a packed weight lies in memory. It is private, and never saved.

Each matrix has its codes, then its scales, and then, if its terms are reordered, two tables of their places.
In a 2:4 sparse one, the values that it keeps stand for the codes, and their metadata for the scales.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import DType, int32, uint16, uint32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.tiles import CHUNK
from nbkern.plan.view import View

SPANS = 128, 64, 32  # terms that share a stored scale. A longer group has its scale once for each span
SCALE_ROWS = 8  # whose scales lie in one line, span by span
SPARSE = "2:4"
FIRST_TWO = 0x44444444  # as metadata. That is stored as its difference from this, so the zeros beyond an edge are valid


class Format(NamedTuple):
    name: str
    bits: int
    largest: float  # of a symmetric weight, before its scale
    exponent_bits: int = 0  # none in an integer

    @property
    def middle(self) -> int:
        """The zero point of a symmetric weight."""
        return 0 if self.exponent_bits else 1 << self.bits - 1

    @property
    def largest_scale(self) -> float:
        """Of those that are floats. Decoding needs a little room, and a quantized float32 weight has none larger."""
        return 1.5 * 2.0 ** (129 - self.bits)


FORMATS = {
    it.name: it
    for it in (Format("int4", 4, 7), Format("int8", 8, 127), Format("fp8", 8, 448, 4), Format("mxfp4", 4, 6, 2))
}


@dataclass(frozen=True, repr=False, kw_only=True)
class Packing(DType):
    """The element type in a packed weight's layout, where K has a stride of 0."""

    format: Format
    span: int
    scale_dtype: DType  # uint8 holds a biased exponent
    has_zeros: bool  # each follows its scale, in the same type
    is_reordered: bool
    kept: DType | None = None  # the type of a sparse weight's values

    @classmethod
    def of(cls, format: Format, span: int, scale_dtype: DType, has_zeros: bool, is_reordered: bool) -> Packing:
        name = f"{format.name} with a {scale_dtype} scale{' and zero' * has_zeros} for {span} terms"
        kind: dict[str, Any] = {"scale_dtype": scale_dtype, "has_zeros": has_zeros, "is_reordered": is_reordered}
        return cls(name + ", reordered" * is_reordered, 8, "uint", format=format, span=span, **kind)

    @classmethod
    def sparse(cls, kept: DType) -> Packing:
        """A span is what a lane gives of one row to a sparse product, with a bit for each term."""
        entry, format = uint16 if kept.bits == 16 else uint32, Format(SPARSE, kept.bits // 2, 0)
        return replace(cls.of(format, entry.bits, entry, False, False), name=f"{SPARSE} {kept}", kept=kept)

    @property
    def chunk_terms(self) -> int:
        return 8 * CHUNK // self.format.bits

    @property
    def entries(self) -> int:
        """Of one row and span."""
        return 1 + self.has_zeros

    def code_place(self, term: Any) -> tuple[Any, Any]:
        """Its word in the row, and its shift there.

        Each lane of a quad gets one word of a chunk from ldmatrix. That holds the lane's own terms of a product's
        `a`, with neighbours in its two halves, so one shift and one mask give a pair.
        """
        chunk, own = term // self.chunk_terms, term % self.chunk_terms
        return 4 * chunk + own % 8 // 2, own % 2 * 16 + own // 8 * self.format.bits

    def scale_place(self, row: Any, span: Any) -> tuple[Any, Any]:
        return row // SCALE_ROWS, (span * SCALE_ROWS + row % SCALE_ROWS) * self.entries


def element_of(dtype: DType) -> DType:
    """That of a sparse weight's values. Any other is itself."""
    return dtype.kept if isinstance(dtype, Packing) and dtype.kept else dtype


class Part(NamedTuple):
    offset: int
    layout: Layout

    @property
    def end(self) -> int:
        return self.offset + self.layout.shape[0] * self.layout.strides[0]

    def of(self, matrix: Pointer) -> View:
        return View(Pointer(matrix.buffer, matrix.offset + self.offset), self.layout)


@dataclass(frozen=True)
class Storage:
    """Of one matrix."""

    packing: Packing
    rows: int
    terms: int
    pitch: int  # bytes of a row's codes, which fill whole spans

    @property
    def padded_terms(self) -> int:
        return self.pitch * (8 // self.packing.format.bits)

    @property
    def codes(self) -> Part:
        return Part(0, Layout((self.rows, self.pitch // 4), (self.pitch, 4), uint32))

    @property
    def scales(self) -> Part:
        dtype, length = self.packing.scale_dtype, self.packing.scale_place(0, self.padded_terms // self.packing.span)[1]
        strides = round_up(length * dtype.itemsize, CHUNK), dtype.itemsize
        return Part(self.codes.end, Layout((ceil_div(self.rows, SCALE_ROWS), length), strides, dtype))

    @property
    def sources(self) -> Part:
        """The term at each place. Padding repeats a term of its group, and has the complement of that."""
        return Part(self.scales.end, Layout((self.padded_terms * self.packing.is_reordered,), (4,), int32))

    @property
    def places(self) -> Part:
        return Part(self.sources.end, Layout((self.terms * self.packing.is_reordered,), (4,), int32))

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.codes, self.scales, self.sources, self.places

    @property
    def bytes(self) -> int:
        return round_up(self.places.end, CHUNK)
