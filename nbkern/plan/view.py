"""A strided array inside one of a program's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import BY_NAME, DType
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.traced import gcd


@dataclass(frozen=True)
class View:
    pointer: Pointer
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def alignment(self) -> int:
        """What every element's address is a multiple of."""
        return gcd(self.layout.alignment, *(s for n, s in zip(self.shape, self.strides, strict=True) if n > 1))

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        old = self.layout  # `replace` takes three times as long, and each new shape needs dozens of these
        return View(self.pointer, Layout(tuple(shape), tuple(strides), old.dtype, old.alignment, old.byte_swapped))

    def as_type(self, dtype: DType) -> View:
        """With the same shape and strides, and nothing converted."""
        return View(self.pointer, replace(self.layout, dtype=dtype))

    def permuted(self, order: Sequence[int]) -> View:
        return self.restrided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    @property
    def mT(self) -> View:
        shape, strides = self.shape, self.strides
        return self.restrided((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    def with_axis(self, position: int) -> View:
        """With a new axis of length 1, which has this position in the result."""
        shape, strides = list(self.shape), list(self.strides)
        position %= len(shape) + 1
        shape.insert(position, 1)
        strides.insert(position, 0)
        return self.restrided(shape, strides)

    def part(self, spans: Sequence[range]) -> View:
        """With just these spans of its last axes."""
        view = self
        for axis, span in enumerate(spans, -len(spans)):
            view = view.along(axis, span.start, len(span))
        return view

    def along(self, axis: int, start: int, length: int, step: int = 1) -> View:
        """With just some indices of one axis."""
        shape, strides, offset = list(self.shape), list(self.strides), start * self.strides[axis]
        shape[axis], strides[axis] = length, strides[axis] * step
        layout = replace(self.restrided(shape, strides).layout, alignment=gcd(self.layout.alignment, offset))
        return View(Pointer(self.pointer.buffer, self.pointer.offset + offset), layout)

    def split(self, axis: int, outer: int) -> View:
        """With that axis as two, of which the first has this length."""
        axis %= len(self.shape)
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.restrided(shape, (*self.strides[:axis], inner * stride, *self.strides[axis:]))

    def reshaped(self, shape: Sequence[int]) -> View:
        """Of a contiguous view."""
        return self.restrided(shape, Layout.contiguous(tuple(shape), self.dtype).strides)

    def with_moved_axis(self, source: int, target: int) -> View:
        order = list(range(len(self.shape)))
        order.insert(target % len(order), order.pop(source))
        return self.permuted(order)

    def without_broadcast_batch(self) -> View:
        batch = [length if stride else 1 for length, stride in zip(self.shape[:-2], self.strides, strict=False)]
        return self.restrided((*batch, *self.shape[-2:]), self.strides)

    def parts(self) -> tuple[View, View | None]:
        """The real parts and, if it is complex, the imaginary ones."""
        if self.dtype.kind != "complex":
            return self, None
        real = replace(self.layout, dtype=part_dtype(self.dtype))
        imaginary = replace(real, alignment=min(real.alignment, real.dtype.itemsize))
        return View(self.pointer, real), View(
            replace(self.pointer, offset=self.pointer.offset + real.dtype.itemsize), imaginary
        )

    def broadcast_to(self, shape: Sequence[int]) -> View:
        added = len(shape) - len(self.shape)
        kept = [stride if length > 1 else 0 for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, [0] * added + kept)


def part_dtype(dtype: DType) -> DType:
    return BY_NAME[f"float{dtype.bits // 2}"]


def merge_axes(views: Sequence[View], count: int) -> list[View]:
    """Of the first `count` axes, which the views share, drop those of length 1 and join those that follow evenly."""
    merged: list[tuple[int, list[int]]] = []
    for axis in range(count):
        length, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if merged and merged[-1][1] == [s * length for s in strides] and merged[-1][0] * length <= MAX_LENGTH:
            merged[-1] = (merged[-1][0] * length, strides)
        elif length != 1:
            merged.append((length, strides))
    lengths = [length for length, _ in merged]
    return [
        view.restrided([*lengths, *view.shape[count:]], [*(steps[i] for _, steps in merged), *view.strides[count:]])
        for i, view in enumerate(views)
    ]
