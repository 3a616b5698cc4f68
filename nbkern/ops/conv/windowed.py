"""Plans the tensor cores' kernel for small groups, such as a ResNeXt's or a depthwise layer's.

It takes 16-bit, channels-last groups with as many filters as channels, one or two axes, up to 9 taps, and a multiple of
16 channels in all.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

from nbkern.kernels.gemm.conv.plan import Windowed
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.folding import Folding
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.epilogues import epilogue_argument
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors, round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float32
from nbkern.plan.im2col import Slide, lies_in_chunks, slide_argument
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import has_vectors, is_plain, strided
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import atomic, most
from nbkern.plan.view import View

_WIDTHS = 1, 2, 4, 8, 16, 32  # of a group
_LONGEST_STRIDE, _LONGEST_REACH = 2, 4  # beyond these, little of a window is read more than once
_NARROWER = 48  # channels of a slab
_TILE_PIXELS = 64  # that could be loaded in the time it takes to pass from one tile to the next


def serves(
    source: Source, filters: View, slides: tuple[Slide, ...], outputs: Outputs, method: Method, card: Card
) -> bool:
    (groups, count, *taps, channels), x, (path, dtype) = filters.shape, source.x, method.on(card)
    if path == "portable" or dtype.bits != 16 or method.config != GemmConfig() or source.prologue or outputs.reduces:
        return False
    return (
        groups > 1
        and count == channels
        and channels in _WIDTHS
        and len(slides) <= 2
        and 1 < math.prod(taps) <= Windowed.MOST_TAPS
        and all(it.stride <= _LONGEST_STRIDE and it.reach <= _LONGEST_REACH for it in slides)
        and filters.dtype == dtype
        and is_plain(filters)
        and lies_in_chunks(x, dtype)
        and x.shape[-1] % Windowed.SIDE == 0
        and all(has_vectors(c, Windowed.VEC) for c in outputs.stored)
        and all(map(Folding(1).takes, (*outputs.stored, *outputs.operands)))
        and most(x.layout.span[1] // CHUNK, *map(abs, filters.strides)) <= MAX_COUNT
    )


def correlate(
    program: ProgramBuilder, source: Source, filters: View, slides: tuple[Slide, ...], outputs: Outputs, method: Method
) -> Outcome:
    x, outputs, width = source.x, outputs.map_views(Folding(1)), int(filters.shape[-1])
    across, along = (Slide(1, 1, 1, 1, 0), *slides)[-2:]
    if len(slides) == 1:
        x, filters = x.with_axis(1), filters.with_axis(2)
    if across.dilation < 0:  # a warp goes downwards
        filters = filters.along(2, across.taps - 1, across.taps, -1)
        across = across._replace(dilation=-across.dilation, first=across.lowest)
    taps, depth = (int(across.taps), int(along.taps)), max(width, Windowed.SIDE)
    rolled = taps[0] if across.stride == across.dilation == 1 else 1
    epilogue = outputs.epilogue.as_epilogue() if outputs.epilogue else None
    fits_narrower = depth == Windowed.SIDE and x.shape[-1] % Windowed.WIDEST and x.shape[-1] % _NARROWER == 0
    slab = _NARROWER if fits_narrower else Windowed.WIDEST
    plan = Windowed(x.dtype, taps, rolled, depth, _way_to_load(filters), slab, outputs.c.dtype, epilogue)

    lengths, steps = (x.shape[0], across.pixels, along.pixels), [(it.stride, it.reach) for it in (across, along)]
    tile = [_tile_length(axis, *lengths, *steps[0], *steps[1]) for axis in range(3)]
    box = [tile[0], *(_span(count, *it) for count, it in zip(tile[1:], steps, strict=True))]
    tiles, slabs = list(map(ceil_div, lengths, tile)), ceil_div(x.shape[-1], slab)
    room = most(program.card.sms * plan.block.resident_on(program.card) // slabs, 1)
    teams = ceil_div(math.prod(tiles), ceil_div(math.prod(tiles), room))
    rows = _offsets(across)[: taps[0] // rolled]
    window = {
        "array": strided(x),
        "taps": numbered((row * box[2] + column) * plan.pitch for row in rows for column in _offsets(along)),
        "axes": numbered(map(slide_argument, (along, across), x.shape[2:0:-1])),
        "tiles": _box(tiles),
        "tile": numbered(tile[::-1]),
        "runs": divisor(ceil_div(tile[2], plan.RUN)),
        "box": _box(box),
        "images": lengths[0],
    }
    arguments = {
        "window": window,
        "filters": {"array": strided(filters), "width": divisor(width), "count": x.shape[-1]},
        "slabs": divisor(slabs),
        "teams": teams,
    }
    program.reasons.append("The groups are small, so a warp keeps 16 filters, and slides them over a window.")
    terms, moved = math.prod(taps) * depth, (x.layout.size + outputs.c.layout.size) * x.dtype.itemsize
    work = Work.on_path("sm80", outputs.c.layout.size * terms, moved)
    with epilogue_argument(program, outputs.epilogue, outputs.c.shape, plan.TILING, (1, 1), float32) as argument:
        arguments["results"] = {"targets": numbered(map(strided, outputs.stored)), "epilogue": argument}
        program.launch("gemm.conv.windowed", plan, slabs * teams, arguments, "convolve", work)
    return "sm80", None


def _way_to_load(filters: View) -> Literal["chunks", "pairs", "elements", "diagonal"]:
    if filters.shape[-1] > Windowed.SIDE and has_vectors(filters, CHUNK // filters.dtype.itemsize):
        return "chunks"
    return "diagonal" if filters.shape[-1] == 1 else "pairs" if has_vectors(filters, 2) else "elements"


def _box(shape: list[int]) -> dict[str, Any]:
    return {"lengths": divisors(shape, 2), "count": math.prod(shape)}


def _offsets(slide: Slide) -> list[int]:
    return [slide.first - slide.lowest + tap * slide.dilation for tap in range(slide.taps)]


def _span(pixels: int, stride: int, reach: int) -> int:
    return (pixels - 1) * stride + reach + 1


@atomic
def _tile_length(axis: int, *sizes: int) -> int:
    return _tile(*sizes)[axis]


@functools.lru_cache(256)
def _tile(images: int, height: int, width: int, down: int, reach_down: int, along: int, reach: int) -> tuple[int, ...]:
    """The images, rows and columns with which the least is loaded and multiplied."""

    def evened(length: int, longest: int) -> int:
        return ceil_div(length, ceil_div(length, longest))

    costs = {}
    for columns in {evened(width, it) for it in range(1, min(width, Windowed.MOST_PIXELS) + 1)}:
        line = _span(columns, along, reach)
        if (most_rows := (Windowed.MOST_PIXELS // line - reach_down - 1) // down + 1) > 0:
            rows = evened(height, most_rows)
            loaded = line * _span(rows, down, reach_down)
            for count in {evened(images, it) for it in range(1, Windowed.MOST_PIXELS // loaded + 1)}:
                tile, band = (count, rows, columns), round_up(count * round_up(columns, Windowed.RUN), Windowed.SIDE)
                each = count * loaded + band * rows + _TILE_PIXELS
                costs[tile] = each * math.prod(map(ceil_div, (images, height, width), tile))
    return min(sorted(costs), key=costs.__getitem__)
