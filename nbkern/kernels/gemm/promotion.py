"""An MMA whose steps are made one by one and added into float32 sums, each times the scales of its block.

FP8 needs it even with no scales, since the tensor cores keep only some 14 bits of their own sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.block_scales import BlockScales, Factors, HeldScales
from nbkern.tile import Fragment, SharedTile, convert, device_function, float32, int32, select
from nbkern.tile.experimental import Ring, Scalar, Task, end_basic_block, pinned


@dataclass(frozen=True)
class Promoted:
    _sums: Fragment
    _step: Scalar
    _scales: HeldScales

    def wait(self) -> Fragment:
        return self._sums


@dataclass(frozen=True)
class Promoting:
    """It is used as the `Wgmma` or `WarpMma` that it wraps, for the steps of one task."""

    _mma: Any
    _scales: BlockScales
    _task: Task

    def start(self, ring: Ring | None = None) -> Promoted:
        return Promoted(Fragment.zeros(self._mma.layout, float32), convert(0, int32), self._scales.start(self._task))

    def issue(self, a: SharedTile, b: SharedTile, onto: Promoted, release: Any = None) -> Promoted:
        """With two parts, the step's product needs half the registers."""
        parts, totals = self._scales.parts, []
        mma = replace(self._mma, columns=self._mma.columns // parts)
        pairs = zip(b.halves(), onto._sums.halves(), strict=True) if parts > 1 else [(b, onto._sums)]
        for index, (b_part, sums) in enumerate(pairs):
            if index:  # or ptxas starts this product before the last has given up its registers
                end_basic_block(index)
            pending = mma.issue(a, b_part, release=release if index == parts - 1 else None)
            if not index:
                held = onto._scales.for_step(self._scales, self._task, onto._step)
                by_row, by_column = held.of_step(onto._step)
            share = len(by_column) // parts
            totals.append(_added(sums, pending, by_row, by_column[index * share :][:share], held.are_extreme).pinned())
        return Promoted(Fragment.side_by_side(totals), onto._step + 1, held)


def promoting(mma: Any, scales: BlockScales | None, task: Task) -> Any:
    """The MMA for this task."""
    return mma if scales is None else Promoting(mma, scales, task)


def _added(sums: Fragment, pending: Any, by_row: Factors, by_column: Factors, are_extreme: Scalar) -> Fragment:
    has_two, ordinary = bool(by_row and by_column), [by_row, by_column]
    if has_two:  # made while the MMA runs
        ordinary = [pinned(tuple(select(are_extreme, 1.0, scale) for scale in side)) for side in ordinary]
    product = replace(sums, registers=tuple(convert(term, float32) for term in pending.wait().registers))
    if has_two:
        product = _scaled_if(are_extreme, product, by_row, by_column)
    return sums + _scaled(product, ordinary[0], ordinary[1], lambda term, first, second: term * (first * second))


def _scaled(product: Fragment, by_row: Factors, by_column: Factors, scale: Callable[..., Scalar]) -> Fragment:
    places = product.layout.column_offsets()

    def scaled(term: Scalar, row: int, column: int) -> Scalar:
        of_column = by_column[places.index(column) % len(by_column)] if by_column else 1.0
        return scale(term, by_row[row] if by_row else 1.0, of_column)

    return product.each(scaled)


def _in_turn(term: Scalar, first: Scalar, second: Scalar) -> Scalar:
    """In an order in which nothing overflows unless the result does. Ordering the scales themselves spills."""
    early = term * first
    return select(abs(early) < math.inf, early * second, term * second * first)


@device_function
def _scaled_if(are_extreme: bool, product: Fragment, by_row: Factors, by_column: Factors) -> Fragment:
    """For scales whose product would leave float32's range. Warps differ in that, so no MMA may be in the branch."""
    return _scaled(product, by_row, by_column, _in_turn) if are_extreme else product
