"""Immutable tiles in registers, laid out as the tensor cores leave their sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nbkern.compiler import Scalar, bind, convert, device_function, undefined
from nbkern.plan.dtypes import DType, bfloat16, float16, float32, int32
from nbkern.tile.threads import lane_index, warp_index

_convert = bind("convert")

# Of each 16 x 8 atom, lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of rows l // 4 and l // 4 + 8.
ATOM_ROWS, ATOM_COLUMNS, ATOM_ELEMENTS = 16, 8, 4


@dataclass(frozen=True)
class FragmentLayout:
    """Which warp holds what. A warp has `strips` strips of 16 rows, each `warp_columns` wide.

    Warps come in teams that make a band of rows together. A team's warps take the band's strips in turn.
    There are `teams` bands down the tile, and `teams_across` side by side.
    """

    strips: int
    warp_columns: int
    team_warps: int
    teams: int
    teams_across: int = 1

    @property
    def elements(self) -> int:
        """In each thread."""
        return self.strips * self.warp_columns // ATOM_COLUMNS * ATOM_ELEMENTS

    @property
    def strip_pitch(self) -> int:
        return self.team_warps * ATOM_ROWS

    def team_row(self) -> Scalar:
        """The first row of this warp's team."""
        return warp_index() // self.team_warps % self.teams * self.strips * self.strip_pitch

    def warp_column(self) -> Scalar:
        return warp_index() // (self.team_warps * self.teams) % self.teams_across * self.warp_columns

    def warp_row(self) -> Scalar:
        return self.team_row() + warp_index() % self.team_warps * ATOM_ROWS


@dataclass(frozen=True)
class Fragment:
    """Registers go strip by strip, then atom by atom. Those of a 16-bit type hold two neighbouring columns."""

    layout: FragmentLayout
    dtype: DType
    registers: tuple[Scalar, ...]

    @classmethod
    def undefined(cls, layout: FragmentLayout, dtype: DType) -> Fragment:
        if dtype.bits == 16:
            return cls(layout, dtype, tuple(undefined(int32) for _ in range(layout.elements // 2)))
        return cls(layout, dtype, tuple(undefined(dtype) for _ in range(layout.elements)))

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
        lane = lane_index()
        return self.layout.warp_row() + lane // 4, self.layout.warp_column() + lane % 4 * 2

    def runs(self) -> Iterator[tuple[tuple[int, int], tuple[Scalar, ...]]]:
        """The registers of each two neighbouring elements, and their place counted from the thread's first element."""
        layout, step = self.layout, 2 * len(self.registers) // self.layout.elements
        places = (
            (strip * layout.strip_pitch + row, column)
            for strip in range(layout.strips)
            for column in range(0, layout.warp_columns, ATOM_COLUMNS)
            for row in (0, ATOM_ROWS // 2)
        )
        return ((place, self.registers[index * step :][:step]) for index, place in enumerate(places))

    def map(self, function: Callable[[Scalar], Scalar]) -> Fragment:
        """Apply a scalar Python function, which may branch, to each element."""
        self._require_float32("map")
        apply = device_function(function)
        return replace(self, registers=tuple(convert(apply(x), float32) for x in self.registers))

    def to(self, dtype: DType) -> Fragment:
        """Round to a 16-bit float."""
        if dtype == self.dtype:
            return self
        self._require_float32("to")
        if dtype not in (float16, bfloat16):
            raise TypeError(f"a fragment cannot be converted to {dtype}")
        return Fragment(self.layout, dtype, tuple(_convert.pack_pair(*pair, type=dtype) for _, pair in self.runs()))

    def _require_float32(self, method: str) -> None:
        if self.dtype != float32:
            raise TypeError(f"{method} takes a float32 fragment, not a {self.dtype} one")
