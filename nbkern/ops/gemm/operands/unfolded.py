"""A convolution's images, as the matrix that im2col would make of them."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from nbkern.kernels.gemm.plan import K_MAJOR, SIDES, Gemm, Im2colLoad, Load, Side
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm import epilogues
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands import Fitted, Operand
from nbkern.ops.gemm.operands.nested import Nested
from nbkern.plan.arithmetic import ceil_div, divisor, is_power_of_two, round_up
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.dtypes import DType, sum_dtype
from nbkern.plan.im2col import Im2col
from nbkern.plan.tiles import CHUNK, WIDEST_SWIZZLE, Major
from nbkern.plan.view import View

TMA_PITCHES = WIDEST_SWIZZLE, WIDEST_SWIZZLE // 2  # bytes; a box lies in one tap, and narrower ones would be slow
_REGISTERS = 88  # for the place of each pixel that a thread copies, or of each tap that a tile's panels lie in


@dataclass(frozen=True)
class Unfolded(Operand):
    """Its matrix is only a shape. A prologue's operands vary only with the group and the channel."""

    _: KW_ONLY
    im2col: Im2col
    major: Major = "row"  # as which its pixels are rows
    tma_pitches: tuple[int, ...] = TMA_PITCHES  # with which TMA may load it

    is_strided = False

    @classmethod
    def over(cls, im2col: Im2col, transform: Fused | None = None) -> Unfolded:
        images = im2col.images
        strides = (CHUNK, CHUNK, images.strides[-3] or CHUNK, images.dtype.itemsize)
        return cls(images.restrided(im2col.shape, strides), transform, im2col=im2col)

    @property
    def rereads(self) -> int:
        slides = self.im2col.slides
        return ceil_div(math.prod(it.taps for it in slides), math.prod(it.stride for it in slides))

    @property
    def T(self) -> Self:
        return replace(super().T, major="column" if self.major == "row" else "row")

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        panel, transform = self._widest_panel(dtype) if path == "sm90" else None, self._transform_by_line(side)
        limits_depth = self.major == K_MAJOR[side] and panel and dtype.bytes_of(panel) < WIDEST_SWIZZLE
        load = Im2colLoad(
            dtype,
            self.major,
            "unfolded",
            transform.as_prologue(dtype) if transform else None,
            by_threads=path == "sm90" and not panel,
            deepest=panel if limits_depth else None,
            registers=Load.registers if panel and self.major == K_MAJOR[side] else _REGISTERS,
            rank=len(self.im2col.slides),
            widest_panel=panel,
        )
        return Fitted(type(self), load, repacks=False)

    def _widest_panel(self, dtype: DType) -> int | None:
        """None if TMA cannot load it."""
        widths = (size // dtype.itemsize for size in self.tma_pitches if self.im2col.fits_tma)
        return next((width for width in widths if self.im2col.pitch % width == 0), None)

    def has_vectors(self, fitted: Fitted, count: int) -> bool:
        return self.im2col.images.shape[-1] % count == 0 and self.im2col.pitch % count == 0

    @staticmethod
    def check(kernel: Gemm) -> None:
        for side, tile in zip(SIDES, (kernel.a_tile, kernel.b_tile), strict=True):
            if not isinstance(load := kernel.load(side), Im2colLoad):
                continue
            if load.transform and (side == "b" or kernel.tiling.depth.bit_count() > 1):
                raise ValueError("with a prologue, the images must be the kernel's `a`, and its depth a power of two")
            if load.widest_panel and load.widest_panel % tile.panel_width:
                raise ValueError(f"TMA would load {tile.panel_width} channels at a time, and they must lie in one tap")
            if load.by_threads and not (
                is_power_of_two(tile.line_length) and tile.bytes % (CHUNK * WARP * WARPGROUP) == 0
            ):
                raise ValueError("where threads copy the images, a tile must have a power of two of their channels")

    @staticmethod
    def spills(kernel: HopperGemm, side: Side) -> bool:
        load, tile = kernel.load(side), kernel.a_tile if side == "a" else kernel.b_tile
        assert isinstance(load, Im2colLoad)
        is_short = (kernel.block.roles[-1].registers or load.registers) < load.registers
        return (is_short and (load.by_threads or load.rank > 2)) or (load.by_threads and tile.lines > 128)

    def transformed(self, program: ProgramBuilder, dtype: DType, name: str) -> Self:
        assert self.transform is not None
        program.reasons.append("The prologue runs first, on its own: fused, it would be slower, or cannot be.")
        images = self.im2col.images
        made = program.matrices(images.shape, dtype)

        def by_channel(view: View) -> View:
            return view.restrided(images.shape, (*[0] * (len(images.shape) - 2), view.strides[1], view.strides[-1]))

        by_pixel = self.transform if self.major == "row" else self.transform.T
        function = replace(by_pixel.map_views(by_channel), outputs=(made,))
        by_group = images.with_moved_axis(-2, 0), function.map_views(lambda view: view.with_moved_axis(-2, 0))
        epilogues.apply_by_rows(program, *by_group, sum_dtype(dtype), "run the prologue")
        return replace(self, transform=None, im2col=replace(self.im2col, images=made))

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        if isinstance(kernel, HopperGemm) and not kernel.load(side).by_threads:
            return self.im2col.tma_argument(kernel.access(side))
        return self.im2col.argument()

    def repair_argument(self, side: Side) -> dict[str, Any]:
        return self.im2col.argument()

    def transform_argument(self, kernel: Gemm, side: Side) -> dict[str, Any] | None:
        plain = super().transform_argument(kernel, side)
        return plain and {"plain": plain, "grid": self.im2col.grid_argument()}


@dataclass(frozen=True)
class Taps(Nested):
    """Filters whose taps lie in rows, as a subgrid's do. The loader has the groups for its only batch axis."""

    _: KW_ONLY
    row_length: int
    row_stride: int

    @classmethod
    def of_grid(cls, parts: View, deepest: int) -> Taps:
        """An `a` from (groups, rows of taps, taps, filters, channels)."""
        (groups, rows, length, count, channels), (of_groups, of_rows, of_taps, *strides) = parts.shape, parts.strides
        matrix = parts.restrided((groups, count, rows * length * round_up(channels, deepest)), (of_groups, *strides))
        return cls(matrix, inner=channels, outer_stride=of_taps, deepest=deepest, row_length=length, row_stride=of_rows)

    def completed(self, load: Load) -> Load:
        return replace(super().completed(load), kind="taps")

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        lines, pitch = self.matrix if side == "a" else self.matrix.mT, round_up(self.inner, self.deepest)
        (groups, count, terms), (of_groups, *strides) = lines.shape[-3:], lines.strides[-3:]
        shape = groups, terms // pitch // self.row_length, self.row_length, count, self.inner
        parts = lines.restrided(shape, (of_groups, self.row_stride, self.outer_stride, *strides))
        matrices = self.matrix_argument(parts if side == "a" else parts.mT, kernel, side)
        return {"matrices": matrices, "pitch": divisor(pitch), "row_length": divisor(self.row_length)}
