"""Lays images out for the GEMM's loaders, and filters so that their terms come in the same order.

TMA's im2col mode loads the tiles, with each tap padded to 32 or 64 channels if that adds a third at most. Threads copy
them by cp.async for other counts, strides over 8 and taps that reach far outside. If a group's channels are no multiple
of 16 bytes, the images are copied with padding; under 32 bytes, the taps of a row then load as one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nbkern.kernels.gemm.plan import Im2colLoad
from nbkern.ops.arrays import clear
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.copies import in_lines, pad_rows, rearrange
from nbkern.ops.conv.folding import Folding
from nbkern.ops.conv.maps import Source, in_chunks
from nbkern.ops.gemm.dispatch import Method
from nbkern.ops.gemm.extent import LINE
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.nested import DEEPEST
from nbkern.ops.gemm.operands.unfolded import TMA_PITCHES, Taps, Unfolded
from nbkern.plan.arithmetic import round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.im2col import Im2col, Slide
from nbkern.plan.tiles import CHUNK, aligned_major
from nbkern.plan.view import View, merge_axes

_MOST_GROWTH = 1.2, 1.34  # of K, by zero channels, that is worth each of TMA's pitches
_MANY_PIXELS = 8192  # whose tiles read the filters so often that a copy in whole lines of L2 pays


@dataclass(frozen=True)
class Terms:
    """How the taps and channels of filters, (groups, filters, *taps, channels), lie along K."""

    count: int
    pitches: tuple[int, ...]  # in terms, from tap to tap along each axis

    @classmethod
    def of(cls, taps: list[int], pitch: int) -> Terms:
        return cls(math.prod(taps) * pitch, tuple(math.prod(taps[axis + 1 :]) * pitch for axis in range(len(taps))))

    def scratch(self, program: ProgramBuilder, filters: View, dtype: DType) -> tuple[View, View]:
        """As matrices, (groups, filters, terms), and in the shape of `filters`."""
        made = program.matrices((*filters.shape[:2], self.count), dtype)
        strides = (*made.strides[:2], *(dtype.itemsize * pitch for pitch in self.pitches), dtype.itemsize)
        return made, made.restrided(filters.shape, strides)

    def in_place(self, filters: View) -> View | None:
        """As matrices, if they lie so."""
        own, step = filters.permuted(range(2, len(filters.shape))), filters.strides[-1]
        if own.layout.size != self.count or len((merged := merge_axes([own], len(own.shape))[0]).shape) > 1:
            return None
        return filters.restrided((*filters.shape[:2], self.count), (*filters.strides[:2], (step, *merged.strides)[-1]))

    def operand(self, program: ProgramBuilder, filters: View, pixels: int, method: Method) -> Operand:
        """With K along its rows, for a result of so many pixels."""
        if matrices := self.in_place(filters):
            return Operand(matrices)
        if nested := self._nested(filters, method, program.card):
            if pixels < _MANY_PIXELS or not _straddles_lines(filters) or method.on(program.card)[0] != "sm90":
                return nested
            made = in_lines(program, filters.shape, filters.dtype)
            rearrange(program, filters, made, "repack weight in whole lines")
            return self._nested(made, method, program.card) or nested
        matrices, spread = self.scratch(program, filters, method.dtype)
        if spread.layout.size < matrices.layout.size:
            clear(program, matrices, "zero the filters' padding")
        rearrange(program, filters, spread, f"repack weight as channels-last {method.dtype}")
        return Operand(matrices)

    def _nested(self, filters: View, method: Method, card: Card) -> Taps | None:
        (path, dtype), pitch, channels = method.on(card), self.pitches[-1], filters.shape[-1]
        deepest = next((it for it in (DEEPEST, DEEPEST // 2) if round_up(channels, it) == pitch), None)
        taps = filters.permuted(range(2, len(filters.shape) - 1))
        (taps,) = merge_axes([taps], len(taps.shape))
        if path == "portable" or dtype.bits != 16 or filters.dtype != dtype or not deepest or len(taps.shape) > 2:
            return None
        (groups, count), (of_groups, of_filters) = filters.shape[:2], filters.strides[:2]
        shape, strides = (groups, *taps.shape, count, channels), (of_groups, *taps.strides, of_filters)
        parts = filters.restrided(shape, (*strides, filters.strides[-1]))
        while len(parts.shape) < 5:
            parts = parts.with_axis(1)
        return Taps.of_grid(parts, deepest) if aligned_major(parts) and taps.layout.size * pitch == self.count else None


@dataclass(frozen=True)
class Unfolding:
    source: Source
    im2col: Im2col
    terms: Terms
    joins_taps: bool

    @classmethod
    def of(
        cls, program: ProgramBuilder, source: Source, slides: tuple[Slide, ...], groups: int, method: Method
    ) -> Unfolding:
        dtype, channels, joined = method.dtype, source.x.shape[-1] // groups, 0
        if groups == 1 and _has_few_channels(source.x, slides[-1], dtype):
            source = source.transformed(program, dtype)
            images, joined = _with_joined_taps(program, source.x, slides[-1], dtype)
            slides = (*slides[:-1], Slide(slides[-1].pixels, 1, 1, 1, 0))
        else:
            source = source.in_chunks(program, dtype)
            if not source.is_by_channel or channels % Im2colLoad.PROLOGUE_TERMS:
                source = source.transformed(program, dtype)
            images = source.x.split(-1, groups)
            if groups > 1 and dtype.bytes_of(channels) % CHUNK:
                images = in_chunks(program, images, dtype)
        im2col = Im2col(images, slides, 0, images.shape[0] * math.prod(it.pixels for it in slides))
        im2col = replace(im2col, pitch=_pitch(im2col, method, program.card))
        terms = Terms.of([it.taps for it in slides], im2col.pitch)
        terms = replace(terms, pitches=(*terms.pitches[:-1], joined)) if joined else terms
        return cls(source, im2col, terms, bool(joined))

    def operand(self, folding: Folding) -> Unfolded:
        """Its pixels are those of the folding's matrices."""
        im2col, prologue = self.im2col, self.source.prologue
        if folding.by_image:
            im2col = replace(im2col, rows=math.prod(it.pixels for it in im2col.slides))

        def by_channel(view: View) -> View:
            (groups, channels), strides = im2col.images.shape[-2:], view.split(-1, folding.groups).strides
            return view.restrided((im2col.shape[0], groups, im2col.rows, channels), (0, strides[-2], 0, strides[-1]))

        return Unfolded.over(im2col, prologue and prologue.map_views(by_channel))


def _straddles_lines(filters: View) -> bool:
    """Most pieces of their channels then take TMA two requests."""
    *strides, step = filters.strides
    starts = (stride % (LINE // 2) for length, stride in zip(filters.shape, strides, strict=False) if length > 1)
    return step == filters.dtype.itemsize and any(starts)


def _has_few_channels(x: View, across: Slide, dtype: DType) -> bool:
    """Such pixels need a copy anyway, and a chunk for each would be mostly zeros."""
    size = dtype.bytes_of(x.shape[-1])
    return size < 2 * CHUNK and size != CHUNK and across.taps > 1 and across.dilation == 1


def _with_joined_taps(program: ProgramBuilder, x: View, across: Slide, dtype: DType) -> tuple[View, int]:
    """In a copy with the last axis's padding, its taps are the channels of one wide pixel, and those overlap.

    Also gives the channels from tap to tap, with which each wide pixel starts on a chunk.
    """
    *outer, _, channels = x.shape
    pitch = round_up(channels, CHUNK // math.gcd(CHUNK, dtype.bytes_of(across.stride)))
    width = (across.pixels - 1) * across.stride + across.taps
    rows = program.matrices((*outer, width * pitch), dtype)
    pad_rows(program, x, rows, -across.first, pitch)
    program.reasons.append(f"With only {channels} channels, the {across.taps} taps of a row are loaded as one.")
    strides = (*rows.strides[:-1], dtype.bytes_of(across.stride * pitch), 0, dtype.itemsize)
    return rows.restrided((*outer, across.pixels, 1, across.taps * pitch), strides), pitch


def _pitch(im2col: Im2col, method: Method, card: Card) -> int:
    (path, _), dtype, channels = method.on(card), method.dtype, im2col.images.shape[-1]
    tight = channels if path == "portable" else round_up(channels, CHUNK // dtype.itemsize)
    may_slice = dtype == float32 and card.highest_path(method.arch) == "sm90"
    for size, growth in zip(TMA_PITCHES, _MOST_GROWTH, strict=True) if path == "sm90" or may_slice else ():
        pitch = round_up(channels, size // dtype.itemsize)
        if pitch <= growth * tight and replace(im2col, pitch=pitch).fits_tma:
            return pitch
        if path != "sm90":  # a step of slices is as deep as the first
            break
    return tight
