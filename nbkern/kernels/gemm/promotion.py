"""An MMA whose steps are made one by one and added into float32 sums, each times the scales of its block.

FP8 needs it even with no scales, since the tensor cores keep only some 14 bits of their own sums.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.block_scales import BlockScales, Factors, HeldScales
from nbkern.tile import Fragment, SharedTile, convert, device_function, float32, int32, select
from nbkern.tile.experimental import Pending, Ring, Scalar, Task, end_basic_block

Scaling = Callable[[Scalar, Scalar, Scalar], Scalar]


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
        scales, parts = self._scales, self._scales.parts
        mma, b_parts = replace(self._mma, columns=self._mma.columns // parts), b.halves() if parts > 1 else (b,)
        has_two = scales.of_rows is not None and scales.of_columns is not None
        is_waited_twice = has_two and parts == 1  # so it must not release the stage itself
        step = _Step(mma, a, b_parts)
        first = step.started(0, None if is_waited_twice else release)
        held = onto._scales.for_step(scales, self._task, onto._step)
        sums, (by_row, by_column) = onto._sums, held.of_step(onto._step)
        if has_two:
            if not isinstance(first, Pending):  # mma.sync's last operands would be held across the branch, and spill
                first = _Finished(first.wait())
            sums, first, by_row = _added_if(held.are_extreme, step, sums, first, by_row, by_column)
        product = first.wait()
        if is_waited_twice and release is not None:
            release.release()
        return Promoted(step.added(sums, product, by_row, by_column, _at_once, release), onto._step + 1, held)


def promoting(mma: Any, scales: BlockScales | None, task: Task) -> Any:
    """The MMA for this task."""
    return mma if scales is None else Promoting(mma, scales, task)


@dataclass(frozen=True)
class _Finished:
    _product: Fragment

    def wait(self) -> Fragment:
        return self._product


@dataclass(frozen=True)
class _Step:
    mma: Any
    a: SharedTile
    b_parts: tuple[SharedTile, ...]

    def started(self, index: int, release: Any = None) -> Any:
        return self.mma.issue(self.a, self.b_parts[index], release=release if index == len(self.b_parts) - 1 else None)

    def added(
        self, sums: Fragment, first: Fragment, by_row: Factors, by_column: Factors, scaled: Scaling, release: Any = None
    ) -> Fragment:
        """`first` is the first part's product."""
        totals, share = [], len(by_column) // len(self.b_parts)
        for index, part in enumerate(sums.halves() if len(self.b_parts) > 1 else (sums,)):
            if index:  # or ptxas starts this product before the last has given up its registers
                end_basic_block(index)
            product = self.started(index, release).wait() if index else first
            totals.append(_added(part, product, by_row, by_column[index * share :][:share], scaled))
        return Fragment.side_by_side(totals)

    def added_in_turn(self, sums: Fragment, first: Any, by_row: Factors, by_column: Factors) -> Any:
        """The sums, the first product under way once more, and rows' scales of zero, with which it adds nothing."""
        sums = self.added(sums, first.wait(), by_row, by_column, _in_turn)
        if len(self.b_parts) > 1:
            end_basic_block(2)
            first = self.started(0)
        return sums, first, (convert(0, float32),) * len(by_row)


def _added(sums: Fragment, product: Fragment, by_row: Factors, by_column: Factors, scaled: Scaling) -> Fragment:
    terms, places = iter(product.registers), sums.layout.column_offsets()

    def add(total: Scalar, row: int, column: int) -> Scalar:
        of_column = by_column[places.index(column) % len(by_column)] if by_column else 1.0
        return total + scaled(convert(next(terms), float32), by_row[row] if by_row else 1.0, of_column)

    return sums.each(add).pinned()


def _at_once(term: Scalar, first: Scalar, second: Scalar) -> Scalar:
    return term * (first * second)


def _in_turn(term: Scalar, first: Scalar, second: Scalar) -> Scalar:
    """The smaller scale first, so that nothing overflows unless the result does."""
    is_less = abs(first) < abs(second)
    return term * select(is_less, first, second) * select(is_less, second, first)


@device_function
def _added_if(are_extreme: bool, step: _Step, sums: Fragment, first: Any, by_row: Factors, by_column: Factors) -> Any:
    """Scales whose product would leave float32's range multiply one by one. Others skip this while the MMA runs."""
    return step.added_in_turn(sums, first, by_row, by_column) if are_extreme else (sums, first, by_row)
