"""The host's half of a schedule: how a batch of products is cut into tiles, and who takes which."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors
from nbkern.plan.strided import counts_argument
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.traced import atomic, least, most
from nbkern.plan.view import View


@dataclass(frozen=True)
class Tiling:
    """A block makes one tile at a time, `depth` terms a step, and a cluster a patch of neighbouring tiles."""

    rows: int
    columns: int
    depth: int
    cluster_rows: int = 1
    cluster_columns: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def T(self) -> Tiling:
        return Tiling(self.columns, self.rows, self.depth, self.cluster_columns, self.cluster_rows)

    def patches(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many go down and across one matrix."""
        down = ceil_div(shape[-2], self.rows * self.cluster_rows)
        return down, ceil_div(shape[-1], self.columns * self.cluster_columns)

    def corner(self, down: Any, across: Any, rank: Any) -> tuple[Any, Any]:
        """The first row and column of one block's tile in a patch. It takes run-time values as well as numbers."""
        row = down * self.cluster_rows + rank % self.cluster_rows
        return row * self.rows, (across * self.cluster_columns + rank // self.cluster_rows) * self.columns

    def band_height(self, down: int, workers: int) -> int:
        """The patches in flight read least when they form a square."""
        aspect = self.columns * self.cluster_columns / (self.rows * self.cluster_rows)
        return ceil_div(down, _count_bands(down, workers * aspect))

    def count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-2]) * math.prod(self.patches(shape))


@atomic
def _count_bands(down: int, square: float) -> int:
    return min(down, max(1, round(down / math.sqrt(square))))


@dataclass(frozen=True)
class Division:
    """The work of a launch, dealt out to `workers` clusters.

    They take the first `whole` patches in turn. The steps of the others are then laid end to end, `pitch` apart, and
    each worker takes `quota` of them. What worker w sums of the p-th of those patches is partial sum number w + p, and
    a second kernel adds those up in order. So no block ever waits for another, and no flag needs resetting.
    """

    patches: int
    steps: int
    workers: int
    whole: int
    pitch: int = 1
    quota: int = 1

    @classmethod
    def by_tiles(cls, patches: int, steps: int, workers: int) -> Division:
        return cls(patches, steps, least(workers, patches), patches)

    @classmethod
    def split_k(cls, patches: int, steps: int, workers: int, parts: int | None = None) -> Division:
        """Each patch of the last, short wave is cut into equal parts: as many as there are workers for, at most."""
        rest = patches % workers
        quota = ceil_div(steps, least(parts or workers, workers // most(rest, 1)))
        if rest == 0 or quota == steps:
            return cls.by_tiles(patches, steps, workers)
        parts = ceil_div(steps, quota)
        return cls(patches, steps, workers if patches > rest else rest * parts, patches - rest, parts * quota, quota)

    @classmethod
    def stream_k(cls, patches: int, steps: int, workers: int) -> Division:
        """The last, short wave is shared equally, wherever the cuts fall."""
        rest = patches % workers
        quota = ceil_div(rest * steps, workers)
        if rest == 0 or quota == steps:
            return cls.by_tiles(patches, steps, workers)
        busy = workers if patches > rest else ceil_div(rest * steps, quota)
        return cls(patches, steps, busy, patches - rest, steps, quota)

    @property
    def shared_patches(self) -> int:
        return self.patches - self.whole

    @property
    def is_countable(self) -> bool:
        """Whether every position among the shared steps fits 32 bits."""
        return most((self.shared_patches + 1) * self.pitch, (self.workers + 1) * self.quota) <= MAX_COUNT

    @property
    def partial_slots(self) -> int:
        return self.shared_patches and ceil_div(self.shared_patches * self.pitch, self.quota) + self.shared_patches - 1

    def argument(self, tiling: Tiling, shape: tuple[int, ...]) -> dict[str, Any]:
        """The launch argument for a `Schedule` over results of this shape."""
        down, across = tiling.patches(shape)
        height = tiling.band_height(down, self.workers)
        parts = self.pitch // self.quota if self.pitch % self.quota == 0 else 1
        return {
            "steps": self.steps,
            "whole": self.whole,
            "shared_steps": self.shared_patches * self.pitch,
            "pitch": divisor(self.pitch),
            "quota": divisor(self.quota),
            # Neighbouring blocks take the same part of different patches, so that L2 can merge their requests.
            "interleave": divisor(self.shared_patches if parts > 1 else self.workers),
            "parts": parts,
            "across": across,
            "whole_bands": down // height,
            "per_matrix": divisor(down * across),
            "per_band": divisor(height * across),
            "height": divisor(height),
            "last_height": divisor((down - 1) % height + 1),
            "batch_lengths": divisors(shape[:-2], BATCH_AXES - 1),
            "cluster_rows": divisor(tiling.cluster_rows),
            "cluster_columns": tiling.cluster_columns,
        }


def grouped_argument(tiling: Tiling, division: Division, sizes: View, shape: tuple[int, ...]) -> dict[str, Any]:
    """The launch argument for a `GroupedSchedule` over results of this shape, (groups, rows in all, columns)."""
    down, across = tiling.patches(shape)
    height = tiling.band_height(down, division.workers)
    counts = {"groups": sizes.shape[0], "rows": shape[-2], "steps": division.steps, "across": across}
    return counts | {"sizes": counts_argument(sizes), "height": height, "per_band": divisor(height * across)}
