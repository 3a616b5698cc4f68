"""Feature maps as the user lays them out, and as the planners see them: (images, *axes, channels)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout
from nbkern.plan.view import View


@dataclass(frozen=True)
class MapShapes(BroadcastShapes):
    """The batch is the images, the rows are an image's axes, and the columns are the channels."""

    are_channels_last: bool = False  # in the user's shapes
    lie_channels_last: bool = False  # in the memory of new results

    @classmethod
    def of(cls, x: Layout, rank: int, layout: Any) -> MapShapes:
        if not isinstance(layout, str) or layout not in ("nchw", "nhwc"):
            raise ValueError(f"layout is {layout!r}; it must be 'nchw' or 'nhwc', at any rank.")
        images, axes = len(x.shape) - rank - 1, ["depth", "height", "width"][-rank:]
        if images not in (0, 1):
            form = ", ".join((*axes, "channels") if layout == "nhwc" else ("channels", *axes))
            raise ValueError(f"x has shape {x.shape}; it must be (images, {form}), where the images may be left out.")
        batch, rest = x.shape[:images], x.shape[images:]
        if layout == "nhwc":
            return cls(batch, rest[:-1], rest[-1:], True, True)
        return cls(batch, rest[1:], rest[:1], False, lies_channels_last(rest, x.strides[images:]))

    def resized(self, axes: tuple[int, ...], channels: int) -> MapShapes:
        return replace(self, rows=axes, columns=(channels,))

    def shape(self, by_row: bool = True, by_column: bool = True) -> tuple[int, ...]:
        axes, channels = self.rows * by_row, self.columns * by_column
        return (*self.batch, *axes, *channels) if self.are_channels_last else (*self.batch, *channels, *axes)

    def spread(self, view: View, by_row: bool = True, by_column: bool = True) -> View:
        strides, images = view.broadcast_to(self.shape(by_row, by_column)).strides, len(self.batch)
        own = list(strides[images:])
        of_channels = own.pop(-1 if self.are_channels_last else 0) if by_column else 0
        of_axes = own if by_row else [0] * len(self.rows)
        shape = (*(self.batch or (1,)), *self.rows, *self.columns)
        return view.restrided(shape, (*(strides[:images] or (0,)), *of_axes, of_channels))

    def layout_of(self, result: Reduction | None, stored: DType, reduced: DType) -> Layout:
        """A channel's reduction runs over all images, as a batch norm's statistics do."""
        if result:
            return Layout.contiguous(self.shape(True, False) if result.by_row else self.columns, reduced)
        if self.are_channels_last or not self.lie_channels_last:
            return Layout.contiguous(self.shape(), stored)
        *outer, innermost = Layout.contiguous((*self.batch, *self.rows, *self.columns), stored).strides
        return Layout(self.shape(), (*outer[: len(self.batch)], innermost, *outer[len(self.batch) :]), stored)


def lies_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Of one image, (channels, *axes): whether its channels are closer together than any of its pixels."""
    of_pixels = [abs(stride) for length, stride in zip(shape[1:], strides[1:], strict=True) if length > 1]
    has_pixels = len(of_pixels) > 0  # PyTorch 2.11 cannot trace `bool` of a list of dynamic strides
    return shape[0] > 1 and has_pixels and all(0 < abs(strides[0]) < stride for stride in of_pixels)
