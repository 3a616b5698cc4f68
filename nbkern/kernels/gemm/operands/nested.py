"""Matrices whose K runs over two axes. The outer one is loaded as the innermost batch axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.tile.experimental import Divisor, JoinedSource, Scalar


@dataclass(frozen=True)
class NestedTerms(JoinedSource):
    """A kernel parameter."""

    matrices: Any  # GlobalTiles, or a StridedArray
    side: Side
    pitch: Divisor = Divisor()  # terms of the inner axis, in whole steps. Those beyond its edge read as zero

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.matrices,)

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        outer, term = self.pitch.divide(column if self.side == "a" else row)
        empty.load(self.matrices, self.batch_of(outer, batch), *((row, term) if self.side == "a" else (term, column)))

    def batch_of(self, outer: Scalar, batch: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        return outer, *batch[:-1]


class NestedLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> NestedTerms:
        return NestedTerms(super().tiles(plan, side), side)
