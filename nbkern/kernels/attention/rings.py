"""The way of Hopper's keys and values from the producer's warps to the tensor cores.

Keys and values have a ring each, or share one if the keys hold the values. FP8 waits in further rings: if the
warpgroups that widen it loaded it themselves, they would wait for memory at each tile.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.plan import HopperAttention
from nbkern.kernels.attention.sources import KeySource, TileOf
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import SharedTile, warp_index, when
from nbkern.tile.experimental import WARPGROUP, FullStage, NarrowTile, Pipeline, PlannedBlock, Scalar, elect_one

Stage = tuple[SharedTile, FullStage | None]  # an operand, and what its product releases


def rings_of(plan: HopperAttention, block: PlannedBlock) -> Any:
    first = block.role("producer").first_warp

    def named(keys: str, values: str) -> Rings:
        kind, second = (SharedRing, keys) if plan.cache.is_shared else (Rings, values)
        feeders = range(first, first + plan.feeders)
        return kind(block.pipeline(keys), block.pipeline(second), block.pipeline("values to clear"), feeders)

    if not plan.cache.narrow:
        return named("keys", "values")
    wideners = range(plan.warpgroups + 1, plan.warpgroups + 1 + plan.wideners)
    return WideningRings(named("narrow keys", "narrow values"), named("keys", "values"), wideners)


@dataclass(frozen=True)
class Rings:
    """TMA fills one with keys and one with values."""

    keys: Pipeline
    values: Pipeline
    to_clear: Pipeline
    feeders: range  # the first of these warps loads the keys, and the last the values

    @property
    def are_mine(self) -> Scalar:
        """Whether this warp of the producer calls the next two."""
        return warp_index() < self.feeders.stop

    def feed_keys(self, k: KeySource, task: Task, block: KeyBlock) -> None:
        with when(warp_index() == self.feeders[0]):
            k.feed(self.keys, _keys, task, block)

    def feed_values(self, v: KeySource, task: Task, block: KeyBlock) -> None:
        with when(warp_index() == self.feeders[-1]):
            v.feed_used(self.values, _values, task, block, via=self.to_clear)

    def next_keys(self) -> Stage:
        stage = self.keys.wait()
        return stage.k, stage

    def next_values(self) -> Stage:
        stage = self.values.wait()
        return stage.v, stage


@dataclass(frozen=True)
class SharedRing(Rings):
    """The two are one, since the keys' first columns are the values."""

    def feed_keys(self, k: KeySource, task: Task, block: KeyBlock) -> None:
        with when(warp_index() == self.feeders[0]):
            k.feed_used(self.keys, _keys, task, block, via=self.to_clear)

    def feed_values(self, v: KeySource, task: Task, block: KeyBlock) -> None:
        """They came with the keys."""

    def next_keys(self) -> Stage:
        return self.keys.wait().k, None

    def next_values(self) -> Stage:
        stage = self.keys.revisit()
        return stage.k, stage


@dataclass(frozen=True)
class WideningRings:
    """TMA brings FP8, and further warpgroups widen it. So the products keep the queries' 16 bits."""

    narrow: Rings
    wide: Rings
    wideners: range  # the first of these warpgroups takes the keys, and the last the values

    @property
    def are_mine(self) -> Scalar:
        return self.narrow.are_mine | (warp_index() >= WARPGROUP * self.wideners.start)

    def feed_keys(self, k: KeySource, task: Task, block: KeyBlock) -> None:
        self.narrow.feed_keys(k, task, block)
        _widen(self.narrow.keys, self.wide.keys, _keys, self.wideners[0])

    def feed_values(self, v: KeySource, task: Task, block: KeyBlock) -> None:
        if not isinstance(self.narrow, SharedRing):
            self.narrow.feed_values(v, task, block)
            _widen(self.narrow.values, self.wide.values, _values, self.wideners[-1])

    def next_keys(self) -> Stage:
        return self.wide.next_keys()

    def next_values(self) -> Stage:
        return self.wide.next_values()


def _keys(stage: Any) -> Any:
    return stage.k


def _values(stage: Any) -> Any:
    return stage.v


def _widen(narrow: Pipeline, wide: Pipeline, tile_of: TileOf, warpgroup: int) -> None:
    with when(warp_index() // WARPGROUP == warpgroup):
        stage, empty = narrow.wait(), wide.acquire()
        tile_of(empty).fill(NarrowTile(tile_of(stage)))
        stage.release_unfenced()  # filling has fenced
        empty.publish()
        with when(elect_one() & (warp_index() % WARPGROUP == 0)):
            empty.commit()
