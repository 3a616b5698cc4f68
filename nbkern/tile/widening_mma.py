"""A warp's product of float16 with FP8, which it widens in registers. ldmatrix moves that as pairs of neighbours."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Scalar, bind, maximum, reinterpret, select
from nbkern.plan.dtypes import float16, float32, uint32
from nbkern.tile import elements, fp8
from nbkern.tile.fragment import ATOM_ELEMENTS, ATOM_ROWS, Fragment
from nbkern.tile.mma import PendingSlice, Registers, Slice, WarpMma
from nbkern.tile.products import PendingProduct
from nbkern.tile.shared import SharedTile, store_shared_vector
from nbkern.tile.threads import lane_index

_integer, _memory = bind("integer"), bind("memory")

_DEPTH, _QUAD = 16, 4
_EXPONENT, _BIAS = 0xFF << 23, 127  # float32's
_TOP = 14  # the exponent of a row's largest, in float16
_LEAST_FIELD = _TOP + 1 << 23  # with which both factors are normal
_EVEN_THEN_ODD = 0x3120  # an order of bytes


@dataclass(frozen=True)
class ScaledRows:
    tile: SharedTile  # of float16
    factors: tuple[Scalar, ...] | None  # of a thread's rows, which the tile lacks


@dataclass(frozen=True)
class _PendingRows(PendingProduct):
    _product: PendingSlice
    _factors: tuple[Scalar, ...]

    def wait(self) -> Fragment:
        return self._product.wait().times_rows(self._factors)


@dataclass(frozen=True)
class WideningMma(WarpMma):
    """Each warp has whole rows."""

    def in_halves(self, a: SharedTile) -> ScaledRows:
        """Turns bfloat16 into float16 in place, exactly but for what is under 2⁻³¹ of its row's largest.

        Each thread rewrites just what it will load.
        """
        if a.tile.dtype == float16:
            return ScaledRows(a, None)
        factors = []
        for row in range(0, self.layout.strips * ATOM_ROWS, ATOM_ROWS // 2):
            places = [self._own_terms(a, row, first) for first in range(0, a.tile.columns, _DEPTH)]
            runs = [elements.unpack(_memory.load_shared_vector(it, count=2), a.tile.dtype, 4) for it in places]
            fields = (reinterpret(it, uint32) & _EXPONENT for run in runs for it in run)
            field = maximum(elements.over_lanes(maximum, functools.reduce(maximum, fields), _QUAD), _LEAST_FIELD)
            scale = reinterpret((2 * _BIAS + _TOP << 23) - field, float32)
            for place, run in zip(places, runs, strict=True):
                store_shared_vector(place, float16, tuple(it * scale for it in run))
            factors.append(reinterpret(field - (_TOP << 23), float32))
        return ScaledRows(a.as_type(float16), tuple(factors))

    def issue(self, a: Any, b: SharedTile, onto: Any = None, release: Any = None) -> Any:
        """`a` is `ScaledRows` if `b` is column-major. Otherwise it is a fragment, and see `in_order`."""
        product, is_along = PendingSlice(self.zeros() if onto is None else onto, None), b.tile.major == "column"
        for depth in range(0, b.tile.rows, 2 * _DEPTH if is_along else _DEPTH):
            for a_parts, b_parts in (
                self._along_terms(a.tile, b, depth) if is_along else self._across_terms(a, b, depth)
            ):
                product = PendingSlice(product.wait(), Slice(self.dtype, self.dtype, a_parts, b_parts))
        return _PendingRows(product, a.factors) if is_along and a.factors else product

    @staticmethod
    def in_order(sums: Fragment) -> Fragment:
        """After a row-major `b`, one atom has the even ones of 16 columns, and the next the odd ones."""
        place, ordered = lane_index() % _QUAD, []
        for first in range(0, len(sums.registers), 2 * ATOM_ELEMENTS):
            for holder in (place // 2, place // 2 + 2):
                for at in (first, first + ATOM_ELEMENTS, first + 2, first + 2 + ATOM_ELEMENTS):
                    low, high = (elements.from_lane(it, holder, _QUAD) for it in sums.registers[at : at + 2])
                    ordered.append(select(place % 2 == 0, low, high))
        return replace(sums, registers=tuple(ordered))

    def _own_terms(self, a: SharedTile, row: int, first: int) -> Scalar:
        """A lane gets four neighbouring terms of `b`, so it takes the same ones of `a`. This is their address."""
        return a.address_of(self.layout.warp_row() + lane_index() // _QUAD, lane_index() % _QUAD * 4, row, first)

    def _along_terms(self, a: SharedTile, b: SharedTile, depth: int) -> list[tuple[tuple[Registers, ...], ...]]:
        squares = [b.in_pairs().square("column", 0, 0, depth // 2, at) for at in range(0, self.columns, 16)]
        slices: list[tuple[tuple[Registers, ...], ...]] = []

        def terms_of(strip: int, first: int) -> Registers:
            rows = (self._own_terms(a, strip * ATOM_ROWS + half, first) for half in (0, ATOM_ROWS // 2))
            upper, lower = (_memory.load_shared_vector(it, count=2) for it in rows)
            return upper[0], lower[0], upper[1], lower[1]

        for half in range(2):
            a_parts = tuple(terms_of(strip, depth + half * _DEPTH) for strip in range(self.layout.strips))
            words = (word for square in squares for word in square[half::2])
            slices.append((a_parts, tuple(fp8.widen_word(word, b.tile.dtype, self.dtype) for word in words)))
        return slices

    def _across_terms(self, a: Fragment, b: SharedTile, depth: int) -> list[tuple[tuple[Registers, ...], ...]]:
        """A lane gets two terms of two neighbouring columns."""
        atoms: list[Registers] = []
        for at in range(0, self.columns // 2, 16):
            words = (
                _integer.pick_bytes(it, it, order=_EVEN_THEN_ODD)
                for it in b.in_pairs().square("column", 0, 0, depth, at)
            )
            pairs = [fp8.widen_word(word, b.tile.dtype, self.dtype) for word in words]
            atoms += [*zip(*pairs[:2], strict=True), *zip(*pairs[2:], strict=True)]
        return [(self._load_a(a, depth), tuple(atoms))]
