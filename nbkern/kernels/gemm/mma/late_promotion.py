"""Hopper's promotion in which a step's last product is added only once the next stage has arrived.

A warpgroup cannot multiply while it adds, and the other warpgroup's product covers little more than the additions. So
all else in a step, such as waiting for its stage and reading its scales, is done while a product runs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.mma.block_scales import BlockScales
from nbkern.kernels.gemm.mma.promotion import added_at_once, added_in_turn, promoting
from nbkern.kernels.gemm.mma.staged_scales import StagedScales, StepScales
from nbkern.tile import Fragment, SharedTile, Wgmma, device_function, float32
from nbkern.tile.experimental import FullStage, Pending, Pipeline, Task


@dataclass(frozen=True)
class Unpromoted:
    """Sums in parts, and a product that is still to be added to one of them."""

    _sums: tuple[Fragment, ...]
    _product: Pending
    _scales: StepScales

    def wait(self) -> Fragment:
        return Fragment.side_by_side(self.added_to(-1)[0])

    def added_to(self, part: int) -> tuple[tuple[Fragment, ...], Fragment]:
        """The sums, and the spent product."""
        sums, product, scales = list(self._sums), self._product, self._scales
        if scales.by_row and scales.by_column:
            product, scales = _in_range(product, scales)
        done = product.wait()
        sums[part] = added_at_once(sums[part], done, scales.by_row, scales.by_column)
        return tuple(sums), done


@dataclass(frozen=True)
class LatePromoting:
    """It is used as the `Wgmma` that it wraps."""

    _mma: Wgmma
    _scales: StagedScales

    def start(self, ring: Pipeline) -> Unpromoted:
        parts, mma = self._scales.plan.parts, self._of_part
        nothing = mma.start(ring).changed(lambda it: Fragment.zeros(it.layout, it.dtype))
        sums = (Fragment.zeros(mma.layout, float32),) * parts
        return Unpromoted(sums, nothing, self._scales.ones().of_part(0, parts))

    def issue(self, a: SharedTile, b: SharedTile, onto: Unpromoted, release: FullStage) -> Unpromoted:
        plan, mma = self._scales.plan, self._of_part
        scales = self._scales.of(release) if plan.stages == 1 else None  # an only stage is released as it is issued
        for index, b_part in enumerate(b.halves() if plan.parts > 1 else [b]):
            sums, spent = onto.added_to(index - 1)
            product = mma.issue(a, b_part, mma.start_over(spent), release if index == plan.parts - 1 else None)
            scales = scales or self._scales.of(release)
            onto = Unpromoted(sums, product, scales.of_part(index, plan.parts))
        return onto

    @property
    def _of_part(self) -> Wgmma:
        return replace(self._mma, columns=self._scales.plan.part_columns)


def hopper_promoting(mma: Wgmma, scales: StagedScales | BlockScales | None, task: Task) -> Any:
    """The MMA for this task."""
    return LatePromoting(mma, scales) if isinstance(scales, StagedScales) else promoting(mma, scales, task)


@device_function
def _in_range(product: Pending, scales: StepScales) -> tuple[Pending, StepScales]:
    """With scales that can be multiplied first. The branch comes before the wait, so the product hides it."""
    if scales.are_moderate:
        return product, scales
    return _scaled_in_turn(product, scales), scales.ones()


def _scaled_in_turn(product: Pending, scales: StepScales) -> Pending:
    return product.changed(
        lambda done: added_in_turn(Fragment.zeros(done.layout, float32), done, scales.by_row, scales.by_column)
    )
