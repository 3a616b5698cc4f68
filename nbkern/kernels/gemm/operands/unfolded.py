"""A convolution's matrix, whose tiles are read from the images."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.operands.nested import NestedTerms
from nbkern.kernels.gemm.plan import Gemm, Im2colLoad, Side
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.gemm.prologue import Passage, Prologue, Transformed, clipped
from nbkern.tile import Fragment, float32, lane_index, select
from nbkern.tile.experimental import (
    WARP,
    Divisor,
    DType,
    FragmentLayout,
    Im2colArray,
    Im2colGrid,
    Im2colTiles,
    Scalar,
    Task,
    ballot,
)


@dataclass(frozen=True)
class ChannelPrologue(Passage):
    """A kernel parameter: a prologue with operands for each channel, which leaves the padding zero."""

    plain: Prologue
    grid: Im2colGrid
    has_pixel_rows: bool

    def start(self, task: Task) -> Transformed:
        rows = [task.row + row for row in self.plain.layout.thread_rows()]
        kind, rows = (
            (_PixelRows, rows) if self.has_pixel_rows else (_PixelColumns, [self.grid.tap(it).channel for it in rows])
        )
        return kind(self.plain, task, self.plain.function.read_rows(task.batch, rows), None, 0, self.grid)


@dataclass(frozen=True)
class _PixelRows(Transformed):
    grid: Im2colGrid

    def columns(self, terms: range) -> Fragment:
        count = Im2colLoad.PROLOGUE_TERMS
        return Fragment.side_by_side([self._of_one_tap(terms[at : at + count]) for at in range(0, len(terms), count)])

    def _of_one_tap(self, terms: range) -> Fragment:
        grid, task, first = self.grid, self.task, self.task.k(self.step) + terms.start
        tap = grid.tap(first)
        is_read = [
            grid.is_in_image(grid.bases(task.batch, task.row + it), tap) for it in self.prologue.layout.thread_rows()
        ]
        kept = self.results(terms, tap.channel).each(lambda value, row, _: select(is_read[row], value, 0.0))
        return clipped(kept.to(self.prologue.dtype), select(first < grid.terms, grid.channels - tap.channel, 0))


@dataclass(frozen=True)
class _PixelColumns(Transformed):
    """In a weight's gradient. Each lane finds whether one pixel is read, and a ballot tells the others."""

    grid: Im2colGrid

    def columns(self, terms: range) -> Fragment:
        first, layout = self.task.k(self.step) + terms.start, self.prologue.layout
        strips = range(0, layout.strips * layout.strip_pitch, layout.strip_pitch)
        masks = [[self._mask(strip, first + at) for at in range(0, len(terms), WARP)] for strip in strips]

        def kept(value: Scalar, row: int, column: int) -> Scalar:
            return select(masks[row // 2][column // WARP] & 1 << column % WARP != 0, value, 0.0)

        return self.results(terms, first).each(kept).to(self.prologue.dtype)

    def _mask(self, strip: int, first: Scalar) -> Scalar:
        """A bit for each pixel, from this thread's first on."""
        grid, task, layout = self.grid, self.task, self.prologue.layout
        pixel, tap = first + lane_index(), grid.tap(task.row + layout.warp_row() + strip)
        is_read = (pixel < grid.rows) & grid.is_in_image(grid.bases(task.batch, pixel), tap)
        return ballot(is_read) >> lane_index() % 4 * 2


class UnfoldedLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> Any:
        load = cast(Im2colLoad, plan.load(side))
        if isinstance(plan, HopperGemm) and not load.by_threads:
            return Im2colTiles.of_rank(replace(plan.access(side), unsummed=None), load.rank)
        return _array(load, load.source_dtype)

    def prologue(self, plan: Gemm, layout: FragmentLayout) -> Any:
        plain, load = super().prologue(plan, layout), cast(Im2colLoad, plan.a)
        return ChannelPrologue(plain, Im2colGrid.describe(load.rank), load.major == "row") if load.transform else plain

    def repair_source(self, plan: Gemm, side: Side) -> Im2colArray:
        return _array(cast(Im2colLoad, plan.load(side)), float32)


@dataclass(frozen=True)
class _Taps(NestedTerms):
    """A kernel parameter."""

    row_length: Divisor = Divisor()

    def batch_of(self, outer: Scalar, batch: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        return *self.row_length.divide(outer)[::-1], batch[0]


class TapsLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> _Taps:
        return _Taps(super().tiles(plan, side), side)


def _array(load: Im2colLoad, dtype: DType) -> Im2colArray:
    return Im2colArray.describe(dtype, load.rank, is_transposed=load.major == "column")
