"""A deformable attention call, checked and brought to the form that its kernels take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from nbkern.kernels.deformable.plan import LISTED_LEVELS, Sampling, Windowed
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.deformable.shapes import Extents, Sizes, sampled
from nbkern.ops.repack import contiguous_copy
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import counts_argument, has_vectors, is_plain, strided
from nbkern.plan.tiles import MAX_STRIDE
from nbkern.plan.view import View

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    extents: Extents
    value: View
    locations: View
    weights: View
    sizes: Sizes | None
    sizes_array: View | None  # where the parameters cannot hold them
    starts_array: View | None  # likewise: each level's first point, if they differ in their numbers of points

    @classmethod
    def of(cls, program: ProgramBuilder, extents: Extents, sizes: Sizes | None, kernel: Sampling) -> Problem:
        """What the kernels cannot read in place is repacked."""
        value, locations, weights = sampled(program.named)
        locations, weights = as_matrices(locations, weights, extents)
        if not (
            has_vectors(value, kernel.vec)
            and _is_near(value, 1)
            and (not isinstance(kernel, Windowed) or _suits_tma(value))
        ):
            value = contiguous_copy(program, value, "repack value")
        if not (has_vectors(locations, 2) and _is_near(locations, 3, 4)):
            locations = contiguous_copy(program, locations, "repack sampling_locations")
        if not (is_plain(weights) and _is_near(weights, 3, 4)):
            weights = contiguous_copy(program, weights, "repack attention_weights")
        if sizes is not None and len(sizes) <= LISTED_LEVELS:
            return cls(extents, value, locations, weights, sizes, None, None)
        table = program.named["spatial_shapes"]
        plain = table if is_plain(table) else contiguous_copy(program, table, "repack spatial_shapes")
        return cls(extents, value, locations, weights, sizes, plain, program.named.get("points_per_level"))

    def arguments(self, per_tile: int, side_by_side: int = 1, channel_parts: int = 1) -> Arguments:
        """Those that every kernel takes. A tile has `per_tile` teams, of `side_by_side` heads."""
        extents = self.extents
        query_tiles = ceil_div(extents.queries * side_by_side, per_tile)
        shape = (extents.batch, extents.heads // side_by_side, query_tiles, channel_parts)
        if (tiles := math.prod(shape)) > MAX_COUNT:
            raise ValueError(
                f"The queries and heads make {tiles:,} tiles, and {MAX_COUNT:,} is the most; split the call."
            )
        listed = () if self.sizes_array else self.sizes or ()
        pyramid = {"count": extents.levels, "pixels": extents.pixels, "array": counts_argument(self.sizes_array)}
        teams = {
            "tiles": tiles,
            "shape": divisors(shape, len(shape) - 1),
            "side_by_side": divisor(side_by_side),
            "queries": extents.queries,
            "per_tile": per_tile,
        }
        return {
            "value": by_head(self.value),
            "points": points_argument(self.locations, self.weights) | self._starts_argument(),
            "pyramid": pyramid | sizes_argument(listed),
            "teams": teams,
        }

    def work(self, kernel: Sampling) -> Work:
        extents = self.extents
        rounds = extents.batch * extents.queries * extents.heads * extents.rounds(kernel.round)
        terms = 4 * kernel.round * rounds * max(extents.channels, kernel.channels)
        return Work(scalar_multiply_adds=terms, bytes_moved=terms * kernel.dtype.itemsize)

    def _starts_argument(self) -> Arguments:
        if not isinstance(counts := self.extents.points, tuple):
            return {}
        listed = list(accumulate((*counts, *[0] * LISTED_LEVELS)[:LISTED_LEVELS], initial=0))
        return {"starts": {"listed": numbered(listed), "array": counts_argument(self.starts_array)}}


def _is_near(view: View, *axes: int) -> bool:
    """Whether 32 bits hold the strides of these axes."""
    return all(abs(view.strides[axis]) <= MAX_COUNT or view.shape[axis] == 1 for axis in axes)


def _suits_tma(value: View) -> bool:
    """Its pixels' stride is already known to be short, but a row of them must not be too long either."""
    strides = [stride for length, stride in zip(value.shape, value.strides, strict=True) if length > 1]
    return all(0 < stride < MAX_STRIDE for stride in strides) and value.shape[1] * value.strides[1] < MAX_STRIDE


def with_heads(result: View, extents: Extents) -> View:
    """(batch, queries, heads * channels) as (batch, queries, heads, channels)."""
    step = result.strides[-1]
    shape = (*result.shape[:2], extents.heads, extents.channels)
    return result.restrided(shape, (*result.strides[:2], extents.channels * step, step))


def by_head(array: View) -> Arguments:
    """For a (batch, pixels or queries, heads, channels) array, as a matrix for each head."""
    return strided(array.permuted((0, 2, 1, 3)))


def as_matrices(locations: View, weights: View, extents: Extents) -> tuple[View, View]:
    """With two axes of points: a row for each level if the levels have as many, and else one row."""
    if len(weights.shape) == 5:
        return locations, weights
    rows = 1 if extents.is_ragged else extents.levels
    columns = weights.shape[3] // rows

    def split(view: View) -> View:
        shape = (*view.shape[:3], rows, columns, *view.shape[4:])
        return view.restrided(shape, (*view.strides[:3], columns * view.strides[3], *view.strides[3:]))

    return split(locations), split(weights)


def points_argument(locations: View, weights: View) -> Arguments:
    arrays = {"locations": locations.restrided(locations.shape[:-1], locations.strides[:-1]), "weights": weights}
    return {name: strided(view) for name, view in arrays.items()}


def sizes_argument(sizes: Sizes) -> Arguments:
    heights, widths = zip(*sizes, *[(0, 0)] * (LISTED_LEVELS - len(sizes)), strict=True)
    return {"heights": numbered(heights), "widths": numbered(widths)}
