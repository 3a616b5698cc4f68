"""What all pipelines share: a ring of stages between a producer and its consumers.

    producer:  stage = ring.acquire();  stage.a.load(...);  stage.commit()      and at the end  ring.close()
    consumer:  stage = ring.wait();     ... stage.a ...     stage.release()

Each end of each thread keeps its own place in the ring, so the two ends may be the same warp.

`commit` is the producer's one arrival and comes after the loads, so values that were stored into the stage are
published with it, and the TMA and cp.async rings have the same steps. Every consumer warp releases, not one thread of a
warpgroup: that is right for any kind of read, and no slow warp can be lapped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.compiler import Cell, Scalar, select
from nbkern.plan.block import PipelinePlan
from nbkern.plan.tiles import Slab
from nbkern.tile.shared import Scratch, SharedSlab, SharedTile, in_shared


class JoinedSource:
    """Several arrays that a stage's tile is loaded from as if they were one."""

    @property
    def parts(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Ring:
    plan: PipelinePlan
    data_offset: int

    def reused_as(self, slab: Slab) -> SharedSlab:
        """The memory of all stages, for when none will be filled or read again."""
        if slab.bytes > self.plan.stages * self.plan.stage_bytes:
            raise ValueError(f"the stages of pipeline {self.plan.name!r} cannot hold {slab.bytes:,} bytes")
        return in_shared(slab, self.data_offset)

    def _place(self, end: str) -> tuple[Cell, Cell]:
        return Cell(f"{self.plan.name} {end} slot"), Cell(f"{self.plan.name} {end} lap")

    def _advance(self, end: str) -> tuple[Scalar, Scalar]:
        slots, laps = self._place(end)
        slot, lap = slots.read(), laps.read()
        wraps = slot == self.plan.stages - 1
        slots.write(select(wraps, 0, slot + 1))
        laps.write(lap + wraps)
        return slot, lap

    def _tile(self, name: str, slot: Scalar) -> SharedTile | SharedSlab:
        tiles = dict(self.plan.tiles)
        if name not in tiles:
            raise AttributeError(f"a stage of pipeline {self.plan.name!r} has no {name}; it holds {', '.join(tiles)}")
        return in_shared(tiles[name], self.data_offset + self.plan.tile_offsets[name] + slot * self.plan.stage_bytes)


@dataclass(frozen=True)
class StageHandle:
    """One end's hold on a stage. The stage's tiles are its attributes."""

    _ring: Ring
    _slot: Scalar

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._offer(self._ring._tile(name, self._slot))

    def beside(self, scratch: Scratch) -> Any:
        """This stage's own among scratch that has one for each stage. The stage's barriers guard it too."""
        return scratch[self._slot]

    def _offer(self, tile: Any) -> Any:
        return tile
