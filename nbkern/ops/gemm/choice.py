"""Chooses a product's path, kernel and schedule: a pure function of the problem and the card."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbkern.kernels.gemm.plan import Gemm
from nbkern.ops.builder import spec_of
from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig
from nbkern.ops.gemm.extent import Extent, in_class
from nbkern.ops.gemm.fit import Fit, fit_of
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.ranking import Candidate, Choice, Orientation, Orientations, count_patches, divisions, ranked
from nbkern.ops.gemm.siblings import siblings_of
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BYTES, DType, bfloat16, float16, float64, tfloat32
from nbkern.plan.image import Siblings
from nbkern.plan.traced import decided
from nbkern.plan.tuning import Contest, Tuning, remark

# Of those that are timed. The margin is wide, since the model is fitted to Hopper alone.
_MOST_CONTENDERS, _MOST_OF_A_KERNEL, _CONTENDERS_MARGIN = 8, 3, 2.0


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
    patches = count_patches(best.fit, kernel, shape)
    steps = ceil_div(best.fit.batching.mean_terms(terms, shape), tiling.depth)
    wanted = config if config.schedule or config.splits else best.config
    schedule, division = next(divisions(kernel, patches, steps, best.room, wanted))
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
    return ranked(_orientations(problem, problem, dtype, path, config), path, card, config, margin, None)


def _orientations(problem: Problem, alike: Problem, dtype: DType, path: str, config: GemmConfig) -> Orientations:
    """With the sizes of `alike`."""
    likelier = problem.is_flat  # goes first, which prunes more
    found = []
    for swap in filter(problem.allows, (likelier, not likelier) if config.swap is None else (config.swap,)):
        fit = fit_of(problem.T if swap else problem, dtype, path)
        found.append(Orientation(swap, fit, Extent.of(alike.T if swap else alike, fit)))
    return tuple(found)


@functools.lru_cache(4096)
def _best(orientations: Orientations, path: str, card: Card, config: GemmConfig) -> _Winner:
    best, *others = ranked(orientations, path, card, config, 1.0)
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
    for it in ranked(orientations, path, card, config, _CONTENDERS_MARGIN):
        if len(contenders) == _MOST_CONTENDERS or it.cycles > _CONTENDERS_MARGIN * best.cycles:
            break
        kernel = it.kernel.compiled, it.swap
        alike = [other.config for other in contenders if (other.kernel.compiled, other.config.swap) == kernel]
        if it.config not in alike and len(alike) < _MOST_OF_A_KERNEL:
            contenders.append(_Winner(it.kernel, it.fit, it.config, it.room, it.cycles, (), best.siblings))
    sizes = tuple((extent, fit.a.repacks, fit.b.repacks, fit.vectorized) for _, fit, extent in orientations)
    return Contest(
        spec_of(f"gemm.{path}", best.kernel.compiled), sizes, tuple(it.config for it in contenders)
    ), contenders
