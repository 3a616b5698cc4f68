"""Chooses a product's path, kernel and schedule: a pure function of the problem and the card."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.ops.matmul import cost
from nbkern.ops.matmul.config import GemmConfig
from nbkern.ops.matmul.problem import Problem
from nbkern.ops.matmul.variants import Fit, variants
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, bfloat16, float16, float64, tfloat32
from nbkern.plan.gemm import Gemm, HopperGemm
from nbkern.plan.schedule import Division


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
    on_tensor_cores = dtype in (float16, bfloat16, tfloat32)
    if on_tensor_cores and card.capability == (9, 0) and arch in ("auto", "sm90"):
        return "sm90"
    if (on_tensor_cores or dtype == float64) and card.capability >= (8, 0) and arch != "portable":
        return "sm80"
    return "portable"


def choose(problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig | None) -> Choice:
    ranked = sorted(candidates(problem, dtype, path, card, config or GemmConfig()), key=lambda choice: choice.cycles)
    best = ranked[0]
    tiling, division = best.kernel.tiling, best.division
    reasons = [
        f"{path} is the highest path that {card.name}, {dtype} and the options allow.",
        f"{division.patches * tiling.cluster:,} tiles of {tiling.rows} x {tiling.columns}, each {division.steps:,} steps "
        f"deep, go to {best.blocks} blocks on {card.sms} SMs.",
    ]
    if best.swap:
        reasons.append("The operands are swapped: the kernel computes b.T @ a.T.")
    if division.shared_patches:
        reasons.append(
            f"The last {division.shared_patches * tiling.cluster} tiles would leave SMs idle, so their steps are shared "
            f"out, {division.quota} to a block, and the partial sums are added in order."
        )
    if len(ranked) > 1:
        reasons.append(
            f"Of {len(ranked)} candidates this is predicted fastest, by waves and traffic. "
            f"The next takes {ranked[1].cycles / best.cycles - 1:.0%} longer: {ranked[1].config}."
        )
    return replace(best, reasons=tuple(reasons))


def candidates(problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig) -> list[Choice]:
    found, refusals = [], []
    for swap in (False, True) if config.swap is None else (config.swap,):
        seen = problem.T if swap else problem
        for variant in variants(seen, dtype, path, card, config):
            if isinstance(variant, ValueError):
                refusals.append(variant)
                continue
            kernel, fit = variant
            resident = kernel.resident_blocks(card)
            for schedule, division in _divisions(seen, kernel, resident * card.sms, config):
                cycles = cost.cycles(kernel, path, division, resident, seen, fit, card)
                found.append(Choice(path, kernel, fit, seen, swap, schedule, division, cycles))
    if not found:
        why = refusals[0] if refusals else f"there would be more than {MAX_COUNT:,} tiles"
        raise ValueError(f"config is {config}, which does not fit the {path} path on {card.name}: {why}.")
    return found


def _divisions(problem: Problem, kernel: Gemm, blocks: int, config: GemmConfig) -> Iterator[tuple[str, Division]]:
    tiling = kernel.tiling
    patches, steps = tiling.count(problem.c.shape), ceil_div(problem.sizes[2], tiling.depth)
    workers = max(1, blocks // tiling.cluster)
    if patches > MAX_COUNT:
        return
    wanted = config.schedule or ("split_k" if config.splits else None)
    whole = Division.by_tiles(patches, steps, workers)
    shared = {}
    if 2 * workers * steps <= MAX_COUNT:
        if wanted in (None, "stream_k"):
            shared[Division.stream_k(patches, steps, workers)] = "stream_k"
        if wanted in (None, "split_k"):
            for parts in (config.splits,) if wanted else (2, 4, 8, 16, 32, None):
                shared[Division.split_k(patches, steps, workers, parts)] = "split_k"
    shared.pop(whole, None)  # nothing is left over to share
    if wanted in (None, "tiles") or not shared:
        yield "tiles", whole
    yield from ((schedule, division) for division, schedule in shared.items())
