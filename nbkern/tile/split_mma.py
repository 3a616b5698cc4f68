"""Products of float32 by warps, at its own precision, on the TF32 tensor cores. It is used as `WarpMma` is.

Each number is split in registers into a high and a low part, and three products of those make one. That takes the
tensor cores as long as six of bfloat16 slices do, and half the instructions to cut, so it needs no pass beforehand.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbkern.compiler import Scalar, bind, convert, device_function, reinterpret, select
from nbkern.plan.dtypes import DType, float32, tfloat32, uint32
from nbkern.plan.tiles import check_operands
from nbkern.tile.elements import exchange
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ROWS, QUAD, Fragment, FragmentLayout
from nbkern.tile.mma import PendingSlice
from nbkern.tile.products import Mma
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import any_lane, lane_index, sync_warp

_ldmatrix, _mma = bind("ldmatrix"), bind("mma")

_DEPTH = 8  # of one instruction
_TERMS = 16  # that the tensor cores add up at a time. They truncate, so the rest is left to float32's own additions
_PART = 32  # columns that are made and checked at a time
_DROPPED_BITS = 13  # of a float32, which the tensor cores ignore

Registers = tuple[Scalar, ...]


class _Split(NamedTuple):
    high: Registers
    low: Registers

    @classmethod
    def of(cls, values: Registers) -> _Split:
        rounded = (
            reinterpret(it, uint32) + (1 << _DROPPED_BITS - 1) >> _DROPPED_BITS << _DROPPED_BITS for it in values
        )
        high = tuple(reinterpret(it, float32) for it in rounded)
        return cls(*(tuple(reinterpret(it, uint32) for it in part) for part in (high, map(operator.sub, values, high))))


@dataclass(frozen=True)
class SplitMma(Mma):
    """Each of `warps` warps makes whole rows. `a` is a tile if `b` has K contiguous, and otherwise a fragment."""

    rows: int
    columns: int
    warps: int
    is_transposed: bool = False  # it then gives the same bits as another does with the operands swapped

    @property
    def _sums_dtype(self) -> DType:
        return float32

    @property
    def layout(self) -> FragmentLayout:
        return FragmentLayout(self.rows // (ATOM_ROWS * self.warps), self.columns, 1, self.warps)

    def issue(
        self, a: SharedTile | Fragment, b: SharedTile, onto: Fragment | None = None, release: Any = None
    ) -> PendingSlice:
        self._check_onto(onto)
        if isinstance(a, Fragment):
            a.check_as_operand(self.layout, b.tile)
        else:
            check_operands(self.rows, self.columns, a.tile, b.tile)
        if b.tile.dtype != float32 or b.tile.rows % _TERMS or isinstance(a, Fragment) != (b.tile.major == "row"):
            raise TypeError(f"{self} cannot multiply this {type(a).__name__} by {b.tile}")
        parts, width = [], math.gcd(self.columns, _PART)
        for first in range(0, self.columns, width):
            part = _mended(self._product(a, b, first, width), _Terms(a, b, first))
            parts.append(part if onto is None else part + onto.columns(first, width))
        if release is not None:
            release.release()
        return PendingSlice(Fragment.side_by_side(parts), None)

    def _product(self, a: Any, b: SharedTile, first: int, width: int) -> Fragment:
        layout = replace(self.layout, warp_columns=width)
        atoms: dict[tuple[int, int], Registers] = {}
        for term in range(0, b.tile.rows, _TERMS):
            lefts = [[_Split.of(it) for it in self._left(a, strip, term)] for strip in range(layout.strips)]
            for column in range(first, first + width, ATOM_COLUMNS):
                rights = [_Split.of(it) for it in _right(b, term, column)]
                for strip, own in enumerate(lefts):
                    made = self._atom(list(zip(own, rights, strict=True)))
                    atoms[strip, column] = tuple(map(operator.add, atoms[strip, column], made)) if term else made
        return Fragment(layout, float32, sum((atoms[key] for key in sorted(atoms)), ()))

    def _atom(self, pairs: list[tuple[_Split, _Split]]) -> Registers:
        """The least products come first."""
        order = -1 if self.is_transposed else 1
        operands = [it for a, b in pairs for it in ((a.low, b.high), (a.high, b.low))[::order]]
        sums: Registers = (convert(0, float32),) * 4
        for left, right in operands + [(a.high, b.high) for a, b in pairs]:
            sums = _mma.multiply(sums, left, right, depth=_DEPTH, type=tfloat32)
        return sums

    def _left(self, a: Any, strip: int, term: int) -> list[Registers]:
        """For each instruction. A fragment's even terms go first, since a thread holds neighbours."""
        if isinstance(a, Fragment):
            atoms = (a.strip(strip).columns(at, _DEPTH).registers for at in range(term, term + _TERMS, _DEPTH))
            return [(*it[::2], *it[1::2]) for it in atoms]
        upper, lower = (_lines(a, self.layout.warp_row(), strip * ATOM_ROWS + half, term) for half in (0, 8))
        return [(upper[at], lower[at], upper[at + 1], lower[at + 1]) for at in (0, 2)]


def _right(b: SharedTile, term: int, column: int) -> list[Registers]:
    if b.tile.major == "column":
        values = _lines(b.T, 0, column, term)
        return [values[:2], values[2:]]
    even, across = lane_index() % QUAD * 2, lane_index() // QUAD
    return [
        tuple(b.read(even, across, at + odd, column) for odd in (0, 1)) for at in range(term, term + _TERMS, _DEPTH)
    ]


def _lines(shared: SharedTile, row: Scalar, further: int, term: int) -> Registers:
    """Of eight rows, every fourth term from a lane's place in its quad on."""
    words = _ldmatrix.load(shared.address_of(row + lane_index() % 8, lane_index() // 8 * 4, further, term))
    return tuple(reinterpret(word, float32) for word in words)


@dataclass(frozen=True)
class _Terms:
    """Of some columns, for plain float32. A turn takes one term of a tile, or all that one lane holds of a fragment."""

    a: Any
    b: SharedTile
    first: int

    @property
    def turns(self) -> int:
        return QUAD if isinstance(self.a, Fragment) else self.b.tile.rows

    def added(self, sums: Fragment, turn: Scalar) -> Fragment:
        if not isinstance(self.a, Fragment):
            return self._with_term(sums, [self.a.read(row, turn) for row in sums.layout.thread_rows()], turn, 0)
        rows = [self.a.row(row) for row in range(2 * sums.layout.strips)]
        for term, *values in zip(self.a.layout.column_offsets(), *rows, strict=True):
            sums = self._with_term(sums, [exchange(it, turn) for it in values], (lane_index() % QUAD ^ turn) * 2, term)
        return sums

    def _with_term(self, sums: Fragment, left: list[Scalar], term: Scalar, further: int) -> Fragment:
        layout = sums.layout
        right = {
            at: self.b.read(term, layout.thread_column(), further, self.first + at) for at in layout.column_offsets()
        }
        return sums.each(lambda total, row, at: total + left[row] * right[at])


def _is_finite(value: Scalar) -> Scalar:
    return abs(value) < math.inf


def _may_not_be_finite(sums: Fragment) -> Scalar:
    return any_lane(~_is_finite(sum(sums.registers[1:], sums.registers[0])))


def _merged(sums: Fragment, plain: Fragment) -> Fragment:
    """Finite sums stay, so that no result depends on another's row or column."""
    pairs = zip(sums.registers, plain.registers, strict=True)
    return replace(sums, registers=tuple(select(_is_finite(value), value, other) for value, other in pairs))


def _zeros_like(sums: Fragment) -> Fragment:
    return Fragment.zeros(sums.layout, float32)


@device_function
def _mended(sums: Fragment, terms: _Terms) -> Fragment:
    """An infinity's low part is NaN, and the largest numbers' high parts are infinite."""
    if _may_not_be_finite(sums):
        plain = _zeros_like(sums)
        for turn in range(terms.turns):
            plain = terms.added(plain, turn)
        sync_warp()
        sums = _merged(sums, plain)
    return sums
