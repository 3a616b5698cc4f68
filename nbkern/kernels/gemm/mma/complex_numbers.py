"""complex128 on Hopper's tensor cores. The four products of parts have sums of their own, which meet at the end.

So the mainloop is a real one. Giving an operand its signs there would cost a small tile a third of its speed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.plan import Side
from nbkern.tile import Fragment, SharedTile, convert, float64, lane_index
from nbkern.tile.experimental import (
    ATOM_COLUMNS,
    ATOM_ELEMENTS,
    ATOM_ROWS,
    QUAD,
    DoubleMma,
    FragmentLayout,
    PendingSlice,
    Scalar,
    exchange,
)


@dataclass(frozen=True)
class PendingParts:
    """An atom of the result comes from two of products: one above the other, or with parts in rows side by side."""

    products: PendingSlice
    layout: FragmentLayout  # of the result
    parts_side: Side

    def wait(self) -> Fragment:
        sums = self.products.wait().registers
        atoms = [sums[at : at + ATOM_ELEMENTS] for at in range(0, len(sums), ATOM_ELEMENTS)]
        joined = self._join_across_lanes(atoms) if self.parts_side == "a" else self._join(atoms)
        return Fragment(self.layout, float64, tuple(joined))

    def _join(self, atoms: list[Any]) -> list[Scalar]:
        across = self.layout.warp_columns // ATOM_COLUMNS
        starts = (2 * strip * across + at for strip in range(self.layout.strips) for at in range(across))
        in_order = (atoms[start + down] for start in starts for down in (0, across))
        return [part for re_re, re_im, im_re, im_im in in_order for part in (re_re - im_im, re_im + im_re)]

    def _join_across_lanes(self, atoms: list[Any]) -> list[Scalar]:
        """A row's products with b's imaginary parts belong to the other row of its pair."""
        sign, pairs = convert(lane_index() // QUAD % 2 * 2 - 1, float64), zip(atoms[::2], atoms[1::2], strict=True)
        return [it[row] + sign * exchange(it[row + 1], QUAD) for pair in pairs for row in (0, 2) for it in pair]


@dataclass(frozen=True)
class ComplexMma(DoubleMma):
    """Its rows and columns are the real result's, and its depth is in numbers.

    Of each 8 terms, the lanes of a quad take 0, 3, 4 and 7, and then the others. So no load has a bank conflict.
    """

    parts_side: Side  # whose lines give the result's real and imaginary parts in turn

    def start(self, ring: Any) -> Any:
        layout = self.layout
        doubled = {"warp_columns": 2 * layout.warp_columns} if self.parts_side == "a" else {"strips": 2 * layout.strips}
        zeros = Fragment.zeros(replace(layout, **doubled), float64)
        return PendingParts(PendingSlice(zeros, None), layout, self.parts_side)

    def issue(self, a: SharedTile, b: SharedTile, onto: Any, release: Any) -> Any:
        return replace(onto, products=super().issue(a, b, onto.products, release))

    def load(self, a: SharedTile, b: SharedTile, first: int) -> tuple[Any, Any]:
        layout, group, b, terms = self.layout, lane_index() // QUAD, b.T, (first, first + 1)
        row, column, height = layout.warp_row(), layout.warp_column(), layout.strips * ATOM_ROWS
        atoms = range(0, layout.warp_columns, ATOM_COLUMNS)
        if self.parts_side == "b":
            of_a = [[_number(a, row + group, at, k) for k in terms] for at in range(0, height, 8)]
            of_b = [[_part(b, (column + group) // 2, at // 2, k) for k in terms] for at in atoms]
            return tuple(sum(it, ()) for it in of_a), tuple(map(tuple, of_b))
        strips, line = range(0, height // 2, ATOM_ROWS // 2), column + group // 2 * 2
        of_a = [[_part(a, (row + group) // 2, at + half, k) for k in terms for half in (0, 4)] for at in strips]
        of_b = [[_part(b, line, at + odd, k) for k in terms] for at in atoms for odd in (0, 1)]
        return tuple(map(tuple, of_a)), tuple(map(tuple, of_b))


def _number(tile: SharedTile, line: Scalar, plus_line: int, plus_term: int) -> Any:
    """Both parts. The tile has its lines down."""
    return tile.neighbours(*_place(tile, line, _term(), 0), *_place(tile, plus_line, plus_term, 0))


def _part(tile: SharedTile, line: Scalar, plus_line: int, plus_term: int) -> Any:
    """The real one in even quads, and the imaginary one in odd ones."""
    return tile.read(*_place(tile, line, _term(), lane_index() // QUAD % 2), *_place(tile, plus_line, plus_term, 0))


def _term() -> Scalar:
    return lane_index() % QUAD * 2 + lane_index() % 2


def _place(tile: SharedTile, line: Scalar, term: Scalar, part: Scalar) -> tuple[Any, Any]:
    return (line, 2 * term + part) if tile.tile.major == "row" else (2 * line + part, term)
