"""The pixels of the images that a tile of the result reads, with their padding, in shared memory."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from nbkern.kernels.gemm.conv.plan import Windowed
from nbkern.tile import convert, int32, lane_index, select, sync_block, warp_index
from nbkern.tile.experimental import (
    CHUNK,
    QUAD,
    WARP,
    Divisor,
    Parameter,
    Scalar,
    SharedSlab,
    SlideAxis,
    StridedArray,
    bind,
    from_lane,
    pinned,
    unravel,
)

_cp_async, _integer, _ldmatrix = map(bind, ("cp_async", "integer", "ldmatrix"))

_VEC = CHUNK // 2  # channels
_LANES = Windowed.WIDEST // _VEC  # that copy one pixel
_RUN = Windowed.RUN
_NOWHERE = 2**30

Pixel = tuple[Scalar, ...]  # along, across, and the image


@dataclass(frozen=True)
class Box:
    """A kernel parameter: some pixels of some images, numbered along first."""

    lengths: tuple[Divisor, ...] = (Divisor(),) * 2
    count: Scalar = Parameter(int32)

    def __getitem__(self, index: Scalar) -> Pixel:
        return unravel(index, self.lengths)


@dataclass(frozen=True)
class Window:
    """A kernel parameter. A tile is named by its first pixel."""

    plan: Windowed
    array: StridedArray
    taps: tuple[Scalar, ...]  # that are loaded for each line: where each starts in shared memory
    axes: tuple[SlideAxis, ...] = (SlideAxis(),) * 2
    tiles: Box = Box()
    tile: tuple[Scalar, ...] = (Parameter(int32),) * 3
    runs: Divisor = Divisor()  # along a tile
    box: Box = Box()  # that a tile reads
    images: Scalar = Parameter(int32)

    def corner(self, index: Scalar) -> Pixel:
        return tuple(map(operator.mul, self.tiles[index], self.tile))

    def start_loading(self, shared: SharedSlab, corner: Pixel, channel: Scalar) -> None:
        """The whole block calls it, once it is done with the window before. Each lane finds a pixel for the others."""
        (lane,) = pinned((lane_index(),))  # or all that follows from it would be held in registers
        own, near = lane % _LANES * _VEC, lane // _LANES
        start = self.array.pointer + 2 * (channel + own)
        has_chunk = (own < self.plan.slab) & (channel + own < self.array.columns)
        for further in range(0, self.plan.MOST_PIXELS, self.plan.block.threads):
            first = further + warp_index() * WARP
            found = self._chunks_to(corner, first + lane)
            for at in range(0, WARP, WARP // _LANES):
                chunks, target = from_lane(found, near + at), shared.moved((first + near + at) * self.plan.pitch + own)
                is_wanted = has_chunk & (first + near + at < self.box.count)
                _cp_async.copy_whole(target.address, _integer.step_from(start, chunks, CHUNK), chunks < 0, is_wanted)
        _cp_async.commit()

    def wait(self) -> None:
        _cp_async.wait(pending=0)
        sync_block()

    def band(self, shared: SharedSlab, corner: Pixel, first: Scalar, channel: Scalar) -> Band:
        """Of the tile's two runs from `first` on."""
        image, run = self.runs.divide(first + lane_index() // _RUN % 2)
        along, (width, height) = run * _RUN + lane_index() % _RUN, (it.value for it in self.box.lengths)
        is_in_tile = (along < self.tile[0]) & (image < self.tile[2])
        place = select(is_in_tile, image * height * width + along * self.axes[0].stride, 0)
        lines = shared.moved(place * self.plan.pitch + channel + lane_index() // (2 * _RUN) * _VEC)
        along, image, (columns, rows) = corner[0] + along, corner[2] + image, (it.pixels.value for it in self.axes)
        is_inside = is_in_tile & (along < columns) & (image < self.images)
        top = select(is_inside, (image * rows + corner[1]) * columns + along, _NOWHERE)
        tops = tuple(from_lane(top, lane_index() // QUAD + at) for at in (0, _RUN))
        return Band(self.taps, lines, width * self.axes[1].stride * self.plan.pitch, tops, columns)

    def _chunks_to(self, corner: Pixel, index: Scalar) -> Scalar:
        """From the array's start to a pixel of the box. Negative for the padding."""
        *pixel, image = self.box[index]
        along, across = (axis.base(first) + at for axis, first, at in zip(self.axes, corner, pixel, strict=False))
        image, array = image + corner[2], self.array
        is_inside = self.axes[0].holds(along) & self.axes[1].holds(across) & (image < self.images)
        strides = (convert(it // CHUNK, int32) for it in (array.row_stride, *array.batch_strides[:2]))
        return select(is_inside, sum(map(operator.mul, (along, across, image), strides)), -1)


@dataclass(frozen=True)
class Band:
    """16 of a tile's columns, down which a warp goes line by line."""

    _taps: tuple[Scalar, ...]
    _top: SharedSlab
    _pitch: Scalar
    _top_rows: tuple[Scalar, ...]
    _width: Scalar

    def square(self, line: Scalar, tap: int, channel: int) -> tuple[Scalar, ...]:
        """16 channels of what one tap reads, as the tensor cores' `a`."""
        return _ldmatrix.load(self._top.moved(line * self._pitch).moved(self._taps[tap] + channel).address)

    def rows(self, line: Scalar) -> list[Scalar]:
        """A thread's two, among the result's pixels of all images. Beyond their end, if there is no such pixel."""
        return [top + line * self._width for top in self._top_rows]
