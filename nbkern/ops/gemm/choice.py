"""Chooses a product's path, kernel and schedule: a pure function of the problem and the card."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.ops.gemm import cost
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.extent import Extent, class_of
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.siblings import siblings_of
from nbkern.ops.gemm.variants import Fit, fit_of, variants
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BYTES, DType, bfloat16, float16, float64, tfloat32
from nbkern.plan.image import Siblings
from nbkern.plan.schedule import Division

_FEWEST_STEPS_TO_SHARE = 8


@dataclass(frozen=True)
class Choice:
    path: str
    kernel: Gemm
    fit: Fit
    extent: Extent  # as the kernel sees it
    swap: bool
    schedule: str
    division: Division
    room: int  # for clusters, on the card
    cycles: float
    reasons: tuple[str, ...] = ()
    siblings: Siblings | None = None

    @property
    def blocks(self) -> int:
        return self.division.workers * self.kernel.tiling.cluster

    @property
    def config(self) -> GemmConfig:
        tiling, division = self.kernel.tiling, self.division
        on_hopper = isinstance(self.kernel, HopperGemm)
        return GemmConfig(
            tile=(tiling.rows, tiling.columns, tiling.depth),
            stages=self.kernel.stages,
            cluster=(tiling.cluster_rows, tiling.cluster_columns) if on_hopper else None,
            schedule=self.schedule,
            splits=division.pitch // division.quota if self.schedule == "split_k" else None,
            ping_pong=getattr(self.kernel, "ping_pong", None),
            swap=self.swap,
        )


class _Orientation(NamedTuple):
    swap: bool
    fit: Fit
    extent: Extent


def path_for(dtype: DType, card: Card, arch: str) -> str:
    """The highest path that the card, the dtype and the user's ceiling allow."""
    if dtype == float64:  # wgmma has none
        return card.highest_path("portable" if arch == "portable" else "sm80")
    return card.highest_path(arch) if dtype in (float16, bfloat16, tfloat32, *BYTES) else "portable"


@functools.lru_cache(256)  # a function's numbers change from call to call, and the choice does not
def choose(problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig) -> Choice:
    """The model ranks the kernels once for a class of row counts. Only the winner's work is dealt out for each."""
    best, comparison = _best(_orientations(problem, dtype, path, config, class_of), path, card, config)
    best = _dealt_for(best, Extent.of(problem.T if best.swap else problem, best.fit), config)
    tiling, division, about = best.kernel.tiling, best.division, "About " * (not best.kernel.batching.is_static)
    reasons = [
        f"{path} is the highest path that {card.name}, {dtype} and the options allow.",
        f"{about}{division.patches * tiling.cluster:,} tiles of {tiling.rows} x {tiling.columns}, "
        f"each {division.steps:,} steps deep, go to {best.blocks} blocks on {card.sms} SMs.",
    ]
    if best.swap:
        reasons.append("The operands are swapped: the kernel computes b.T @ a.T.")
    if division.shared_patches:
        reasons.append(
            f"The last {division.shared_patches * tiling.cluster} tiles would leave SMs idle, so their steps are "
            f"shared out, {division.quota} to a block, and the partial sums are added in order."
        )
    return replace(best, reasons=(*reasons, *comparison))


def candidates(
    problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig, margin: float = 1.0
) -> list[Choice]:
    """The ways to run this very product, best first, less kernels that cannot come within `margin` times the best."""
    return _ranked(_orientations(problem, dtype, path, config, int), path, card, config, margin)


def _orientations(
    problem: Problem, dtype: DType, path: str, config: GemmConfig, rounded: Callable[[int], int]
) -> tuple[_Orientation, ...]:
    likelier = problem.is_flat  # goes first, which prunes more
    found, alike = [], problem.with_rows(rounded)
    for swap in filter(problem.allows, (likelier, not likelier) if config.swap is None else (config.swap,)):
        fit = fit_of(problem.T if swap else problem, dtype, path)
        found.append(_Orientation(swap, fit, Extent.of(alike.T if swap else alike, fit)))
    return tuple(found)


@functools.lru_cache(4096)
def _best(
    orientations: tuple[_Orientation, ...], path: str, card: Card, config: GemmConfig
) -> tuple[Choice, list[str]]:
    """And how the next best compares, if there is one."""
    best, *others = _ranked(orientations, path, card, config, 1.0)
    siblings = functools.partial(siblings_of, {it.swap: it.fit for it in orientations}, path, card, config)
    return replace(best, siblings=siblings), [
        "A model of waves and traffic predicts that this is fastest, "
        f"and {second.cycles / best.cycles - 1:.0%} more time for {second.config}."
        for second in others[:1]
    ]


def _ranked(
    orientations: tuple[_Orientation, ...], path: str, card: Card, config: GemmConfig, margin: float
) -> list[Choice]:
    found, refusal, best, is_too_large = [], "", math.inf, False
    for swap, fit, extent in orientations:
        model = cost.Model(extent, fit, path, card)
        offered, refusal = variants(fit, path, card, config)
        for variant in offered:
            kernel, tiling = variant.kernel, variant.kernel.tiling
            patches, steps = fit.batching.patches(tiling, extent.shape), ceil_div(extent.depth, tiling.depth)
            at_least = model.at_least(variant, patches, steps)
            is_too_large |= patches > MAX_COUNT
            if patches > MAX_COUNT or at_least > margin * best:
                continue
            room = max(1, card.resident_clusters(tiling.cluster, variant.resident))
            for schedule, division in _divisions(kernel, patches, steps, room, config):
                cycles = model.cycles(variant, division)
                best = min(best, cycles)
                found.append(Choice(path, kernel, fit, extent, swap, schedule, division, room, cycles))
                if at_least + cost.RATES.extra_launch > margin * best:  # all further divisions take a second kernel
                    break
    if not found and is_too_large:
        raise ValueError(f"The result would take more than {MAX_COUNT:,} tiles; split the product.")
    if not found:
        raise ValueError(f"config is {config}, which does not fit the {path} path on {card.name}: {refusal}.")
    return sorted(found, key=lambda choice: choice.cycles)


def _dealt_for(choice: Choice, extent: Extent, config: GemmConfig) -> Choice:
    """Fewer rows than the class's may take fewer tiles."""
    patches = choice.fit.batching.patches(choice.kernel.tiling, extent.shape)
    schedule, division = choice.schedule, choice.division
    if patches != division.patches:
        wanted = config if config.schedule or config.splits else choice.config
        schedule, division = next(_divisions(choice.kernel, patches, division.steps, choice.room, wanted))
    return replace(choice, extent=extent, schedule=schedule, division=division)


def _may_share(kernel: Gemm, division: Division, config: GemmConfig) -> bool:
    """Sharing out steps takes reductions out of the kernel, which is cheap only if the result is small."""
    is_reduced = bool(kernel.epilogue and kernel.epilogue.reductions)
    return kernel.can_split and (not is_reduced or not division.whole or bool(config.schedule or config.splits))


def _divisions(kernel: Gemm, patches: int, steps: int, room: int, config: GemmConfig) -> Iterator[tuple[str, Division]]:
    workers = patches if kernel.takes_one_tile else room
    wanted = config.schedule or ("split_k" if config.splits else None)
    whole, most_parts = Division.by_tiles(patches, steps, workers), workers // (patches % workers or workers)
    if wanted in (None, "tiles"):
        yield "tiles", whole
    shared = {}
    if wanted or steps >= _FEWEST_STEPS_TO_SHARE:
        if wanted == "stream_k" or (wanted is None and most_parts <= 2):  # beyond that, equal parts are as even
            shared[Division.stream_k(patches, steps, workers)] = "stream_k"
        if wanted in (None, "split_k"):
            for parts in (config.splits,) if wanted else {max(2, most_parts >> shift) for shift in range(3)}:
                shared[Division.split_k(patches, steps, workers, parts)] = "split_k"
    shared = {division: name for division, name in shared.items() if division != whole and division.is_countable}
    if wanted not in (None, "tiles") and not shared:
        yield "tiles", whole
    yield from ((schedule, division) for division, schedule in shared.items() if _may_share(kernel, division, config))
