"""A thread's sums in the portable GEMM, and how its reductions find the other threads of a row or a column."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.subtile import Subtile
from nbkern.tile import warp_index
from nbkern.tile.experimental import Place, Scalar, Tiling


@dataclass(frozen=True)
class Squares(Subtile):
    """All of them, in squares of four by four. A warp is 4 x 8 threads, and a block 4 x 2 warps."""

    def spans(self) -> list[tuple[int, int]]:
        """Of each column of squares."""
        return [(first, PortableGemm.VEC) for first in sorted({column for _, column in self.starts})]

    def masks(self, by_row: bool) -> tuple[int, ...]:
        """The bits by which the lanes that share a line differ."""
        return (2, 4, 8) if by_row else (1, 16)

    def slot(self, tiling: Tiling, place: Place, by_row: bool) -> Scalar:
        """Which of a line's parts this warp has."""
        down, across = PortableGemm.warps
        if by_row:
            return place.column // tiling.columns * across + warp_index() % across
        return place.row // tiling.rows * down + warp_index() // across
