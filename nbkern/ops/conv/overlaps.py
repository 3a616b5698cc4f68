"""A small transposed convolution with a stride, whose subgrids would each leave the card half idle.

One product makes every pixel's whole patch in scratch, and a pass adds those up where they overlap.
"""

from __future__ import annotations

import math

from nbkern.kernels.gemm.conv.plan import THREADS, Overlaps
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv import implicit
from nbkern.ops.conv.copies import rearrange
from nbkern.ops.conv.maps import Outputs, Source, as_volumes
from nbkern.ops.conv.routes import Slides, route_for
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.epilogues import epilogue_argument
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors
from nbkern.plan.dtypes import float32
from nbkern.plan.im2col import Slide
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import has_vectors, strided
from nbkern.plan.view import View, merge_axes

_MOST_BYTES = 2**18  # of patches, for each SM. They then stay in L2


def serve(program: ProgramBuilder, x: View, filters: View, slides: Slides, c: View, method: Method) -> bool:
    (groups, count, *taps, _), (path, dtype) = filters.shape, method.on(program.card)
    if path == "portable" or dtype.bits != 16 or method.config != GemmConfig() or groups > 1 or len(slides) > 2:
        return False
    size = float32.bytes_of(math.prod((*x.shape[:-1], *taps, count)))
    return (
        any(it.taps > it.stride > 1 for it in slides)
        and all(it.dilation == 1 for it in slides)
        and count % Overlaps.VEC == 0
        and route_for(filters, method) is implicit
        and size <= program.room_for(_MOST_BYTES * program.card.sms)
        and c.layout.size <= MAX_COUNT
    )


def scatter(
    program: ProgramBuilder, source: Source, filters: View, slides: Slides, outputs: Outputs, method: Method
) -> Outcome:
    """The outputs must not reduce."""
    program.reasons.append("The subgrids are small, so one product makes each pixel's patch, and a pass adds those up.")
    pixels, count = source.x.shape[:-1], filters.shape[1]
    patches = program.contiguous((*pixels, math.prod(filters.shape[2:-1]), count), float32)
    one_tap = tuple(Slide(it.pixels, 1, 1, 1, 0) for it in slides)
    made = Outputs(patches.reshaped((*pixels, math.prod(patches.shape[-2:]))))
    outcome = implicit.correlate(program, source, _by_tap(program, filters), one_tap, made, method)

    if len(slides) == 1:
        patches, slides = patches.with_axis(1), (Slide(1, 1, 1, 1, 0), *slides)
    outputs = outputs.map_views(as_volumes)
    epilogue, vec = outputs.epilogue.as_epilogue() if outputs.epilogue else None, Overlaps.VEC
    plan = Overlaps(outputs.c.dtype, all(has_vectors(c, vec) for c in outputs.stored), epilogue)
    axes = ({"stride": divisor(it.stride), "before": -it.first, "taps": it.taps, "pixels": it.pixels} for it in slides)
    order, threads = (*outputs.c.shape[:-1], count // vec), outputs.c.layout.size // vec
    arguments = {
        "patches": strided(patches),
        "axes": numbered([*axes][::-1]),
        "order": divisors(order, 3),
        "count": threads,
    }
    with epilogue_argument(program, outputs.epilogue, outputs.c.shape, plan.TILING, (1, 1), float32) as argument:
        arguments["results"] = {"targets": numbered(map(strided, outputs.stored)), "epilogue": argument}
        work = Work(bytes_moved=patches.layout.span[1])
        program.launch("gemm.conv.overlaps", plan, ceil_div(threads, THREADS), arguments, "add the patches", work)
    return outcome


def _by_tap(program: ProgramBuilder, filters: View) -> View:
    """As filters of one tap: for each of the given taps, all of them."""
    by_tap, rank = filters.with_moved_axis(1, -2), len(filters.shape) - 3
    (merged,) = merge_axes([by_tap], rank + 2)
    if len(merged.shape) > 2:
        merged = program.matrices((math.prod(by_tap.shape[:-1]), by_tap.shape[-1]), filters.dtype, "column")
        target = merged.mT
        for length in by_tap.shape[:-2]:
            target = target.split(-1, length)
        rearrange(program, by_tap.with_moved_axis(-1, 0), target, "repack weight by taps")
    for _ in range(rank):
        merged = merged.with_axis(1)
    return merged.with_axis(0)
