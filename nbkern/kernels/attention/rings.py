"""The stages in which Hopper's keys and values wait: rings of their own, or one where the keys hold the values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.plan import HopperAttention
from nbkern.kernels.attention.sources import KeySource
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import SharedTile
from nbkern.tile.experimental import FullStage, Pipeline, PlannedBlock

Stage = tuple[SharedTile, FullStage | None]  # an operand, and what its product releases


def rings_of(plan: HopperAttention, block: PlannedBlock) -> Any:
    keys, to_clear = block.pipeline("keys"), block.pipeline("values to clear")
    return SharedRing(keys, to_clear) if plan.cache.is_shared else Rings(keys, block.pipeline("values"), to_clear)


@dataclass(frozen=True)
class Rings:
    keys: Pipeline
    values: Pipeline
    to_clear: Pipeline

    def feed_keys(self, k: KeySource, task: Task, block: KeyBlock) -> None:
        k.feed(self.keys, "k", task, block)

    def feed_values(self, v: KeySource, task: Task, block: KeyBlock) -> None:
        v.feed_used(self.values, "v", task, block, via=self.to_clear)

    def next_keys(self) -> Stage:
        stage = self.keys.wait()
        return stage.k, stage

    def next_values(self) -> Stage:
        stage = self.values.wait()
        return stage.v, stage


@dataclass(frozen=True)
class SharedRing:
    keys: Pipeline
    to_clear: Pipeline

    def feed_keys(self, k: KeySource, task: Task, block: KeyBlock) -> None:
        k.feed_used(self.keys, "k", task, block, via=self.to_clear)

    def feed_values(self, v: KeySource, task: Task, block: KeyBlock) -> None:
        """They came with the keys."""

    def next_keys(self) -> Stage:
        return self.keys.wait().k, None

    def next_values(self) -> Stage:
        stage = self.keys.revisit()
        return stage.k, stage
