"""Images seen as a convolution's matrix, which is never stored: a row for each pixel of the result, and a column for
each channel of each tap."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbkern.plan.arithmetic import divisor
from nbkern.plan.dtypes import DType
from nbkern.plan.program import PixelWalk, TensorMap, numbered
from nbkern.plan.tiles import CHUNK, TmaAccess, aligned_major
from nbkern.plan.view import View

CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of TMA's corners and offsets, by the number of an image's axes
MAX_TMA_STRIDE = 8


class Slide(NamedTuple):
    """Along one axis, tap t of the result's pixel p reads the image at `first + p * stride + t * dilation`."""

    pixels: int  # of the result
    taps: int
    stride: int
    dilation: int  # negative where the taps are walked backwards
    first: int

    @property
    def reach(self) -> int:
        """Between its outermost taps."""
        return (self.taps - 1) * abs(self.dilation)

    @property
    def lowest(self) -> int:
        """The first place that it reads."""
        return self.first - self.reach if self.dilation < 0 else self.first

    def corners(self, size: int) -> tuple[int, int]:
        """TMA's: the lowest tap of the first pixel and of the last, counted from the image's first and last."""
        return self.lowest, self.lowest + (self.pixels - 1) * self.stride - (size - 1)


@dataclass(frozen=True)
class Im2col:
    """Its batch axes are (images, groups). The first has length 1 if one matrix has the rows of all images."""

    images: View  # (images, *axes, groups, channels), with each group's channels adjacent and aligned to a chunk
    slides: tuple[Slide, ...]
    pitch: int  # columns for each tap. Those beyond the channels are zero
    rows: int

    @property
    def terms(self) -> int:
        return math.prod(it.taps for it in self.slides) * self.pitch

    @property
    def shape(self) -> tuple[int, ...]:
        pixels = self.images.shape[0] * math.prod(it.pixels for it in self.slides)
        return pixels // self.rows, self.images.shape[-2], self.rows, self.terms

    @property
    def fits_tma(self) -> bool:
        """A tensor map has no axis for the groups, so it could not stop at the end of one."""
        (groups, channels), half = self.images.shape[-2:], 1 << CORNER_BITS[len(self.slides)] - 1
        if groups > 1 and (channels != self.pitch or self.images.strides[-2] != self.images.dtype.bytes_of(channels)):
            return False
        return all(
            it.stride <= MAX_TMA_STRIDE and it.reach < 2 * half and all(-half <= at < half for at in it.corners(size))
            for it, size in zip(self.slides, self.images.shape[1:], strict=False)
        )

    def tma_argument(self, access: TmaAccess) -> dict[str, Any]:
        """For an `Im2colTiles`."""
        (*lengths, groups, channels), tile = self.images.shape, access.tile
        strides = (stride if n > 1 else CHUNK for n, stride in zip(lengths, self.images.strides, strict=False))
        lower, upper = zip(*map(Slide.corners, self.slides[::-1], lengths[::-1]), strict=True)
        walk = PixelWalk(lower, upper, tuple(it.stride for it in self.slides[::-1]))
        sizes, box = (groups * channels, *lengths[::-1]), (tile.panel_width, access.box_lines)
        tensor_map = TensorMap(self.images.pointer, tile.dtype, sizes, tuple(strides)[::-1], box, tile.swizzle, walk)
        return {"map": tensor_map, "grid": self.grid_argument(), "beyond": groups * self.pitch}

    def argument(self) -> dict[str, Any]:
        """For an `Im2colArray`."""
        strides = self.images.strides
        return {
            "grid": self.grid_argument(),
            "pointer": self.images.pointer,
            "strides": numbered(strides[-3::-1]),
            "group_stride": strides[-2],
        }

    def grid_argument(self) -> dict[str, Any]:
        """For an `Im2colGrid`."""
        axes = [slide_argument(*it) for it in zip(self.slides, self.images.shape[1:], strict=False)]
        sizes = {"rows": self.rows, "terms": self.terms, "channels": self.images.shape[-1]}
        return {"axes": numbered(axes[::-1]), "pitch": divisor(self.pitch), **sizes}


def slide_argument(slide: Slide, size: int) -> dict[str, Any]:
    """For a `SlideAxis`, over so many pixels."""
    places = {"lowest": slide.lowest, "first_tap": slide.first - slide.lowest, "size": size}
    steps = {"stride": slide.stride, "dilation": slide.dilation}
    return {"pixels": divisor(slide.pixels), "taps": divisor(slide.taps), **steps, **places}


def lies_in_chunks(view: View, dtype: DType) -> bool:
    """Whether its last axis can be copied 16 bytes at a time, as this type, by TMA too."""
    is_spread = all(stride for length, stride in zip(view.shape, view.strides, strict=True) if length > 1)
    return view.dtype == dtype and is_spread and aligned_major(view, "row") is not None
