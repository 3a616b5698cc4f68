"""Plans the windows of the "tma" algorithm."""

from __future__ import annotations

import math
from dataclasses import replace

from nbkern.kernels.deformable.plan import LISTED_LEVELS, SQUARE_ROWS, Windowed
from nbkern.ops.deformable.problem import Arguments, Problem, sizes_argument
from nbkern.plan.arithmetic import round_up
from nbkern.plan.tiles import MAX_BOX, boxes_argument
from nbkern.plan.view import View

_MARGIN = 14  # pixels; half of it on each side


def windows_argument(problem: Problem, kernel: Windowed) -> Arguments:
    value, sizes = problem.value, problem.sizes
    assert sizes is not None
    finest, pitch = max(height * width for height, width in sizes), value.strides[1]
    sources = {str(level): {"map": None, "bytes": 0} for level in range(LISTED_LEVELS)}
    boxes, start = [], 0
    for level, (height, width) in enumerate(sizes):
        boxes.append(_box(height, width, math.sqrt(height * width / finest), kernel))
        if height * width:
            first = View(replace(value.pointer, offset=value.pointer.offset + start * pitch), value.layout)
            shape = (value.shape[0], height, width, *value.shape[2:])
            image = first.restrided(shape, (value.strides[0], width * pitch, *value.strides[1:]))
            sources[str(level)] = boxes_argument(image, (1, *boxes[-1], 1, kernel.channels))
        start += height * width
    return {"sources": sources} | sizes_argument(tuple(boxes))


def _box(height: int, width: int, scale: float, kernel: Windowed) -> tuple[int, int]:
    """The whole level with its border, or else a square of queries at this level's scale, with a margin."""
    height, width = min(height + 2, MAX_BOX), min(round_up(width + 2, 2), MAX_BOX)
    if height * width <= kernel.window_pixels:
        return height, width
    rows, columns = (round(side * scale) + _MARGIN for side in (SQUARE_ROWS, kernel.teams / SQUARE_ROWS))
    columns = min(round_up(columns, 2), width)
    return min(rows, height, kernel.window_pixels // columns), columns
