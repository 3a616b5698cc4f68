"""Immutable tiles in registers, laid out as the tensor cores leave their sums."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Scalar, bind, convert, reinterpret, undefined
from nbkern.plan.dtypes import DType, float32, int32, uint32
from nbkern.plan.tiles import Tile
from nbkern.tile import elements
from nbkern.tile.elementwise import Elementwise
from nbkern.tile.threads import lane_index, warp_index

_wgmma = bind("wgmma")

# Of each 16 x 8 atom, lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of rows l // 4 and l // 4 + 8.
ATOM_ROWS, ATOM_COLUMNS, ATOM_ELEMENTS = 16, 8, 4
QUAD = 4  # lanes that share a row


def pinned(registers: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    return _wgmma.pin(registers, registers=len(registers), type=registers[0].dtype)


@dataclass(frozen=True)
class FragmentLayout:
    """Which warp holds what. A warp has `strips` strips of 16 rows, each `warp_columns` wide.

    Some warps make a band of rows together, and take its strips in turn.
    There are `bands` bands down the tile, and `bands_across` side by side.
    """

    strips: int
    warp_columns: int
    band_warps: int
    bands: int
    bands_across: int = 1

    @property
    def elements(self) -> int:
        """In each thread."""
        return self.strips * self.warp_columns // ATOM_COLUMNS * ATOM_ELEMENTS

    @property
    def strip_pitch(self) -> int:
        return self.band_warps * ATOM_ROWS

    @property
    def shape(self) -> tuple[int, int]:
        return self.bands * self.strips * self.strip_pitch, self.bands_across * self.warp_columns

    @property
    def warps(self) -> int:
        return self.band_warps * self.bands * self.bands_across

    def check_fits(self, most_warps: int) -> None:
        if self.warps > most_warps:
            raise TypeError(
                f"the fragment is spread over {self.warps} warps, but only {most_warps} of the block's can hold it"
            )

    def of_rows(self) -> FragmentLayout:
        """What layouts share if their threads hold the same rows."""
        return replace(self, warp_columns=0, bands_across=1)

    def band_row(self) -> Scalar:
        """The first row of this warp's band."""
        return warp_index() // self.band_warps % self.bands * self.strips * self.strip_pitch

    def warp_column(self) -> Scalar:
        return warp_index() // (self.band_warps * self.bands) % self.bands_across * self.warp_columns

    def warp_row(self) -> Scalar:
        return self.band_row() + warp_index() % self.band_warps * ATOM_ROWS

    def thread_rows(self) -> list[Scalar]:
        """The rows of which this thread holds elements."""
        first = self.warp_row() + lane_index() // 4
        return [first + strip * self.strip_pitch + half for strip in range(self.strips) for half in (0, ATOM_ROWS // 2)]

    def column_offsets(self) -> list[int]:
        """Of each of this thread's columns, from its first."""
        return [atom + step for atom in range(0, self.warp_columns, ATOM_COLUMNS) for step in (0, 1)]

    def thread_column(self) -> Scalar:
        """The first of this thread's columns."""
        return self.warp_column() + lane_index() % 4 * 2


@dataclass(frozen=True, eq=False)
class Fragment(Elementwise):
    """An immutable tile in the registers of an MMA's warps. All of those warps take part in each operation on it.

    A pending product's `wait()` gives one. It has `+`, `-`, `*` and `/` with fragments, `RowValues` and numbers. It has
    no comparisons: make those inside a function for `map`.
    """

    layout: FragmentLayout
    dtype: DType
    # Strip by strip, then atom by atom. Under 32 bits, each holds two neighbouring columns.
    registers: tuple[Scalar, ...]

    @classmethod
    def undefined(cls, layout: FragmentLayout, dtype: DType) -> Fragment:
        if dtype.bits < 32:
            return cls(layout, dtype, tuple(undefined(int32) for _ in range(layout.elements // 2)))
        return cls(layout, dtype, tuple(undefined(dtype) for _ in range(layout.elements)))

    @classmethod
    def zeros(cls, layout: FragmentLayout, dtype: DType) -> Fragment:
        return cls(layout, dtype, (convert(0, dtype),) * layout.elements)

    @classmethod
    def side_by_side(cls, parts: Sequence[Fragment]) -> Fragment:
        layout = replace(parts[0].layout, warp_columns=sum(part.layout.warp_columns for part in parts))
        strips = (part.strip(index).registers for index in range(layout.strips) for part in parts)
        return cls(layout, parts[0].dtype, sum(strips, ()))

    def halves(self) -> tuple[Fragment, Fragment]:
        """Of each warp's columns."""
        width = self.layout.warp_columns // 2
        return self.columns(0, width), self.columns(width, width)

    def pinned(self) -> Fragment:
        """The compiler moves no write of its registers past this point, and no read of them before it."""
        return replace(self, registers=pinned(self.registers))

    def strip(self, index: int) -> Fragment:
        count = len(self.registers) // self.layout.strips
        return Fragment(replace(self.layout, strips=1), self.dtype, self.registers[index * count :][:count])

    def columns(self, first: int, count: int) -> Fragment:
        """Some of each warp's columns, in whole atoms."""
        width = self.layout.warp_columns
        if first % ATOM_COLUMNS or count % ATOM_COLUMNS or not 0 <= first < first + count <= width:
            raise ValueError(f"columns {first} to {first + count} are not whole atoms among {width} columns")
        strips = [self.strip(index).registers for index in range(self.layout.strips)]
        kept = (strip[len(strip) * first // width : len(strip) * (first + count) // width] for strip in strips)
        return Fragment(replace(self.layout, warp_columns=count), self.dtype, sum(kept, ()))

    def origin(self) -> tuple[Scalar, Scalar]:
        """The row and column of this thread's first element."""
        return self.layout.thread_rows()[0], self.layout.thread_column()

    def vectors(self) -> Iterator[tuple[tuple[int, int], tuple[Scalar, ...]]]:
        """The registers of each two neighbouring elements, and their place counted from the thread's first element."""
        layout, step = self.layout, 2 * len(self.registers) // self.layout.elements
        places = (
            (strip * layout.strip_pitch + row, column)
            for strip in range(layout.strips)
            for column in range(0, layout.warp_columns, ATOM_COLUMNS)
            for row in (0, ATOM_ROWS // 2)
        )
        return ((place, self.registers[index * step :][:step]) for index, place in enumerate(places))

    def map_indexed(self, function: Callable[..., Scalar], row: Scalar, column: Scalar, *operands: Any) -> Fragment:
        """`map` with `function(element, i, j, *operands)`, where i and j count from `row` and `column`."""
        rows, first = [row + own for own in self.layout.thread_rows()], column + self.layout.thread_column()
        self._require_wide()
        places = zip(*((rows[slot], first + across) for _, slot, across in self.elements()), strict=True)
        return self.map(function, *(replace(self, registers=indices) for indices in places), *operands)

    def row_sum(self) -> RowValues:
        """Each row's sum, as `RowValues`. A `WarpMma` needs `warps_across=1` for this and the other reductions.

        Rows and columns beyond an array's edge take part, so mask them first with `map_indexed`.
        """
        return self._over_rows(operator.add)

    def row_max(self) -> RowValues:
        """Each row's maximum, as `RowValues`. A NaN propagates."""
        return self._over_rows(functools.partial(elements.extreme, "max"))

    def row_min(self) -> RowValues:
        """Each row's minimum, as `RowValues`. A NaN propagates.

        For the argmin, map each element that equals the minimum to its column and the others to infinity, take
        `row_min()` again, and store that in an `Output` of integers.
        """
        return self._over_rows(functools.partial(elements.extreme, "min"))

    def widened(self) -> Fragment:
        """With a register for each element."""
        if self.dtype.bits >= 32:
            return self
        pairs = (elements.unpack((reinterpret(word, uint32),), self.dtype, 2) for word in self.registers)
        dtype = int32 if self.dtype.is_integer else float32
        return Fragment(self.layout, dtype, tuple(convert(it, dtype) for pair in pairs for it in pair))

    def _over_rows(self, combine: Callable[[Scalar, Scalar], Scalar]) -> RowValues:
        self._require_wide()
        if self.layout.bands_across > 1:
            raise TypeError("a row's reduction needs the row in one warp: give the MMA warps_across=1")
        own = (functools.reduce(combine, self.row(index)) for index in range(2 * self.layout.strips))
        return RowValues(self.layout.of_rows(), self.dtype, tuple(elements.over_lanes(combine, it, QUAD) for it in own))

    def _spread(self, operand: Elementwise) -> Sequence[Scalar]:
        if isinstance(operand, RowValues) and operand.layout == self.layout.of_rows():
            return [operand.registers[row] for _, row, _ in self.elements()]
        return super()._spread(operand)

    def elements(self) -> Iterator[tuple[Scalar, int, int]]:
        """Each register, with which of the thread's rows it is in and its column counted from the thread's first."""
        per_strip = len(self.registers) // self.layout.strips
        for index, value in enumerate(self.registers):
            strip, (atom, place) = index // per_strip, divmod(index % per_strip, ATOM_ELEMENTS)
            yield value, 2 * strip + place // 2, atom * ATOM_COLUMNS + place % 2

    def each(self, function: Callable[[Scalar, int, int], Scalar]) -> Fragment:
        """Apply compile-time Python to each of `elements`."""
        return replace(self, registers=tuple(function(*element) for element in self.elements()))

    def each_with(self, rows: Sequence[Sequence[Scalar]], function: Callable[[Scalar, Scalar], Scalar]) -> Fragment:
        """Combine each element with its counterpart in `rows`, which are ordered as `row` is."""
        others = [iter(row) for row in rows]
        return self.each(lambda value, row, _: function(value, next(others[row])))

    def times_rows(self, factors: tuple[Scalar, ...]) -> Fragment:
        return self.each(lambda value, row, _: value * factors[row])

    def row(self, index: int) -> list[Scalar]:
        """This thread's elements of one of its rows. The three other lanes of its quad have the rest."""
        return [value for value, row, _ in self.elements() if row == index]

    def to(self, dtype: DType) -> Fragment:
        """Rounds float32 to a narrower float, or wraps int32 to another integer of up to 32 bits.

        A narrower fragment can only be stored or, if it is a 16-bit float, multiplied.
        """
        if dtype == self.dtype:
            return self
        if not isinstance(dtype, DType):
            raise TypeError(f"to takes one of nbkern.tile's dtypes, such as tile.float16, not {dtype!r}")
        if self.dtype != (int32 if dtype.is_integer else float32) or dtype.bits > 32:
            raise TypeError(f"a {self.dtype} fragment cannot be converted to {dtype}")
        words = (word for _, pair in self.vectors() for word in elements.pack(pair, dtype))
        return Fragment(self.layout, dtype, tuple(convert(word, int32 if dtype.bits < 32 else dtype) for word in words))

    def check_as_operand(self, product: FragmentLayout, b: Tile, terms: int | None = None) -> None:
        """As the `a` of a product, each warp must hold whole rows, and the same ones as of the sums."""
        rows_agree = self.layout == replace(product, warp_columns=terms or b.rows, bands_across=1)
        if not rows_agree or (product.warp_columns * product.bands_across, self.dtype) != (b.columns, b.dtype):
            raise TypeError(f"a {self.dtype} fragment with {self.layout} times {b} cannot make {product}")


@dataclass(frozen=True, eq=False)
class RowValues(Elementwise):
    """One value for each row of a `Fragment`, with the same arithmetic.

    Beside a fragment, each value stands for all the elements of its row.
    """

    layout: FragmentLayout
    dtype: DType
    registers: tuple[Scalar, ...]  # in the order of `layout.thread_rows()`
