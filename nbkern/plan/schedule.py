"""The host's half of a schedule: how a batch of matrices is cut into tiles, and in which order they are taken."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.tiles import BATCH_AXES

MAX_COUNT = 2**31 - 2**16  # kernels count in 32 bits, and run a little past the end


@dataclass(frozen=True)
class Tiling:
    """A block makes one tile at a time, and a cluster a patch of neighbouring tiles."""

    rows: int
    columns: int
    cluster_rows: int = 1
    cluster_columns: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    def patches(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many go down and across one matrix."""
        down = ceil_div(shape[-2], self.rows * self.cluster_rows)
        return down, ceil_div(shape[-1], self.columns * self.cluster_columns)

    def count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-2]) * math.prod(self.patches(shape))

    def argument(self, shape: tuple[int, ...], clusters: int) -> dict[str, Any]:
        """The launch argument for a `Schedule` of `clusters` clusters at a time over results of this shape."""
        down, across = self.patches(shape)
        # The patches in flight at one time read least when they form a square.
        aspect = self.columns * self.cluster_columns / (self.rows * self.cluster_rows)
        bands = max(1, round(down / math.sqrt(clusters * aspect)))
        height = ceil_div(down, min(bands, down))
        batch = (*shape[:-2][::-1], *[1] * BATCH_AXES)[: BATCH_AXES - 1]
        return {
            "count": self.count(shape),
            "across": across,
            "whole_bands": down // height,
            "per_matrix": divisor(down * across),
            "per_band": divisor(height * across),
            "height": divisor(height),
            "last_height": divisor(down % height or height),
            "batch_lengths": {str(axis): divisor(length) for axis, length in enumerate(batch)},
        }
