"""Matrices whose tiles are gathered row by row with cp.async, which TMA cannot do."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.indexed import IndexedArray, Transposed
from nbkern.tile import Tile, float32, thread_index
from nbkern.tile.experimental import CHUNK, WARP, WARPGROUP, LineSource, Place, Scalar, StridedAccess, StridedMatrix


@dataclass(frozen=True)
class GatheredTiles:
    """A kernel parameter: tiles whose lines are indexed rows, which so many threads copy together.

    The host found that the rows' stride fits 32 bits.
    """

    source: IndexedArray
    tile: Tile
    threads: int

    def source_for(self, place: Place) -> LookedUp:
        tile, matrix = self.tile, place.matrix_of(self.source)
        chunks = tile.line_length * tile.dtype.itemsize // CHUNK
        _, line = tile.along_and_across(place.row, place.column)
        first, apart = line + thread_index() % self.threads // chunks, self.threads // chunks
        indices = tuple(matrix.index(first + further) for further in range(0, tile.lines, apart))
        return LookedUp(self.source.array[place.batch].with_adjacent_columns(), indices, apart)


@dataclass(frozen=True)
class LookedUp(LineSource):
    """The source of one row of tiles. It holds the indices of the rows that this thread copies."""

    _matrix: StridedMatrix
    _indices: tuple[Scalar, ...]  # -1 for none
    _apart: int

    def line_at(self, further: int, column: Scalar) -> tuple[Scalar, Scalar]:
        index = self._indices[further // self._apart]
        return self._matrix.moved(0, column).near_address(index), index >= 0

    @property
    def columns(self) -> Scalar:
        return self._matrix.columns


class GatheredLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> GatheredTiles | IndexedArray | Transposed:
        rows = IndexedArray.describe(StridedAccess(plan.dtype))
        if isinstance(plan, PortableGemm):
            return rows if side == "a" else Transposed(rows)
        threads = WARP * WARPGROUP if isinstance(plan, HopperGemm) else plan.block.threads
        return GatheredTiles(rows, plan.a_tile if side == "a" else plan.b_tile, threads)

    def scales(self) -> IndexedArray:
        return IndexedArray.describe(StridedAccess(float32))
