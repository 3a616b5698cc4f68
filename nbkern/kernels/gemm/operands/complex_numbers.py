"""Complex matrices that stand for real ones. Their tiles hold the numbers as they lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.mma.complex_numbers import ComplexMma
from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.double import ComplexLoad
from nbkern.tile.experimental import GlobalTiles, JoinedSource, Scalar


@dataclass(frozen=True)
class ComplexTiles(JoinedSource):
    """A kernel parameter."""

    pairs: GlobalTiles
    plan: ComplexLoad

    @property
    def parts(self) -> tuple[GlobalTiles]:
        return (self.pairs,)

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        empty.load(self.pairs, batch, *self.plan.stored(row, column))

    def prefetch_tile(self, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        self.pairs.prefetch_tile(batch, *self.plan.stored(row, column))


class ComplexLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> ComplexTiles:
        load = plan.load(side)
        assert isinstance(load, ComplexLoad)
        return ComplexTiles(super().tiles(plan, side), load)

    def hopper_mma(self, plan: Any) -> ComplexMma:
        tiling, (down, across) = plan.tiling, plan.warps
        return ComplexMma(tiling.rows, tiling.columns, tiling.depth // 2, down, across, plan.parts_side)
