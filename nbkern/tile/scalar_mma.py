"""Matrix products on fragments with no tensor cores, for any GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from nbkern.compiler import Scalar, convert
from nbkern.plan.dtypes import DType
from nbkern.plan.tiles import check_operands
from nbkern.tile.elements import exchange
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ROWS, Fragment, FragmentLayout
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import lane_index, thread_index


@dataclass(frozen=True)
class ScalarMma:
    """Each of `warps` warps makes 16 whole rows."""

    warps: int
    columns: int
    dtype: DType

    @property
    def layout(self) -> FragmentLayout:
        return FragmentLayout(1, self.columns, 1, self.warps)

    def zeros(self) -> Fragment:
        return Fragment.zeros(self.layout, self.dtype)

    def add(self, a: SharedTile | Fragment, b: SharedTile, onto: Fragment) -> Fragment:
        if isinstance(a, SharedTile):
            check_operands(self.warps * ATOM_ROWS, self.columns, a.tile, b.tile)
            row = self.layout.thread_rows()[0]
            for term in range(b.tile.rows):
                onto = self._add_term([a.read(row, 0, half, term) for half in (0, 8)], b, 0, term, onto)
            return onto
        a.check_as_operand(self.layout, b.tile)
        rows = a.row(0), a.row(1)
        for other in range(4):  # each lane of a quad shows its terms to the others
            for index, pair in enumerate(zip(*rows, strict=True)):
                column = [exchange(x, other) if other else x for x in pair]
                term = index // 2 * ATOM_COLUMNS + index % 2
                onto = self._add_term(column, b, (lane_index() % 4 ^ other) * 2, term, onto)
        return onto

    def _add_term(self, column: list[Scalar], b: SharedTile, term: Scalar, plus: int, sums: Fragment) -> Fragment:
        first = self.layout.thread_column()
        row = {at: b.read(term, first, plus, at) for _, slot, at in sums.elements() if slot == 0}
        return replace(sums, registers=tuple(x + column[slot] * row[at] for x, slot, at in sums.elements()))


def fill(shared: SharedTile, element_at: Callable[[Scalar, Scalar], Scalar], threads: int) -> None:
    """A block's threads fill a row-major tile with plain loads."""
    tile, pairs = shared.tile, shared.tile.columns // 2
    first_row, column = thread_index() // pairs, thread_index() % pairs * 2
    rows = [first_row + row for row in range(0, tile.rows, threads // pairs)]
    loaded = [tuple(convert(element_at(row, column + half), tile.dtype) for half in (0, 1)) for row in rows]
    for row, pair in zip(rows, loaded, strict=True):
        shared.store_pair(row, column, pair)
