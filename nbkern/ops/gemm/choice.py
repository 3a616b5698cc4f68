"""Chooses a product's path, kernel and schedule: a pure function of the problem and the card."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.sm90_plan import NARROW_TILE, HopperGemm
from nbkern.ops.gemm import cost
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.variants import Fit, fit_of, variants
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BYTES, DType, bfloat16, float16, float64, tfloat32
from nbkern.plan.schedule import Division

_FEWEST_STEPS_TO_SHARE = 8


@dataclass(frozen=True)
class Choice:
    path: str
    kernel: Gemm
    fit: Fit
    problem: Problem  # as the kernel sees it
    swap: bool
    schedule: str
    division: Division
    cycles: float
    reasons: tuple[str, ...] = ()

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


def path_for(dtype: DType, card: Card, arch: str) -> str:
    """The highest path that the card, the dtype and the user's ceiling allow."""
    if dtype == float64:  # wgmma has none
        return card.highest_path("portable" if arch == "portable" else "sm80")
    return card.highest_path(arch) if dtype in (float16, bfloat16, tfloat32, *BYTES) else "portable"


@functools.lru_cache(256)  # a function's numbers change from call to call, and the choice does not
def choose(problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig) -> Choice:
    ranked = sorted(candidates(problem, dtype, path, card, config), key=lambda choice: choice.cycles)
    best = ranked[0]
    tiling, division, about = best.kernel.tiling, best.division, "About " * bool(problem.groups)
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
    if len(ranked) > 1:
        reasons.append(
            "A model of waves and traffic predicts that this is fastest, "
            f"and {ranked[1].cycles / best.cycles - 1:.0%} more time for {ranked[1].config}."
        )
    return replace(best, reasons=tuple(reasons))


def candidates(
    problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig, margin: float = 1.0
) -> list[Choice]:
    """Every way to run the product, less kernels that cannot come within `margin` times the best prediction so far."""
    found, refusal, best, is_too_large = [], "", math.inf, False
    is_flat = problem.sizes[0] <= NARROW_TILE  # the likelier orientation goes first, which prunes more
    for swap in (is_flat, not is_flat) if config.swap is None and problem.can_swap else (bool(config.swap),):
        seen = problem.T if swap else problem
        fit = fit_of(seen, dtype, path)
        model = cost.Model(seen, fit, path, card)
        offered, refusal = variants(fit, path, card, config)
        for variant in offered:
            tiling = variant.kernel.tiling
            patches, steps = seen.patches(tiling), ceil_div(seen.sizes[2], tiling.depth)
            at_least = model.at_least(variant, patches, steps)
            is_too_large |= patches > MAX_COUNT
            if patches > MAX_COUNT or at_least > margin * best:
                continue
            room = max(1, card.resident_clusters(tiling.cluster, variant.resident))
            workers = patches if variant.kernel.takes_one_tile else room
            for schedule, division in _divisions(patches, steps, workers, config):
                if division.shared_patches and not _may_share(seen, division, config):
                    continue
                cycles = model.cycles(variant, division)
                best = min(best, cycles)
                found.append(Choice(path, variant.kernel, fit, seen, swap, schedule, division, cycles))
                if at_least + cost.RATES.extra_launch > margin * best:  # all further divisions take a second kernel
                    break
    if not found and is_too_large:
        raise ValueError(
            f"A result of shape {problem.c.shape} would take more than {MAX_COUNT:,} tiles; split the product."
        )
    if not found:
        raise ValueError(f"config is {config}, which does not fit the {path} path on {card.name}: {refusal}.")
    return found


def _may_share(problem: Problem, division: Division, config: GemmConfig) -> bool:
    """Sharing out steps takes reductions out of the kernel, which is cheap only if the result is small."""
    is_reduced = bool(problem.epilogue and problem.epilogue.reduced)
    return not (len(problem.b.matrices) > 1 or problem.groups) and (
        not is_reduced or not division.whole or bool(config.schedule or config.splits)
    )


def _divisions(patches: int, steps: int, workers: int, config: GemmConfig) -> Iterator[tuple[str, Division]]:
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
    yield from ((schedule, division) for division, schedule in shared.items())
