"""What both kernels ask of the host: axes in the order to walk them, short enough to count in 32 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from nbkern.kernels.arrays.plan import Access
from nbkern.plan.arithmetic import MAX_LENGTH, divisors, round_up
from nbkern.plan.program import numbered
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import gcd
from nbkern.plan.view import View

MOST_ELEMENTS = 2**40  # each MAX_LENGTH of them take a launch


def check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"The shape {shape} has more than {MOST_ELEMENTS:,} elements, which is the most.")


def distance(view: View, axis: int) -> float:
    """Between neighbours. Along an axis on which all are the same, they count as furthest."""
    return abs(view.strides[axis]) or math.inf


def furthest_first(view: View, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -distance(view, axis))


def pieces(views: Sequence[View], axes: range) -> Iterator[Sequence[View]]:
    """Cuts some axes that the views share, in C order, until each piece has MAX_LENGTH elements on them or fewer."""
    shape = views[0].shape
    if math.prod(shape[axis] for axis in axes) <= MAX_LENGTH:
        yield views
        return
    axis = next(axis for axis in axes if shape[axis] > 1)
    half = round_up(shape[axis] // 2, CHUNK if shape[axis] > 2 * CHUNK else 1)  # which keeps vectors aligned
    for start, length in ((0, half), (half, shape[axis] - half)):
        yield from pieces([view.along(axis, start, length) for view in views], axes)


def access_of(view: View, axis: int, vec: int) -> Access:
    """To vectors along that axis."""
    if vec == 1:
        return "strided"
    if view.strides[axis] != view.dtype.itemsize:
        return "strided" if view.strides[axis] else "same"
    others = (stride for at, stride in enumerate(view.strides) if at != axis)
    return "vector" if gcd(view.layout.alignment, *others) % (vec * view.dtype.itemsize) == 0 else "strided"


def walk_argument(shape: Sequence[int], vec: int) -> dict[str, Any]:
    """For a `Walk` with vectors along the last axis."""
    counts = (*shape[:-1], shape[-1] // vec)
    return {"lengths": divisors(counts[1:], len(shape) - 1), "count": math.prod(counts), "tail": shape[-1] % vec}


def walked_array(view: View, order: Sequence[int], axis: int, vec: int) -> dict[str, Any]:
    """For an `Array` that moves along its axes in this order, and has vectors along `axis`."""
    strides = (view.strides[at] * vec if at == axis else view.strides[at] for at in order)
    return {"pointer": view.pointer, "strides": numbered(strides), "step": view.strides[axis]}
