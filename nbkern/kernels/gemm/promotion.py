"""An MMA whose steps are made one by one and added into float32 sums, each times the scales of its block.

FP8 needs it even with no scales, since the tensor cores keep only some 14 bits of their own sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.block_scales import BlockScales, Factors
from nbkern.plan.dtypes import float32
from nbkern.tile import Fragment, SharedTile, convert
from nbkern.tile.experimental import Ring, Scalar, end_basic_block


@dataclass(frozen=True)
class Promoted:
    _sums: Fragment

    def wait(self) -> Fragment:
        return self._sums


@dataclass(frozen=True)
class Promoting:
    """A kernel parameter that is used as the `Wgmma` or `WarpMma` that it wraps."""

    mma: Any
    parts: int  # of a tile's columns; with two, a step's product needs half the registers
    scales: BlockScales

    def start(self, ring: Ring | None = None) -> Promoted:
        return Promoted(Fragment.zeros(self.mma.layout, float32))

    def issue(self, a: SharedTile, b: SharedTile, onto: Promoted, release: Any) -> Promoted:
        layout, mma = self.mma.layout, replace(self.mma, columns=self.mma.columns // self.parts)
        pairs = zip(b.halves(), onto._sums.halves(), strict=True) if self.parts > 1 else [(b, onto._sums)]
        by_row, width, totals = self.scales.by_row(release, layout), mma.layout.warp_columns, []
        for index, (b_part, sums) in enumerate(pairs):
            if index:  # or ptxas starts this product before the last has given up its registers
                end_basic_block()
            pending = mma.issue(a, b_part)
            by_column = self.scales.by_column(release, layout, index * width, width)
            product = pending.wait()
            if index == self.parts - 1:
                release.release()
            totals.append(_added(sums, product, by_row, by_column).pinned())
        return Promoted(Fragment.side_by_side(totals))


def _added(sums: Fragment, product: Fragment, by_row: Factors, by_column: Factors) -> Fragment:
    terms, places = iter(product.registers), sums.layout.column_offsets()

    def add(total: Scalar, row: int, column: int) -> Scalar:
        of_column = by_column[places.index(column) % len(by_column)] if by_column else 1.0
        return total + convert(next(terms), float32) * ((by_row[row] if by_row else 1.0) * of_column)

    return sums.each(add)
