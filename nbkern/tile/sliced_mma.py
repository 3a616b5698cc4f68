"""Products of float32, at its own precision, as six of bfloat16 slices. They are used as `WarpMma` is.

`b` is cut by its pipeline, and `a` in registers. Warps and warpgroups give the same bits.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nbkern.compiler import Scalar, bind
from nbkern.plan.dtypes import DType, bfloat16, float32
from nbkern.plan.tiles import CHUNK, SLICED_TERMS
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ELEMENTS, ATOM_ROWS, Fragment, FragmentLayout
from nbkern.tile.mma import PendingSlice
from nbkern.tile.products import Mma
from nbkern.tile.shared import SharedTile
from nbkern.tile.slices import SlicedTile, cut
from nbkern.tile.wgmma import Pending, descriptor

_mma, _wgmma = bind("mma"), bind("wgmma")

_DEPTH = 16  # of one instruction
_PART = 64  # columns that are made at a time
# The slices of `a` and `b` that are multiplied, the least products first. The other three are under float32's rounding.
_PAIRS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)

Slices = tuple[Fragment, ...]


@dataclass(frozen=True)
class SlicedMma(Mma):
    """Each warp makes 16 whole rows, by mma.sync."""

    rows: int
    columns: int
    is_transposed: bool = False  # it then gives the same bits as another does with the operands swapped

    @property
    def _sums_dtype(self) -> DType:
        return float32

    @property
    def layout(self) -> FragmentLayout:
        return FragmentLayout(1, self.columns, 1, self.rows // ATOM_ROWS)

    def issue(
        self, a: SharedTile | Fragment, b: SlicedTile, onto: Fragment | None = None, release: Any = None
    ) -> PendingSlice:
        """The ring's next barrier releases the stage."""
        self._check_onto(onto)
        depth, width = min(b.tile.rows, SLICED_TERMS), min(self.columns, _PART)
        firsts, left = range(0, self.columns, width), self._slices(a, 0, depth)
        sums = {first: onto.columns(first, width) for first in firsts if onto is not None}
        for term, first in itertools.product(range(0, b.tile.rows, depth), firsts):
            pending = self._start(left, b, term, first, width)
            if first == firsts[-1] and term + depth < b.tile.rows:
                left = self._slices(a, term + depth, depth)
                made = self._finish(pending, after=left[-1])
            else:
                made = pending.wait()
            sums[first] = (sums[first] + made).pinned() if first in sums else made
        return PendingSlice(Fragment.side_by_side(list(sums.values())), None)

    @property
    def _pairs(self) -> list[tuple[int, ...]]:
        return [pair[::-1] if self.is_transposed else pair for pair in _PAIRS]

    def _slices(self, a: SharedTile | Fragment, first: int, count: int) -> Slices:
        whole = a.columns(first, count) if isinstance(a, Fragment) else a.fragment(self.layout, first, count)
        return tuple(Fragment(whole.layout, bfloat16, words).pinned() for words in cut(whole.registers))

    def _start(self, a: Slices, b: SlicedTile, term: int, first: int, width: int) -> Any:
        """The product of these terms, from `term` on, for some columns."""
        depths = range(0, a[0].layout.warp_columns, _DEPTH)
        atoms: list[Scalar] = []
        for column in range(first, first + width, 2 * ATOM_COLUMNS):
            squares = [{at: it.square("column", 0, 0, term + at, column) for at in depths} for it in b.slices]
            for half in (slice(2), slice(2, None)):
                sums = self.zeros().registers[:ATOM_ELEMENTS]
                for of_a, of_b in self._pairs:
                    for at in depths:
                        operands = a[of_a].columns(at, _DEPTH).registers, squares[of_b][at][half]
                        sums = _mma.multiply(sums, *operands, depth=_DEPTH, type=bfloat16)
                atoms += sums
        return PendingSlice(Fragment(replace(self.layout, warp_columns=width), float32, tuple(atoms)), None)

    def _finish(self, pending: Any, after: Fragment) -> Fragment:
        """`after` should be computed while the product runs."""
        return pending.wait()


@dataclass(frozen=True)
class SlicedGroupMma(SlicedMma):
    """The same by wgmma."""

    def _start(self, a: Slices, b: SlicedTile, term: int, first: int, width: int) -> Pending:
        made, tile = Fragment.undefined(replace(self.layout, warp_columns=width), float32), b.slices[0].tile
        lows, (high, *_) = zip(*(descriptor(it, "column") for it in b.slices), strict=True)
        shape = {"n": width, "registers": len(made.registers), "b_high": high, "b_transposed": tile.major != "column"}
        multiply, sums = partial(_wgmma.multiply_from_registers, type=bfloat16, **shape), made.registers
        steps = [(*pair, at) for pair in self._pairs for at in range(0, a[0].layout.warp_columns, _DEPTH)]
        _wgmma.fence()
        for number, (of_a, of_b, at) in enumerate(steps):
            low = lows[of_b] + tile.unswizzled_offset(term + at, first) // CHUNK
            sums = multiply(sums, a[of_a].columns(at, _DEPTH).registers, low, number > 0)
        _wgmma.commit()
        return Pending(replace(made, registers=sums), True, None)

    def _finish(self, pending: Pending, after: Fragment) -> Fragment:
        return pending.wait(after=after)
