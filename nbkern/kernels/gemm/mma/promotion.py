"""An MMA whose steps are made one by one and added into float32 sums, each times the scales of its block.

FP8 needs it even with no scales, since the tensor cores keep only some 14 bits of their own sums.

A tile of over 128 columns, or 192 with staged scales, is promoted in halves, since a whole step's product does not fit
in registers beside the sums. Two block scales are multiplied first, unless one is beyond 2 ** ±63.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.mma.block_scales import BlockScales, Factors, HeldScales
from nbkern.tile import Fragment, SharedTile, convert, device_function, float32, int32, select
from nbkern.tile.experimental import Ring, Scalar, Task, end_basic_block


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
            pending = mma.issue(a, b_part, release=release if index == parts - 1 else None)
            if not index:
                held = onto._scales.for_step(self._scales, self._task, onto._step)
                by_row, by_column = held.of_step(onto._step)
            share = len(by_column) // parts
            terms = sums, pending.wait(), by_row, by_column[index * share :][:share]
            # A basic block ends either way, or ptxas starts the next product before this one gives up its registers.
            if by_row and by_column:
                totals.append(_added_in_range(held.are_moderate, *terms))
            else:
                totals.append(added_at_once(*terms))
                if index < parts - 1:
                    end_basic_block(index + 1)
        return Promoted(Fragment.side_by_side(totals), onto._step + 1, held)


def promoting(mma: Any, scales: BlockScales | None, task: Task) -> Any:
    """The MMA for this task."""
    return mma if scales is None else Promoting(mma, scales, task)


def _at_once(term: Scalar, first: Scalar, second: Scalar) -> Scalar:
    return term * (first * second)


def _in_turn(term: Scalar, first: Scalar, second: Scalar) -> Scalar:
    """In an order in which nothing overflows unless the result does. Ordering the scales themselves spills."""
    early = term * first
    return select(abs(early) < math.inf, early * second, term * second * first)


def _added(
    scaled: Callable[..., Scalar], sums: Fragment, product: Fragment, by_row: Factors, by_column: Factors
) -> Fragment:
    terms, places = iter(product.registers), sums.layout.column_offsets()

    def add(total: Scalar, row: int, column: int) -> Scalar:
        of_column = by_column[places.index(column) * len(by_column) // len(places)] if by_column else 1.0
        return total + scaled(convert(next(terms), float32), by_row[row] if by_row else 1.0, of_column)

    return sums.each(add).pinned()


def added_at_once(*terms: Any) -> Fragment:
    return _added(_at_once, *terms)


def added_in_turn(*terms: Any) -> Fragment:
    return _added(_in_turn, *terms)


@device_function
def _added_in_range(
    are_moderate: bool, sums: Fragment, product: Fragment, by_row: Factors, by_column: Factors
) -> Fragment:
    """Warps differ in their scales, so neither an MMA nor its wait may be in this branch."""
    if are_moderate:
        return added_at_once(sums, product, by_row, by_column)
    return added_in_turn(sums, product, by_row, by_column)
