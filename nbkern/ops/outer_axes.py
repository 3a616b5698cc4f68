"""Batch axes beyond those that a kernel takes: its launches are repeated for each index, with their pointers moved."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbkern.plan.program import Launch, Pointer, TensorMap
from nbkern.plan.view import View

MOST_REPEATS = 4096  # each is planned and launched on its own


class OuterAxes:
    def __init__(self, views: Sequence[View], batch_axes: int, kept: int) -> None:
        """The views share their first `batch_axes` axes and lie in different buffers. The longest `kept` axes stay."""
        self._views = views
        self._axes = sorted(range(batch_axes), key=lambda axis: -views[0].shape[axis])[kept:]
        if (repeats := math.prod(views[0].shape[axis] for axis in self._axes)) > MOST_REPEATS:
            raise ValueError(
                f"The strides leave batch axes {views[0].shape[:batch_axes]} that cannot be merged. A kernel takes "
                f"{kept}, so it would run {repeats:,} times, and {MOST_REPEATS:,} is the most; make the operands "
                "contiguous, with the same batch axes."
            )

    def first(self) -> list[View]:
        """The views at index 0, with an alignment that holds at every index."""
        found = []
        for view in self._views:
            inner = view.permuted([axis for axis in range(len(view.shape)) if axis not in self._axes])
            alignment = math.gcd(view.layout.alignment, *(view.strides[axis] for axis in self._axes))
            found.append(View(inner.pointer, replace(inner.layout, alignment=alignment)))
        return found

    def repeat(self, launches: Sequence[Launch]) -> tuple[Launch, ...]:
        """Scratch stays where it is: each repeat has finished with it before the next begins."""
        if not self._axes:
            return tuple(launches)
        repeated = []
        for index in itertools.product(*(range(self._views[0].shape[axis]) for axis in self._axes)):
            offsets = {
                view.pointer.buffer: sum(i * view.strides[axis] for i, axis in zip(index, self._axes, strict=True))
                for view in self._views
            }
            repeated += [replace(launch, arguments=_moved(launch.arguments, offsets)) for launch in launches]
        return tuple(repeated)


def _moved(argument: Any, offsets: Mapping[int, int]) -> Any:
    if isinstance(argument, Pointer):
        return Pointer(argument.buffer, argument.offset + offsets.get(argument.buffer, 0))
    if isinstance(argument, TensorMap):
        return argument._replace(pointer=_moved(argument.pointer, offsets))
    if isinstance(argument, Mapping):
        return {name: _moved(value, offsets) for name, value in argument.items()}
    return argument
