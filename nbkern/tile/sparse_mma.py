"""Products whose `a` keeps two of each four terms. They are used as `Wgmma` and `WarpMma` are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbkern.compiler import Scalar, bind, convert
from nbkern.plan.dtypes import DType, int32
from nbkern.plan.packing import FIRST_TWO
from nbkern.plan.tiles import CHUNK
from nbkern.tile.fragment import Fragment, pinned
from nbkern.tile.mma import Registers, Slice, WarpMma
from nbkern.tile.shared import SharedTile
from nbkern.tile.wgmma import ROWS, Wgmma, descriptor

_sparse = bind("sparse")

_DEPTH_BYTES = 64  # of one instruction's `b`


def sparse_depth(dtype: DType) -> int:
    return _DEPTH_BYTES // dtype.itemsize


@dataclass(frozen=True)
class SparseTerms:
    """What a sparse `MadeOperand` gives for some terms."""

    values: SharedTile  # row-major, of all the stage's terms
    metadata: tuple[tuple[Scalar, ...], ...]  # by strip and instruction, as sparse.ptx describes it


@dataclass(frozen=True)
class SparseWgmma(Wgmma):
    _depth_bytes = _DEPTH_BYTES

    def _operand(self, a: Any, b: SharedTile, terms: range) -> tuple[Callable[..., Any], Callable[[int, int], Any]]:
        tile, (low, high), words = a.values.tile, descriptor(a.values, "row"), tuple(map(pinned, a.metadata))
        low += tile.unswizzled_offset(self.layout.band_row(), 0) // CHUNK
        if tile.dtype.bits == 16:
            instruction = partial(_sparse.by_warpgroup, type=tile.dtype, b_transposed=b.tile.major != "column")
        elif tile.dtype.is_fp8:
            instruction = partial(_sparse.fp8_by_warpgroup, a_type=tile.dtype, b_type=b.tile.dtype)
        else:
            instruction = partial(_sparse.int8_by_warpgroup)

        def part(strip: int, depth: int) -> tuple[Scalar, Scalar]:
            start = low + tile.unswizzled_offset(strip * ROWS, terms[depth] // 2) // CHUNK
            return start, words[strip][depth // sparse_depth(tile.dtype)]

        return partial(instruction, a_high=high), part


@dataclass(frozen=True)
class _SparseSlice(Slice):
    """The registers of each strip end with its metadata."""

    def _multiply(self, sums: Registers, a: Registers, b: Registers) -> Registers:
        if self.dtype.is_integer:
            return _sparse.int8_by_warp(sums, a[:-1], b, a[-1])
        return _sparse.by_warp(
            sums, a[:-1], b, a[-1], depth=sparse_depth(self.dtype), a_type=self.dtype, b_type=self.b_dtype
        )


@dataclass(frozen=True)
class SparseWarpMma(WarpMma):
    _depth_bytes = _DEPTH_BYTES

    def _nothing(self) -> Slice:
        dense = super()._nothing()
        a = tuple((*it, convert(FIRST_TWO, int32)) for it in dense.a)
        return _SparseSlice(*self._dtypes, a, tuple(2 * it for it in dense.b))

    def _check(self, a: Fragment | SharedTile, b: SharedTile) -> None:
        """Its maker does."""

    def _load(self, a: Any, b: SharedTile, depth: int) -> Slice:
        step = sparse_depth(self.dtype)
        pairs = zip(self._load_a(a.values, depth // 2), a.metadata, strict=True)
        halves = zip(self._load_b(b, depth), self._load_b(b, depth + step // 2), strict=True)
        strips = tuple((*values, words[depth // step]) for values, words in pairs)
        return _SparseSlice(*self._dtypes, strips, tuple(first + second for first, second in halves))
