"""A tile that all the consumer warps write, each its own rows, and that the tensor cores then read whole."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Scalar
from nbkern.tile.fragment import Fragment
from nbkern.tile.pipeline import FullStage, Pipeline
from nbkern.tile.shared import SharedTile
from nbkern.tile.waiting import wait_for_phase


@dataclass(frozen=True)
class Exchange:
    """Built on a pipeline of two stages with one tile.

    A warp must be done reading one stage before it posts to the next. Then nobody need wait to write: whoever has seen
    a stage complete knows that the other is free.
    """

    ring: Pipeline

    def post(self, rows: Fragment) -> Posted:
        slot, lap = self.ring._advance("consumer")
        stage = FullStage(self.ring, slot)
        ((name, _),) = self.ring.plan.tiles
        tile = getattr(stage, name)
        tile.store_own_rows(rows)
        stage.release()  # its fence lets wgmma see the rows
        return Posted(tile, self.ring._empty(slot), lap)


@dataclass(frozen=True)
class Posted:
    _tile: SharedTile
    _barrier: Scalar
    _lap: Scalar

    def wait(self) -> SharedTile:
        """The tile, once every warp has posted its rows."""
        wait_for_phase(self._barrier, self._lap, 1)
        return self._tile
