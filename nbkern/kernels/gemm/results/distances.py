"""Stores scores in 16 bits, for a softmax's pass to finish: as distances below their row's largest in the tile.

A step is 1/736 for bfloat16 and 1/3712 for float16, which covers the type's whole range. It adds about 2% to the error
of rounding a bfloat16 result, or 7% for float16.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from nbkern import fast
from nbkern.kernels.gemm.results.normalizer import masked, over_row
from nbkern.plan.fusion import Distances
from nbkern.tile import Fragment, float32, int32, lane_index, minimum, uint16, when
from nbkern.tile.experimental import QUAD, Place, Scalar, StridedAccess, StridedArray, bind, elements, reinterpret

_integer = bind("integer")
_LOW_HALVES = 0x5410
_ROUNDER = 2.0**23  # added to a number, it leaves the nearest integer in the low bits


@dataclass(frozen=True)
class DistanceEncoder:
    """A kernel parameter."""

    plan: Distances
    tops: StridedArray  # a row for each tile across

    @classmethod
    def describe(cls, plan: Distances) -> DistanceEncoder:
        return cls(plan, StridedArray.describe(StridedAccess(float32)))

    def finish(self, scores: Fragment, place: Place, columns: Scalar) -> Fragment:
        """Beside a top that is not finite, the distances may be any."""
        scores, layout = masked(scores, columns - place.column), scores.layout
        rows, largest = layout.thread_rows(), functools.partial(elements.extreme, "max")
        tops = [over_row(largest, scores.row(row)) for row in range(len(rows))]
        with when(lane_index() % QUAD == 0):
            for row, top in zip(rows, tops, strict=True):
                self.tops[place.batch].store(place.column // layout.warp_columns, place.row + row, top)

        def encoded(score: Scalar, row: int, _: int) -> Scalar:
            steps = fast.fma(tops[row] - score, float(self.plan.steps), _ROUNDER)
            return reinterpret(minimum(steps, _ROUNDER + self.plan.FARTHEST), int32)

        words = (_integer.pick_bytes(*pair, order=_LOW_HALVES) for _, pair in scores.each(encoded).vectors())
        return Fragment(layout, uint16, tuple(reinterpret(word, int32) for word in words))
