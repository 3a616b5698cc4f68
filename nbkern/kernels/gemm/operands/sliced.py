"""A `b` of float32, as bfloat16 slices. A stage holds all of a step's, so each is loaded once for all its products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.slices import SLICES
from nbkern.tile.experimental import GlobalTiles, JoinedSource, Scalar


@dataclass(frozen=True)
class Slices(JoinedSource):
    """A kernel parameter."""

    tiles: GlobalTiles

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.tiles,)

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        empty.load(self.tiles, batch, row * SLICES, column)


class SlicedLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> Slices:
        return Slices(super().tiles(plan, side))
