"""Ranks the kernels on offer for one product, with each way to divide its work, by the cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.plan.any_cluster import AnyClusterGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.gemm import cost
from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig
from nbkern.ops.gemm.double_cost import DoubleModel
from nbkern.ops.gemm.extent import Extent
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.packed_cost import PackedModel
from nbkern.ops.gemm.rates import RATES
from nbkern.ops.gemm.slicing_cost import SlicingModel
from nbkern.ops.gemm.variants import Variant, in_each_cluster, variants
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float32
from nbkern.plan.image import Siblings
from nbkern.plan.schedule import Division

_FEWEST_STEPS_TO_SHARE = 8
_FINALISTS = 4
_ROOM_FOR_CLUSTERS = 1.1  # by which a kernel in its likely cluster may miss the margin


@dataclass(frozen=True)
class Choice:
    path: str
    kernel: Gemm
    fit: Fit
    swap: bool
    schedule: str
    division: Division
    reasons: tuple[str, ...]
    siblings: Siblings | None

    @property
    def blocks(self) -> int:
        return self.division.workers * self.kernel.cluster

    @property
    def config(self) -> GemmConfig:
        tiling, division = self.kernel.tiling, self.division
        on_hopper = isinstance(self.kernel, HopperGemm)
        splits = {"split_k": division.pitch // division.quota, CLUSTER_SPLIT_K: self.kernel.cluster_splits}
        return GemmConfig(
            tile=(tiling.rows, tiling.columns, tiling.depth),
            stages=self.kernel.stages,
            cluster=(tiling.cluster_rows, tiling.cluster_columns) if on_hopper else None,
            schedule=self.schedule,
            splits=splits.get(self.schedule),
            ping_pong=self.kernel.ping_pong if on_hopper else None,
            swap=self.swap,
        )


@dataclass(frozen=True)
class Candidate(Choice):
    extent: Extent  # as the kernel sees it
    room: int  # for clusters, on the card
    cycles: float


class Orientation(NamedTuple):
    swap: bool
    fit: Fit
    extent: Extent


Orientations = tuple[Orientation, ...]


def ranked(
    orientations: Orientations,
    path: str,
    card: Card,
    config: GemmConfig,
    margin: float,
    finalists: int | None = _FINALISTS,
) -> list[Candidate]:
    """A kernel that takes any cluster is first weighed in a likely one. The best so many are then weighed in others."""
    ranking, refusal, entrants = _Ranking(path, card, config, margin), "these operands cannot take those sides", []
    for orientation in orientations:
        model = model_for(orientation.fit, path)(orientation.extent, orientation.fit, path, card)
        offered, refusal = variants(orientation.fit, path, card, config)
        for variant in offered:
            is_free = isinstance(variant.kernel, AnyClusterGemm) and not config.cluster
            first, *others = _clustered(variant, orientation.extent, card) if is_free else [variant]
            cycles = ranking.weigh(first, orientation, model, _ROOM_FOR_CLUSTERS if others else 1)
            entrants += [(cycles, others, orientation, model)] if others else []
    for _, others, orientation, model in sorted(entrants, key=lambda it: it[0])[:finalists]:
        for variant in others:
            ranking.weigh(variant, orientation, model)
    if not ranking.found and ranking.is_too_large:
        raise ValueError(f"The result would take more than {MAX_COUNT:,} tiles; split the product.")
    if not ranking.found:
        raise ValueError(f"config is {config}, which does not fit the {path} path on {card.name}: {refusal}.")
    return sorted(ranking.found, key=lambda choice: choice.cycles)


def model_for(fit: Fit, path: str) -> type[cost.Model | DoubleModel]:
    if (path, fit.a.load.dtype) == ("sm90", float32):
        return SlicingModel
    if (path, fit.a.load.kind) == ("sm90", "packed") and fit.batching.plan.is_static:
        return PackedModel
    return DoubleModel if path == "sm90" and fit.a.load.dtype.bits == 64 else cost.Model


def _clustered(variant: Variant, extent: Extent, card: Card) -> list[Variant]:
    """In each cluster that the tiles can fill, the likeliest first.

    Those larger than a pair leave SMs idle, and pay only where lines straddle L2's and so take twice the requests.
    """
    tiling, is_aligned = variant.kernel.tiling, extent.is_aligned
    shapes, (down, across) = (
        in_each_cluster(variant, card, 2 if is_aligned else MAX_CLUSTER),
        tiling.patches(extent.shape),
    )
    likely = min(down, 2), min(across, 2)
    if is_aligned and likely == (2, 2):
        likely = (2, 1) if tiling.columns >= tiling.rows else (1, 2)
    kept = [(rows, columns) for rows, columns in shapes if 4 * down >= 3 * rows and 4 * across >= 3 * columns]
    return [shapes[it] for it in sorted(kept, key=lambda shape: shape != likely)]


class _Ranking:
    def __init__(self, path: str, card: Card, config: GemmConfig, margin: float) -> None:
        self._path, self._card, self._config, self._margin = path, card, config, margin
        self._best, self.is_too_large = math.inf, False
        self.found: list[Candidate] = []

    def weigh(
        self, variant: Variant, orientation: Orientation, model: cost.Model | DoubleModel, slack: float = 1
    ) -> float:
        """Adds the divisions that may come within the margin, times `slack`. Gives the fewest cycles among them."""
        (swap, fit, extent), kernel, least = orientation, variant.kernel, math.inf
        patches, steps = count_patches(fit, kernel, extent.shape), ceil_div(extent.depth, kernel.tiling.depth)
        at_least = model.at_least(variant, patches, steps) / (self._margin * slack)
        self.is_too_large |= patches > MAX_COUNT
        if patches > MAX_COUNT or at_least > self._best:
            return least
        room = max(1, self._card.resident_clusters(kernel.cluster, variant.resident))
        for name, division in divisions(kernel, patches, steps, room, self._config):
            cycles = model.cycles(variant, division)
            least, self._best = min(least, cycles), min(self._best, cycles)
            self.found.append(Candidate(self._path, kernel, fit, swap, name, division, (), None, extent, room, cycles))
            if at_least + RATES.combine_launch / self._margin > self._best:  # further divisions all need that
                break
        return least


def count_patches(fit: Fit, kernel: Gemm, shape: tuple[int, ...]) -> int:
    """A guess will do for blocks that go on until none is left."""
    return (fit.batching.most_patches if kernel.takes_one_tile else fit.batching.patches)(kernel.tiling, shape)


def _may_share(kernel: Gemm, division: Division, config: GemmConfig) -> bool:
    """Sharing out steps takes reductions out of the kernel, which is cheap only if the result is small."""
    is_reduced = bool(kernel.epilogue and kernel.epilogue.reductions)
    return kernel.can_split and (not is_reduced or not division.whole or bool(config.schedule or config.splits))


def divisions(kernel: Gemm, patches: int, steps: int, room: int, config: GemmConfig) -> Iterator[tuple[str, Division]]:
    workers = patches if kernel.takes_one_tile else room
    wanted = config.schedule or ("split_k" if config.splits else None)
    whole = Division.by_tiles(patches, steps, workers)
    if kernel.cluster_splits > 1:
        yield CLUSTER_SPLIT_K, whole
        return
    if wanted in (None, "tiles"):
        yield "tiles", whole
    shared = []
    if wanted == "stream_k":
        shared = [(wanted, Division.stream_k(patches, steps, workers))]
    elif wanted == "split_k":
        shared = [(wanted, Division.split_k(patches, steps, workers, config.splits))]
    elif wanted is None and steps >= _FEWEST_STEPS_TO_SHARE:
        most_parts = workers // (patches % workers or workers)
        # Beyond two, equal parts are as even as stream-K's.
        found = {Division.stream_k(patches, steps, workers): "stream_k"} if most_parts <= 2 else {}
        for parts in {max(2, most_parts >> shift) for shift in range(3)}:
            found[Division.split_k(patches, steps, workers, parts)] = "split_k"
        shared = [(name, division) for division, name in found.items()]
    shared = [(name, division) for name, division in shared if division.shared_patches and division.is_countable]
    if wanted not in (None, "tiles") and not shared:
        yield "tiles", whole
    yield from ((name, division) for name, division in shared if _may_share(kernel, division, config))
