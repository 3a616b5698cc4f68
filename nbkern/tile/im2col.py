"""A convolution's matrix, read from its images: by TMA's im2col mode, or by threads.

The lines of a tile are pixels, whichever way it lies. An address has a part for the pixel and a part for the tap, and
the compiler moves the one that a mainloop does not change out of it.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from nbkern.compiler import Parameter, Scalar, Value, bind, convert, select
from nbkern.plan.dtypes import DType, int32, int64, uint16, uint32
from nbkern.plan.image import POINTER
from nbkern.plan.tiles import TmaAccess
from nbkern.tile import elements
from nbkern.tile.divisor import Divisor, unravel
from nbkern.tile.shared import SharedTile
from nbkern.tile.tma import GlobalTiles

_tma = bind("tma")


@dataclass(frozen=True)
class SlideAxis:
    """A kernel parameter, filled by `slide_argument`."""

    pixels: Divisor = Divisor()
    taps: Divisor = Divisor()
    stride: Scalar = Parameter(int32)
    dilation: Scalar = Parameter(int32)
    lowest: Scalar = Parameter(int32)
    first_tap: Scalar = Parameter(int32)
    size: Scalar = Parameter(int32)

    def base(self, pixel: Scalar) -> Scalar:
        return self.lowest + pixel * self.stride

    def offset(self, tap: Scalar) -> Scalar:
        return self.first_tap + tap * self.dilation

    def holds(self, place: Scalar) -> Scalar:
        return convert(place, uint32) < convert(self.size, uint32)


class Tap(NamedTuple):
    channel: Scalar  # in its group
    offsets: tuple[Scalar, ...]


@dataclass(frozen=True)
class Im2colGrid:
    """A kernel parameter: where rows and columns lie in the images. Axes come innermost first."""

    axes: tuple[SlideAxis, ...]
    pitch: Divisor = Divisor()
    rows: Scalar = Parameter(int32)
    terms: Scalar = Parameter(int32)
    channels: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, rank: int) -> Im2colGrid:
        return cls((SlideAxis(),) * rank)

    def bases(self, batch: tuple[Scalar, ...], row: Scalar) -> tuple[Scalar, ...]:
        """Where a row's taps are counted from, and then its image."""
        *pixel, image = unravel(batch[1] * self.rows + row, tuple(axis.pixels for axis in self.axes))
        return *(axis.base(at) for axis, at in zip(self.axes, pixel, strict=True)), image

    def tap(self, term: Scalar) -> Tap:
        channel, *taps = unravel(term, (self.pitch, *(axis.taps for axis in self.axes[:-1])))
        return Tap(channel, tuple(axis.offset(at) for axis, at in zip(self.axes, taps, strict=True)))

    def is_in_image(self, bases: tuple[Scalar, ...], tap: Tap) -> Scalar:
        """Rather than in its padding."""
        places = zip(self.axes, bases, tap.offsets, strict=False)
        return functools.reduce(operator.and_, (axis.holds(base + offset) for axis, base, offset in places))


@dataclass(frozen=True)
class Im2colTiles(GlobalTiles):
    """A kernel parameter, filled by `Im2col.tma_argument`. The host found that no panel holds two taps."""

    _: KW_ONLY
    grid: Im2colGrid
    beyond: Scalar = Parameter(int32)  # a channel that no image has

    @classmethod
    def of_rank(cls, access: TmaAccess, rank: int) -> Im2colTiles:
        return cls(access, None, extent=None, batch_masks=(), grid=Im2colGrid.describe(rank))

    def load(self, to: SharedTile, barrier: Scalar, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        grid, (part, sharers) = self.grid, self._share()
        for address, term, pixel in self._corners(to, part, row, column):
            is_term = term < grid.terms
            tap = grid.tap(select(is_term, term, 0))
            at = select(is_term, batch[0] * grid.pitch.value + tap.channel, self.beyond), *grid.bases(batch, pixel)
            offsets = tuple(convert(offset, uint16) for offset in tap.offsets)
            operands, counts = (address, self.map, at, barrier, offsets), {"rank": len(at), "axes": len(offsets)}
            if self.access.sharing.blocks == 1:
                _tma.load_im2col(*operands, **counts)
            else:
                _tma.load_im2col_multicast(*operands, convert(sharers, uint16), **counts)


@dataclass(frozen=True)
class Im2colArray:
    """A kernel parameter that is read as a `StridedArray` is, filled by `Im2col.argument`."""

    dtype: DType
    grid: Im2colGrid
    strides: tuple[Scalar, ...]  # of the axes, and then of the images
    is_transposed: bool  # the pixels are its columns
    pointer: Scalar = Parameter(POINTER)
    group_stride: Scalar = Parameter(int64)

    @classmethod
    def describe(cls, dtype: DType, rank: int, is_transposed: bool = False) -> Im2colArray:
        return cls(dtype, Im2colGrid.describe(rank), (Parameter(int64),) * (rank + 1), is_transposed)

    def __getitem__(self, batch: tuple[Scalar, ...]) -> Im2colMatrix:
        zero = convert(0, int32)
        matrix = Im2colMatrix(self, batch, zero, zero, self.grid.rows, self.grid.terms, False)
        return matrix.T if self.is_transposed else matrix


@dataclass(frozen=True)
class Im2colMatrix:
    """The padding, and what lies beyond its edges, reads as zero."""

    _array: Im2colArray
    _batch: tuple[Scalar, ...]
    _row: Scalar  # from which it is counted
    _column: Scalar
    rows: Scalar
    columns: Scalar
    _is_transposed: bool

    has_cheap_addresses = False

    @property
    def T(self) -> Im2colMatrix:
        places = self._column, self._row, self.columns, self.rows
        return Im2colMatrix(self._array, self._batch, *places, not self._is_transposed)

    def moved(self, row: Scalar, column: Scalar) -> Im2colMatrix:
        places = self._row + row, self._column + column, self.rows - row, self.columns - column
        return Im2colMatrix(self._array, self._batch, *places, self._is_transposed)

    def with_adjacent_columns(self) -> Im2colMatrix:
        return self

    def index(self, row: Scalar) -> Scalar:
        """As an `IndexedMatrix` has."""
        return row

    def row_at(self, index: Scalar) -> Im2colMatrix:
        return replace(self.moved(index, 0), rows=select(index < self.rows, 1, 0))

    @property
    def adjacent(self) -> Scalar:
        """From its first column on, the channels that its tap has left."""
        return select(self.columns > 0, self._array.grid.channels - self._tap(0).channel, 0)

    def has_row(self, row: Scalar) -> Scalar:
        return (row < self.rows) & self._array.grid.is_in_image(self._bases(row), self._tap(0))

    def address(self, row: Scalar, column: Scalar) -> Scalar:
        array, tap = self._array, self._tap(column)
        of_pixel = sum(map(operator.mul, self._bases(row), array.strides), self._batch[0] * array.group_stride)
        of_tap = sum(map(operator.mul, tap.offsets, array.strides), convert(tap.channel, int64) * array.dtype.itemsize)
        return (array.pointer + of_pixel) + of_tap

    def load(self, row: Scalar, column: Scalar) -> Value:
        return (self.T.load_run(column, row, 1) if self._is_transposed else self.load_run(row, column, 1))[0]

    def load_run(self, row: Scalar, column: Scalar, count: int) -> tuple[Value, ...]:
        """Of adjacent channels, whose number `count` divides."""
        rest = self.moved(0, column)
        return elements.load(rest.address(row, 0), self._array.dtype, count, rest.has_row(row) & (rest.adjacent > 0))

    def _bases(self, row: Scalar) -> tuple[Scalar, ...]:
        assert not self._is_transposed
        return self._array.grid.bases(self._batch, self._row + row)

    def _tap(self, column: Scalar) -> Tap:
        return self._array.grid.tap(self._column + column)
