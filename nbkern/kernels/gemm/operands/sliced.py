"""float32 as bfloat16 slices. A stage holds all of a step's, so each is loaded once for all its products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.repair import WarpRepair
from nbkern.kernels.gemm.slices_plan import PAIRS, SCALE, SLICES, STEP
from nbkern.tile import Fragment, Wgmma
from nbkern.tile.experimental import GlobalTiles, JoinedSource, Pending, Scalar


@dataclass(frozen=True)
class Slices(JoinedSource):
    """A kernel parameter."""

    tiles: GlobalTiles
    side: Side

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.tiles,)

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        empty.load(self.tiles, batch, *((row, column * SLICES) if self.side == "a" else (row * SLICES, column)))


@dataclass(frozen=True)
class ScaledProduct:
    _pending: Pending

    def wait(self) -> Fragment:
        return self._pending.wait() * SCALE**-2


@dataclass(frozen=True)
class SlicedWgmma(Wgmma):
    """One step's product, for a promotion to add up: the tensor cores truncate, so they must not sum many."""

    def issue(self, a: Any, b: Any, onto: Any = None, release: Any = None) -> Any:
        for of_a, of_b in PAIRS:
            slices = a.column_part(of_a, STEP), b.T.column_part(of_b, STEP).T
            onto = Wgmma.issue(self, *slices, onto, release if (of_a, of_b) == PAIRS[-1] else None)
        return ScaledProduct(onto)


class SlicedLoader(DenseLoader):
    wgmma = SlicedWgmma
    repair = WarpRepair

    def tiles(self, plan: Gemm, side: Side) -> Slices:
        return Slices(super().tiles(plan, side), side)
