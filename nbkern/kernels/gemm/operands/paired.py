"""Two matrices as the `b` of one product. Half of each warp's columns come from each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.tile import select
from nbkern.tile.experimental import GlobalTiles, JoinedSource, Scalar


@dataclass(frozen=True)
class Paired(JoinedSource):
    """A kernel parameter. K is the contiguous axis of both."""

    first: Any  # GlobalTiles, or a StridedArray
    second: Any
    warp_columns: int

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.first, self.second

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        if isinstance(self.first, GlobalTiles):
            for half, source in zip(empty.halves(), self.parts, strict=True):
                half.load(source, batch, row, column // 2)
        else:
            empty.gather(lambda line: self._line_at(batch, row, column + line), self.first.rows - row)

    def _line_at(self, batch: tuple[Scalar, ...], term: Scalar, column: Scalar) -> tuple[Scalar, Scalar]:
        """Of strided arrays: the address of an element of the pair, and whether its column exists."""
        half = self.warp_columns // 2
        own, is_second = column // self.warp_columns * half + column % half, column % self.warp_columns >= half
        first, second = (
            array[batch].T.with_adjacent_columns().address(own, term) for array in (self.first, self.second)
        )
        return select(is_second, second, first), own < self.first.columns


class PairedLoader(DenseLoader):
    parts = 2

    def tiles(self, plan: Gemm, side: Side) -> Paired:
        part = super().tiles(plan, side)
        return Paired(part, part, plan.tiling.columns // plan.warps[1])
