"""Chooses a product's path, kernel and schedule: a pure function of the problem and the card."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbkern.kernels.gemm.any_cluster_plan import AnyClusterGemm
from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.ops.builder import spec_of
from nbkern.ops.gemm import cost
from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig
from nbkern.ops.gemm.extent import Extent, in_class
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.siblings import siblings_of
from nbkern.ops.gemm.variants import Fit, Variant, fit_of, in_each_cluster, variants
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BYTES, DType, bfloat16, float16, float64, tfloat32
from nbkern.plan.image import Siblings
from nbkern.plan.schedule import Division
from nbkern.plan.traced import decided
from nbkern.plan.tuning import Contest, Tuning, remark

_FEWEST_STEPS_TO_SHARE = 8
_FINALISTS, _ROOM_FOR_CLUSTERS = 4, 1.1
# Of those that are timed. The margin is wide, since the model is fitted to Hopper alone.
_MOST_CONTENDERS, _MOST_OF_A_KERNEL, _CONTENDERS_MARGIN = 8, 3, 2.0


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
            ping_pong=getattr(self.kernel, "ping_pong", None),
            swap=self.swap,
        )


@dataclass(frozen=True)
class Candidate(Choice):
    extent: Extent  # as the kernel sees it
    room: int  # for clusters, on the card
    cycles: float


@dataclass(frozen=True)
class _Winner:
    """What is the same for many sizes."""

    kernel: Gemm
    fit: Fit
    config: GemmConfig
    room: int
    cycles: float = field(compare=False)
    remarks: tuple[str, ...] = field(compare=False)
    siblings: Siblings = field(compare=False)


class _Orientation(NamedTuple):
    swap: bool
    fit: Fit
    extent: Extent


Orientations = tuple[_Orientation, ...]


def path_for(dtype: DType, card: Card, arch: str) -> str:
    """The highest path that the card, the dtype and the user's ceiling allow."""
    if dtype == float64:  # wgmma has none
        return card.highest_path("portable" if arch == "portable" else "sm80")
    return card.highest_path(arch) if dtype in (float16, bfloat16, tfloat32, *BYTES) else "portable"


def choose(
    problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig, tuning: Tuning | None = None
) -> Choice:
    """The model ranks the kernels once for a class of sizes. Only the winner's work is dealt out for each."""
    question = _orientations(problem, in_class(problem), dtype, path, config), path, card, config
    best = decided(_tuned, tuning, *question) if tuning else decided(_best, *question)
    kernel, tiling, swap = best.kernel, best.kernel.tiling, bool(best.config.swap)
    rows, columns, terms = problem.sizes
    shape = (*problem.batch, *((columns, rows) if swap else (rows, columns)))
    patches, steps = _count_patches(best.fit, kernel, shape), ceil_div(terms, tiling.depth)
    wanted = config if config.schedule or config.splits else best.config
    schedule, division = next(_divisions(kernel, patches, steps, best.room, wanted))
    about = "About " * (not kernel.batching.is_static)
    reasons = [
        f"{path} is the highest path that {card.name}, {dtype} and the options allow.",
        f"{about}{division.patches * tiling.cluster:,} tiles of {tiling.rows} x {tiling.columns}, "
        f"each {division.steps:,} steps deep, go to {division.workers * kernel.cluster} blocks on {card.sms} SMs.",
    ]
    if swap:
        reasons.append("The operands are swapped: the kernel computes b.T @ a.T.")
    if schedule == CLUSTER_SPLIT_K:
        reasons.append(f"The {kernel.cluster} blocks of a cluster share a tile's steps, and add their sums in order.")
    if division.shared_patches:
        reasons.append(
            f"The last {division.shared_patches * tiling.cluster} tiles would leave SMs idle, so their steps are "
            f"shared out, {division.quota} to a block, and the partial sums are added in order."
        )
    return Choice(path, kernel, best.fit, swap, schedule, division, (*reasons, *best.remarks), best.siblings)


class Way(NamedTuple):
    problem: Problem
    dtype: DType
    path: str


def is_quicker(
    first: Way, second: Way, card: Card, config: GemmConfig, head_start: float = 0, margin: float = 1
) -> bool:
    """Whether the model expects the first to finish sooner, if it starts so many cycles earlier and takes `margin`
    times as long. A way that the config does not fit never finishes."""
    both = [(_orientations(it, in_class(it), dtype, path, config), path) for it, dtype, path in (first, second)]
    return decided(_is_quicker, *both, card, config, head_start, margin)


@functools.lru_cache(1024)
def _is_quicker(first: Any, second: Any, card: Card, config: GemmConfig, head_start: float, margin: float) -> bool:
    def cycles(orientations: Orientations, path: str) -> float:
        try:
            return _best(orientations, path, card, config).cycles
        except ValueError:
            return math.inf

    return margin * cycles(*first) < cycles(*second) + head_start


def candidates(
    problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig, margin: float = 1.0
) -> list[Candidate]:
    """The ways to run this very product, best first, less kernels that cannot come within `margin` times the best."""
    return _ranked(_orientations(problem, problem, dtype, path, config), path, card, config, margin, None)


def _orientations(problem: Problem, alike: Problem, dtype: DType, path: str, config: GemmConfig) -> Orientations:
    """With the sizes of `alike`."""
    likelier = problem.is_flat  # goes first, which prunes more
    found = []
    for swap in filter(problem.allows, (likelier, not likelier) if config.swap is None else (config.swap,)):
        fit = fit_of(problem.T if swap else problem, dtype, path)
        found.append(_Orientation(swap, fit, Extent.of(alike.T if swap else alike, fit)))
    return tuple(found)


@functools.lru_cache(4096)
def _best(orientations: Orientations, path: str, card: Card, config: GemmConfig) -> _Winner:
    best, *others = _ranked(orientations, path, card, config, 1.0)
    remarks = tuple(
        "A model of waves and traffic predicts that this is fastest, "
        f"and {second.cycles / best.cycles - 1:.0%} more time for {second.config}."
        for second in others[:1]
    )
    siblings = functools.partial(siblings_of, {it.swap: it.fit for it in orientations}, path, card, config)
    return _Winner(best.kernel, best.fit, best.config, best.room, best.cycles, remarks, siblings)


def _tuned(tuning: Tuning, orientations: Orientations, path: str, card: Card, config: GemmConfig) -> _Winner:
    contest, contenders = _contest(orientations, path, card, config)
    winner = contenders[(place := tuning.winner(contest)) or 0]
    return replace(winner, remarks=(*winner.remarks, remark(place)))


@functools.lru_cache(256)
def _contest(orientations: Orientations, path: str, card: Card, config: GemmConfig) -> tuple[Contest, list[_Winner]]:
    contenders = [best := _best(orientations, path, card, config)]
    for it in _ranked(orientations, path, card, config, _CONTENDERS_MARGIN):
        if len(contenders) == _MOST_CONTENDERS or it.cycles > _CONTENDERS_MARGIN * best.cycles:
            break
        alike = [other.config for other in contenders if (other.kernel, other.config.swap) == (it.kernel, it.swap)]
        if it.config not in alike and len(alike) < _MOST_OF_A_KERNEL:
            contenders.append(_Winner(it.kernel, it.fit, it.config, it.room, it.cycles, (), best.siblings))
    sizes = tuple((extent, fit.a.repacks, fit.b.repacks, fit.vectorized) for _, fit, extent in orientations)
    return Contest(
        spec_of(f"gemm.{path}", best.kernel.compiled), sizes, tuple(it.config for it in contenders)
    ), contenders


def _ranked(
    orientations: Orientations,
    path: str,
    card: Card,
    config: GemmConfig,
    margin: float,
    finalists: int | None = _FINALISTS,
) -> list[Candidate]:
    """A kernel that takes any cluster is first weighed in a likely one. The best so many are then weighed in all."""
    ranking, refusal, entrants = _Ranking(path, card, config, margin), "these operands cannot take those sides", []
    for orientation in orientations:
        model = cost.Model(orientation.extent, orientation.fit, path, card)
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

    def weigh(self, variant: Variant, orientation: _Orientation, model: cost.Model, slack: float = 1) -> float:
        """Adds the divisions that may come within the margin, times `slack`. Gives the fewest cycles among them."""
        (swap, fit, extent), kernel, least = orientation, variant.kernel, math.inf
        patches, steps = _count_patches(fit, kernel, extent.shape), ceil_div(extent.depth, kernel.tiling.depth)
        at_least = model.at_least(variant, patches, steps) / (self._margin * slack)
        self.is_too_large |= patches > MAX_COUNT
        if patches > MAX_COUNT or at_least > self._best:
            return least
        room = max(1, self._card.resident_clusters(kernel.cluster, variant.resident))
        for name, division in _divisions(kernel, patches, steps, room, self._config):
            cycles = model.cycles(variant, division)
            least, self._best = min(least, cycles), min(self._best, cycles)
            self.found.append(Candidate(self._path, kernel, fit, swap, name, division, (), None, extent, room, cycles))
            if at_least + cost.RATES.combine_launch / self._margin > self._best:  # further divisions all need that
                break
        return least


def _count_patches(fit: Fit, kernel: Gemm, shape: tuple[int, ...]) -> int:
    """A guess will do for blocks that go on until none is left."""
    return (fit.batching.most_patches if kernel.takes_one_tile else fit.batching.patches)(kernel.tiling, shape)


def _may_share(kernel: Gemm, division: Division, config: GemmConfig) -> bool:
    """Sharing out steps takes reductions out of the kernel, which is cheap only if the result is small."""
    is_reduced = bool(kernel.epilogue and kernel.epilogue.reductions)
    return kernel.can_split and (not is_reduced or not division.whole or bool(config.schedule or config.splits))


def _divisions(kernel: Gemm, patches: int, steps: int, room: int, config: GemmConfig) -> Iterator[tuple[str, Division]]:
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
