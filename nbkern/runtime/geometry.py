"""Questions about layouts, answered without touching an element."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbkern.plan.layout import MAX_ALIGNMENT, Layout
from nbkern.plan.traced import decided

_PHANTOM_ADDRESS = 2**62
_OVERLAP_SEARCH_STEPS: Any = 100_000  # NumPy's annotations allow only its two special values


def alignment_of(address: int) -> int:
    marked = address | MAX_ALIGNMENT
    return marked & -marked


def dense_axes(layout: Layout) -> list[int]:
    """The axes along which elements differ, from the largest step to the smallest."""
    moving = [axis for axis, length in enumerate(layout.shape) if length > 1 and layout.strides[axis]]
    return sorted(moving, key=lambda axis: -abs(layout.strides[axis]))


@functools.lru_cache(1024)
def uploaded_layout(host: Layout) -> Layout:
    """How a host operand lies on the device: as `packed_layout` says or, if it is a window, as on the host."""
    packed = packed_layout(host)
    if not is_window(host):
        return packed
    strides = (own if n > 1 else other for n, own, other in zip(host.shape, host.strides, packed.strides, strict=True))
    return Layout(host.shape, tuple(strides), host.dtype)


def is_window(layout: Layout) -> bool:
    """Whether its elements overlap so much that they span less than a packed copy would, as sliding windows do."""
    size, packed, reach = layout.dtype.itemsize, 1, 0
    for length, stride in zip(layout.shape, layout.strides, strict=True):
        if not length or (length > 1 and (stride < 0 or stride % size)):
            return False
        packed, reach = packed * (length if stride else 1), reach + (length - 1) * stride
    return reach + size < packed * size


def packed_layout(host: Layout) -> Layout:
    """Without gaps, its axes in the same order, and broadcast ones not expanded. A dense array stays as it lies."""
    contiguous = Layout.contiguous(host.shape, host.dtype)
    if not host.size:
        return contiguous
    strides = [0 if length > 1 else stride for length, stride in zip(host.shape, contiguous.strides, strict=True)]
    step = host.dtype.itemsize
    for axis in reversed(dense_axes(host)):
        strides[axis] = step
        step *= host.shape[axis]
    return Layout(host.shape, tuple(strides), host.dtype)


def meeting_distances(first: Layout, second: Layout) -> tuple[int, int]:
    """The start and the stop of the second's address less the first's, for which their spans share a byte."""
    (start, end), (other_start, other_end) = first.span, second.span
    return (start - other_end + 1, end - other_start) if end and other_end else (0, 0)


def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements share a byte. A layout too tangled to decide counts as overlapping."""
    if not layout.size:
        return False
    axes = dense_axes(layout)
    if len(axes) < sum(length > 1 for length in layout.shape):
        return True
    reach = layout.dtype.itemsize
    for axis in reversed(axes):
        if abs(layout.strides[axis]) < reach:
            return decided(_interleaved_axes_meet, layout, tuple(axes))
        reach += abs(layout.strides[axis]) * (layout.shape[axis] - 1)
    return False


def _interleaved_axes_meet(layout: Layout, axes: tuple[int, ...]) -> bool:
    # Any two elements can be shifted together until one is at index 0 of the first axis on which they differ,
    # and both are at index 0 of the axes before it.
    shape, strides = ([values[axis] for axis in axes] for values in (layout.shape, layout.strides))
    for at, length in enumerate(shape):
        first, rest = (
            dataclasses.replace(layout, shape=(count, *shape[at + 1 :]), strides=tuple(strides[at:]))
            for count in (1, length - 1)
        )
        if elements_meet(first, rest, strides[at]):
            return True
    return False


def elements_meet(first: Layout, second: Layout, distance: int) -> bool:
    """Whether they share a byte, where the second starts `distance` bytes on. Too tangled a pair counts as sharing."""
    try:
        return np.shares_memory(phantom(first), phantom(second, _PHANTOM_ADDRESS + distance), _OVERLAP_SEARCH_STEPS)
    except np.exceptions.TooHardError:
        return True


def view_of(layout: Layout, take_view: Callable[[Any], Any]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, strides and byte offset that NumPy gives to a view. `take_view` must never copy."""
    view = take_view(phantom(layout))
    return view.shape, view.strides, view.ctypes.data - _PHANTOM_ADDRESS if view.size else 0


def phantom(layout: Layout, address: int = _PHANTOM_ADDRESS, typestr: str = "", owner: object = None) -> Any:
    """A NumPy array over memory that the host may not have, so that NumPy does our arithmetic on strides.

    Reading it would crash, and a traceback prints arguments: never pass one to a function written in Python.
    """
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": typestr or f"|V{layout.dtype.itemsize}",
        "data": (address or _PHANTOM_ADDRESS, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
