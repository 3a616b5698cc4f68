"""What the direct kernels read of the images, and which of it meets which weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbkern.kernels.function import ElementFunction, Evaluation
from nbkern.kernels.gemm.conv.plan import RANK, Stencil
from nbkern.kernels.subtile import Subtile
from nbkern.tile import int32, select
from nbkern.tile.experimental import (
    Divisor,
    Parameter,
    Place,
    Scalar,
    SlideAxis,
    StridedAccess,
    StridedArray,
    elements,
    sum_dtype,
    unravel,
)


@dataclass(frozen=True)
class Step:
    """Where its weights lie."""

    channel: Scalar  # the first, in its group
    taps: tuple[Scalar, ...]  # along, across and in depth

    def tap(self, further: int) -> tuple[Scalar, ...]:
        return self.taps[0] + further, *self.taps[1:]


class Product(NamedTuple):
    """One multiplication of a step."""

    value: Scalar  # of the image
    pixel: int
    tap: int
    input: int  # in its group
    output: int  # among the thread's


@dataclass(frozen=True)
class Images:
    """A kernel parameter. A segment is a `Place` in the result, with pixels for rows and channels for columns."""

    stencil: Stencil
    array: StridedArray
    prologue: ElementFunction | None
    axes: tuple[SlideAxis, ...] = (SlideAxis(),) * RANK  # the first counts its taps in steps
    chunks: Divisor = Divisor()  # steps for a group's channels
    filters: Divisor = Divisor()  # of a group
    steps: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, stencil: Stencil) -> Images:
        prologue = ElementFunction.describe(stencil.prologue, sum_dtype(stencil.dtype)) if stencil.prologue else None
        return cls(stencil, StridedArray.describe(StridedAccess(stencil.dtype)), prologue)

    def step(self, index: Scalar) -> Step:
        chunk, along, *others = unravel(index, (self.chunks, *(axis.taps for axis in self.axes[:-1])))
        return Step(chunk * self.stencil.inputs, (along * self.stencil.width, *others))

    def products(self, segment: Place, step: Step) -> Iterator[Product]:
        """Pixel by pixel of the image, so that each is unpacked once and soon forgotten."""
        stencil, stride = self.stencil, self.stencil.stride or 1
        for at, values in enumerate(self._read(segment, step)):
            for pixel in range(stencil.pixels):
                if 0 <= (tap := at - pixel * stride) < stencil.width:
                    for index, value in enumerate(values):
                        group, channel = divmod(index, stencil.inputs)
                        outputs = range(group * stencil.outputs, (group + 1) * stencil.outputs)
                        yield from (Product(value, pixel, tap, channel, output) for output in outputs)

    def _read(self, segment: Place, step: Step) -> Iterator[tuple[Scalar, ...]]:
        """The channels of each pixel that the step needs. The padding is zero, under a prologue too."""
        stencil, (along, across, depth) = self.stencil, self.axes
        pixel = segment.row, *segment.batch[:2]
        first, *line = (
            axis.base(at) + axis.offset(tap) for axis, at, tap in zip(self.axes, pixel, step.taps, strict=True)
        )
        channel = self.filters.divide(segment.column)[0] * (self.chunks.value * stencil.inputs) + step.channel
        image = self.array[0, 0, segment.batch[2]]
        matrix = replace(image, pointer=self.array.near_address(image.pointer, tuple(line), first, channel))
        has_line, apart = across.holds(line[0]) & depth.holds(line[1]), 1 if stencil.stride else along.stride
        evaluation = self.prologue and Evaluation(self.prologue, Place((0,) * RANK, 0, channel), (0, 0))
        for at in range((stencil.pixels - 1) * (stencil.stride or 1) + stencil.width):
            is_inside = has_line & along.holds(first + at * apart)
            values = elements.load(matrix.near_address(at * apart), stencil.dtype, stencil.read, is_inside)
            if evaluation:
                (result,) = evaluation.results([Subtile.vector(0, 0, values)], {})
                values = tuple(select(is_inside, value, 0.0) for value in result.values)
            yield values
