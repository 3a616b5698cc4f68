"""A convolution with few filters, whose time would go into loading the images once for each tap.

The taps of one axis become further filters, so the product has that many times fewer terms and more columns. A
reduction then adds up each pixel's columns from its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from nbkern.ops.arrays import launch_reduction
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.copies import in_lines, rearrange
from nbkern.ops.conv.maps import Outputs
from nbkern.ops.gemm import epilogues
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.plan.arithmetic import round_up
from nbkern.plan.dtypes import float32
from nbkern.plan.im2col import Slide
from nbkern.plan.traced import atomic, gcd
from nbkern.plan.view import View

Slides = tuple[Slide, ...]

# On Hopper, in the time of an SM's multiply-add
_LOADED_TERM = 120  # a narrower tile is no quicker
_STORED_SUM = 800  # its way into scratch and back
_STEP = 64  # channels; TMA takes about as long for fewer
_LAUNCHES = 15e6
_MOST_BYTES = 2**28  # of scratch


def axis_for(program: ProgramBuilder, filters: View, slides: Slides, outputs: Outputs, method: Method) -> int | None:
    """Whose taps are worth making filters of."""
    (groups, count, *_), (path, dtype) = filters.shape, method.on(program.card)
    if path != "sm90" or dtype.bits != 16 or method.config != GemmConfig() or outputs.reduces or groups > 1:
        return None
    if filters.shape[-1] < _STEP // 2:
        return None
    sizes = math.prod(outputs.c.shape[:-1]), math.prod(filters.shape[2:-1]) * round_up(filters.shape[-1], _STEP), count
    along = (number for it in slides for number in (it.taps, _reached(it).pixels / it.pixels))
    axis = int(_best_axis(program.card.sms, program.room_for(_MOST_BYTES), *sizes, *along))
    return None if axis < 0 else axis


@atomic
def _best_axis(sms: int, room: int, pixels: int, terms: int, count: int, *along: float) -> int:
    """`along` has each axis's taps, and the factor by which its pixels would grow."""
    costs: dict[int, float] = {-1: terms * max(count, _LOADED_TERM)}
    for axis, (taps, growth) in enumerate(zip(along[::2], along[1::2], strict=True)):
        if taps > 1 and float32.itemsize * pixels * growth * taps * count <= room:
            each = terms / taps * max(taps * count, _LOADED_TERM) + taps * count * _STORED_SUM
            costs[axis] = growth * each + _LAUNCHES * sms / pixels
    return min(costs, key=costs.__getitem__)


def correlate(
    program: ProgramBuilder,
    filters: View,
    slides: Slides,
    axis: int,
    outputs: Outputs,
    multiply: Callable[[View, Slides, Outputs], Outcome],
) -> Outcome:
    slide, reached, c = slides[axis], _reached(slides[axis]), outputs.c
    program.reasons.append(f"With only {c.shape[-1]} filters, the {slide.taps} taps of an axis become further ones.")
    by_tap = filters.with_moved_axis(2 + axis, 1).with_axis(3 + axis)
    wide = in_lines(program, (1, slide.taps * c.shape[-1], *by_tap.shape[3:]), filters.dtype)
    rearrange(program, by_tap, wide.split(1, slide.taps), "repack weight by taps")
    made = program.matrices((*c.shape[: 1 + axis], reached.pixels, *c.shape[2 + axis : -1], wide.shape[1]), float32)
    outcome = multiply(wide, (*slides[:axis], reached, *slides[axis + 1 :]), Outputs(made))

    first, step = (slide.first - slide.lowest) // reached.stride, slide.stride // reached.stride
    terms = made.along(1 + axis, first, slide.pixels, step).split(-1, slide.taps)
    apart = terms.strides[-2] + slide.dilation // reached.stride * made.strides[1 + axis]
    terms = terms.restrided(terms.shape, (*terms.strides[:-2], apart, terms.strides[-1]))
    sums = program.matrices(c.shape, float32) if outputs.epilogue else c
    launch_reduction(program, "sum", terms, (len(c.shape) - 1,), sums, float32, float32)
    if outputs.epilogue:
        epilogues.apply_by_rows(program, sums, outputs.epilogue, float32, "run the epilogue")
    return outcome


def _reached(slide: Slide) -> Slide:
    """With one tap, and a pixel for each place that any of these may read."""
    step = gcd(slide.stride, slide.dilation)
    return Slide(((slide.pixels - 1) * slide.stride + slide.reach) // step + 1, 1, step, 1, slide.lowest)
