"""A deformable attention call, checked and brought to the form that its kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.deformable.shapes import Extents, Sizes
from nbkern.ops.repack import contiguous_copy
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors
from nbkern.plan.deformable import LISTED_LEVELS, ROUND, Sampling
from nbkern.plan.program import Work
from nbkern.plan.strided import StridedAccess, counts_argument, has_runs, is_plain
from nbkern.plan.view import View

Arguments = dict[str, Any]
TUNE = {"side": 1, "inner": False, "strips": True}


@dataclass(frozen=True)
class Problem:
    extents: Extents
    value: View
    locations: View
    weights: View
    sizes: Sizes | None
    sizes_array: View | None  # where the parameters cannot hold them

    @classmethod
    def of(
        cls, program: ProgramBuilder, extents: Extents, inputs: Sequence[View], sizes: Sizes | None, run: int
    ) -> Problem:
        """What the kernels cannot read in place is repacked."""
        value, locations, weights, *array = inputs
        if not (has_runs(value, run) and abs(value.strides[1]) <= MAX_COUNT):
            value = contiguous_copy(program, value, "repack value")
        if not has_runs(locations, 2):
            locations = contiguous_copy(program, locations, "repack sampling_locations")
        if not is_plain(weights):
            weights = contiguous_copy(program, weights, "repack attention_weights")
        if sizes is not None and len(sizes) <= LISTED_LEVELS:
            return cls(extents, value, locations, weights, sizes, None)
        plain = array[0] if is_plain(array[0]) else contiguous_copy(program, array[0], "repack spatial_shapes")
        return cls(extents, value, locations, weights, sizes, plain)

    def arguments(self, kernel: Sampling, channel_parts: int) -> Arguments:
        """Those that every kernel takes."""
        extents = self.extents
        side = math.gcd(TUNE["side"], extents.heads)
        groups = extents.heads // side
        inner = groups if TUNE["inner"] else 1
        shape = (extents.batch, groups // inner, ceil_div(extents.queries * side, kernel.teams), inner, channel_parts)
        listed = () if self.sizes_array else self.sizes or ()
        pyramid = {"count": extents.levels, "pixels": extents.pixels, "array": counts_argument(self.sizes_array)}
        teams = {
            "tiles": math.prod(shape),
            "shape": divisors(shape, len(shape) - 1),
            "side_by_side": divisor(side),
            "queries": extents.queries,
            "queries_are_pixels": extents.queries == extents.pixels and TUNE["strips"],
        }
        return {
            "value": by_head(self.value),
            "points": points_argument(self.locations, self.weights),
            "pyramid": pyramid | sizes_argument(listed),
            "teams": teams,
        }

    def work(self, kernel: Sampling) -> Work:
        extents = self.extents
        rounds = extents.batch * extents.queries * extents.heads * extents.levels * ceil_div(extents.points, ROUND)
        terms = 4 * ROUND * rounds * max(extents.channels, kernel.channels)
        return Work(scalar_multiply_adds=terms, bytes_moved=terms * kernel.dtype.itemsize)


def with_heads(result: View, extents: Extents) -> View:
    """(batch, queries, heads * channels) as (batch, queries, heads, channels)."""
    step = result.strides[-1]
    shape = (*result.shape[:2], extents.heads, extents.channels)
    return result.restrided(shape, (*result.strides[:2], extents.channels * step, step))


def by_head(array: View) -> Arguments:
    """For a (batch, pixels or queries, heads, channels) array, as a matrix for each head."""
    return StridedAccess(array.dtype).argument(array.permuted((0, 2, 1, 3)))


def points_argument(locations: View, weights: View) -> Arguments:
    arrays = {"locations": locations.restrided(locations.shape[:-1], locations.strides[:-1]), "weights": weights}
    return {name: StridedAccess(view.dtype).argument(view) for name, view in arrays.items()}


def sizes_argument(sizes: Sizes) -> Arguments:
    padded = sizes + ((0, 0),) * (LISTED_LEVELS - len(sizes))
    return {
        name: {str(i): size[axis] for i, size in enumerate(padded)} for axis, name in enumerate(("heights", "widths"))
    }
