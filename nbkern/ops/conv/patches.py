"""A transposed convolution with many subgrids that all have the same number of taps.

The subgrids are then the channels of one convolution of stride 1, and a copy lays its pixels out as patches.
"""

from __future__ import annotations

import math

from nbkern.ops.arrays import convert
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv import subgrids
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.conv.routes import Slides
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.plan.im2col import Slide
from nbkern.plan.traced import least
from nbkern.plan.view import View

_FEW_SUBGRIDS = 16


def serve(slides: Slides) -> bool:
    are_even = all(it.taps % it.stride == 0 and it.dilation == 1 and _span(it) + it.first > 0 for it in slides)
    return are_even and math.prod(it.stride for it in slides) > _FEW_SUBGRIDS


def scatter(program: ProgramBuilder, source: Source, filters: View, slides: Slides, c: View, method: Method) -> Outcome:
    program.reasons.append("One product makes all subgrids, as if they were channels.")
    (groups, count), strides = filters.shape[:2], [it.stride for it in slides]
    inner = tuple(Slide(it.pixels, it.taps // it.stride, 1, 1, 0) for it in slides)
    wide, pixels = _by_subgrid(program, filters, inner, method), (c.shape[0], *map(_span, inner))
    made = program.contiguous((*pixels, groups, *strides, count), c.dtype)
    outputs = Outputs(made.reshaped((*pixels, groups * wide.shape[1])))
    outcome = subgrids.scatter(program, source, wide, inner, outputs, method)
    _lay_out(program, made, slides, c, method)
    return outcome


def _span(slide: Slide) -> int:
    """Of the pixels that the taps reach, padding included."""
    return (slide.pixels - 1) * slide.stride + slide.taps


def _by_subgrid(program: ProgramBuilder, filters: View, inner: Slides, method: Method) -> View:
    rank = len(inner)
    for axis, it in reversed(list(enumerate(inner, 2))):
        filters = filters.split(axis, it.taps)
    filters = filters.permuted((0, *range(3, 2 * rank + 2, 2), 1, *range(2, 2 * rank + 2, 2), 2 * rank + 2))
    packed = program.contiguous(filters.shape, method.dtype)
    convert(program, filters, packed, "repack weight by taps")
    return packed.reshaped((packed.shape[0], math.prod(packed.shape[1 : rank + 2]), *packed.shape[rank + 2 :]))


def _lay_out(program: ProgramBuilder, made: View, slides: Slides, c: View, method: Method) -> None:
    rank, spans = len(slides), tuple(map(_span, slides))
    kept = [least(size, span + it.first) for it, span, size in zip(slides, spans, c.shape[1:], strict=False)]
    if tuple(kept) != c.shape[1:-1]:
        Outputs(c).sum_no_terms(program, method.dtype)
    is_cropped = tuple(kept) != spans
    for axis, count in enumerate(kept, 1):
        c = c.along(axis, 0, count)
    whole = program.matrices((c.shape[0], *spans, c.shape[-1]), c.dtype) if is_cropped else c
    target = whole.split(-1, made.shape[rank + 1])
    for axis in range(rank, 0, -1):
        target = target.split(axis, made.shape[axis])
    order = (0, *range(1, 2 * rank, 2), 2 * rank + 1, *range(2, 2 * rank + 1, 2), 2 * rank + 2)
    convert(program, made, target.permuted(order), "lay the patches out")
    if is_cropped:
        for axis, (it, count) in enumerate(zip(slides, kept, strict=True), 1):
            whole = whole.along(axis, -it.first, count)
        convert(program, whole, c, "crop the padding")
