"""The views of a DeviceArray, as NumPy makes them. Its own arithmetic on a phantom would take several times as long."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from nbkern.plan.dtypes import BY_NAME
from nbkern.plan.layout import Layout
from nbkern.runtime.geometry import view_of

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # a view's shape, strides and offset in bytes


def indexed(layout: Layout, parts: tuple[Any, ...]) -> Geometry:
    """By integers, slices, None and `...`."""
    lengths, steps = layout.shape, layout.strides
    shape, strides, offset, axis = [], [], 0, 0
    for at, part in enumerate(parts):
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        if part is Ellipsis:
            later = [it for it in parts[at + 1 :] if it is not None]
            if any(it is Ellipsis for it in later):
                raise IndexError("an index can only have a single ellipsis ('...')")
            end = max(len(lengths) - len(later), axis)
            shape += lengths[axis:end]
            strides += steps[axis:end]
            axis = end
            continue
        if axis == len(lengths):
            raise IndexError(f"too many indices for an array of shape {lengths}")
        length, step = lengths[axis], steps[axis]
        if type(part) is slice:
            picked = range(length)[part]
            shape.append(len(picked))
            strides.append(step * picked.step if len(picked) > 1 else step)
            offset += step * picked.start
        elif type(part) is bool or not isinstance(part, (int, np.integer)):
            raise TypeError(
                "A DeviceArray takes integers, slices, None and ... as indices, and to read it, an array of integers "
                f"for the first axis; not this {type(part).__name__}."
            )
        elif -length <= part < length:
            offset += step * (int(part) % length)
        else:
            raise IndexError(f"index {part} is out of bounds for axis {axis} with size {length}")
        axis += 1
    whole = (*shape, *lengths[axis:])
    return whole, (*strides, *steps[axis:]), 0 if 0 in whole else offset


def transposed(layout: Layout, axes: Any) -> Geometry:
    order = _order(len(layout.shape), *axes)
    return tuple(map(layout.shape.__getitem__, order)), tuple(map(layout.strides.__getitem__, order)), 0


@functools.lru_cache(256, typed=True)
def _order(rank: int, *axes: int) -> tuple[int, ...]:
    np.empty((0,) * rank).transpose(axes)  # for NumPy's refusals
    return tuple(int(axis) % rank for axis in axes)


@functools.lru_cache(1024, typed=True)
def reshaped(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, *wanted: int) -> Geometry:
    np.broadcast_to(np.False_, shape).reshape(wanted)  # a shape of the wrong size gets NumPy's own error
    try:
        return view_of(Layout(shape, strides, BY_NAME[dtype]), operator.methodcaller("reshape", wanted, copy=False))
    except ValueError:
        raise ValueError(
            f"No view of shape {wanted} exists for shape {shape} with strides {strides}, and a DeviceArray's reshape "
            "never copies; call copy() first."
        ) from None
