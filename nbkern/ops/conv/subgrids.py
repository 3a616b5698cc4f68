"""A transposed convolution, which is also the gradient of a convolution's input, with no products of inserted zeros.

The result's pixels that are a stride apart make a subgrid. All of them take the same taps, so each subgrid is a
convolution of stride 1 that walks those taps backwards.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.conv.routes import correlate, route_for
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.im2col import Slide
from nbkern.plan.view import View

MOST_SUBGRIDS = 4096


class _Subgrid(NamedTuple):
    """Along one axis."""

    pixels: tuple[int, int, int]  # the first, their number and their distance
    taps: tuple[int, int, int]
    slide: Slide


def scatter(
    program: ProgramBuilder, source: Source, filters: View, slides: tuple[Slide, ...], outputs: Outputs, method: Method
) -> Outcome:
    """`slides` are over the outputs, which must not reduce unless all strides are 1."""
    sizes = outputs.c.shape[1:-1]
    if (count := math.prod(min(it.stride, it.taps) for it in slides)) > MOST_SUBGRIDS:
        raise ValueError(f"The strides and taps make {count:,} subgrids, a launch each; {MOST_SUBGRIDS:,} is the most.")
    axes = list(map(_subgrids, slides, sizes))
    if any(sum(it.pixels[1] for it in own) < size for own, size in zip(axes, sizes, strict=True)):
        outputs.sum_no_terms(program, method.dtype)  # some pixels are between all taps
    grids, route = list(itertools.product(*axes)), route_for(filters, method)
    if len(grids) > 1:
        program.reasons.append(f"The strides cut the result into {len(grids)} subgrids, each with its own taps.")
        source, filters = route.prepared(program, source, filters, method)
    outcomes: list[Outcome] = []
    for grid in program.in_turn(grids):
        own, taps = outputs, filters
        for axis, it in enumerate(grid, 1):
            own, taps = _along(own, axis, it.pixels), taps.along(axis + 1, *it.taps)
        outcomes.append(correlate(program, source, taps, tuple(it.slide for it in grid), own, method))
    return outcomes[0] if outcomes else ("portable", None)


def _subgrids(slide: Slide, size: int) -> list[_Subgrid]:
    """Those that have pixels and taps."""
    stride, common = slide.stride, math.gcd(slide.stride, slide.dilation)
    found, period = [], stride // common
    for tap in range(min(period, slide.taps)):
        place = slide.first + tap * slide.dilation
        first, pixel = place // stride, place % stride
        if pixel < size:
            pixels, taps = ceil_div(size - pixel, stride), ceil_div(slide.taps - tap, period)
            backwards = Slide(pixels, taps, 1, -slide.dilation // common, -first)
            found.append(_Subgrid((pixel, pixels, stride), (tap, taps, period), backwards))
    return found


def _along(outputs: Outputs, axis: int, pixels: tuple[int, int, int]) -> Outputs:
    return outputs.map_views(lambda view: view.along(axis, *pixels))
