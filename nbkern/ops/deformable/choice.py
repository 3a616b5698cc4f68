"""Chooses deformable attention's algorithm and kernel.

One or two points a level take a kernel of their own, and one kernel of each algorithm serves all unequal counts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.deformable.plan import LISTED_LEVELS, ROUND, Backward, Gather, Sampling, Windowed
from nbkern.ops.deformable.shapes import Extents, Sizes, sampled
from nbkern.plan.arithmetic import ceil_div, is_integer
from nbkern.plan.dtypes import DType, float64
from nbkern.plan.program import Request
from nbkern.plan.tiles import CHUNK

ALGORITHMS = ("auto", "gather", "tma")
MOST_STAGES = 4
_USUAL_STAGES = 2
_SHORT_ROUND_COST = 0.6  # of a whole round's


@dataclass(frozen=True)
class DeformableConfig:
    """What `explain` reports."""

    algorithm: str
    stages: int | None
    lanes: int  # threads for each head of a query
    channels_per_lane: int


def config_of(kernel: Sampling) -> DeformableConfig:
    stages = kernel.stages if isinstance(kernel, Windowed) else None
    return DeformableConfig("tma" if stages else "gather", stages, kernel.lanes, kernel.vectors * kernel.vec)


def check_settings(algorithm: Any, stages: Any) -> None:
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm is {algorithm!r}; it must be one of {', '.join(map(repr, ALGORITHMS))}.")
    if stages is None:
        return
    if not is_integer(stages, 1) or stages > MOST_STAGES:
        raise ValueError(f"stages is {stages!r}; it must be an integer from 1 to {MOST_STAGES}, or None.")
    if algorithm == "gather":
        raise ValueError(f"stages is {stages}, but algorithm 'gather' has none; leave it out, or ask for 'tma'.")


def choose_forward(request: Request, extents: Extents) -> tuple[Sampling, str]:
    """The kernel, and why."""
    algorithm, stages = request.settings.algorithm, request.settings.stages
    value, locations, weights = sampled(request.named)
    dtypes, widest_vec = (value.dtype, locations.dtype, weights.dtype), CHUNK // value.dtype.itemsize
    if algorithm != "tma":
        chosen = "It gathers, which has been the faster algorithm for every kind of input measured."
        reason = chosen if algorithm == "auto" else "It was told to gather."
        return _gather(dtypes, extents, widest_vec), reason
    if obstacle := _obstacle_to_tma(request, extents, request.settings.sizes):
        raise ValueError(f"algorithm is 'tma', but {obstacle}; use 'auto' or 'gather'.")
    kernel = Windowed(*dtypes, widest_vec, ROUND, extents.is_ragged, int(stages or _USUAL_STAGES))
    return kernel, "It was told to load windows by TMA."


def choose_backward(request: Request, extents: Extents) -> tuple[Backward, str]:
    """With scalar atomics, neighbouring lanes take neighbouring channels, so that a request fills its sectors."""
    value, locations, weights = sampled(request.named)
    has_vectors = request.card.highest_path(request.arch) == "sm90" and value.dtype != float64
    team = _team(extents, 4 if has_vectors else 1)
    kernel = Backward(value.dtype, locations.dtype, weights.dtype, *team, extents.is_ragged)
    return kernel, f"Each atomic addition to the values' gradient takes {kernel.vec} of a thread's channels."


def _gather(dtypes: tuple[DType, DType, DType], extents: Extents, widest_vec: int) -> Gather:
    """Few channels go in shorter vectors, and few points in shorter rounds, so that less work is wasted."""
    (vec, lanes), short = _team(extents, widest_vec), ROUND // 2
    vec = math.gcd(vec, 1 << (ceil_div(extents.channels, lanes) - 1).bit_length())
    if _SHORT_ROUND_COST * extents.rounds(short) >= extents.rounds(ROUND):
        return Gather(*dtypes, vec, lanes, extents.is_ragged)
    # Every lane locates a point in every round, which weighs more in a short one. So half as many lanes take part.
    vectors = 2 if lanes > ROUND and vec == widest_vec and dtypes[0].bits == 16 else 1
    return Gather(*dtypes, vec, lanes // vectors, extents.is_ragged, round=short, vectors=vectors)


def _team(extents: Extents, widest_vec: int) -> tuple[int, int]:
    """Its vector width and its lanes."""
    vec = math.gcd(extents.channels, widest_vec)
    return vec, ROUND if extents.channels <= ROUND * vec else 2 * ROUND


def _obstacle_to_tma(request: Request, extents: Extents, sizes: Sizes | None) -> str | None:
    dtype = request.named["value"].dtype
    if request.card.highest_path(request.arch) != "sm90":
        return f"it needs the sm90 path, which the {request.card.name} with arch={request.arch!r} does not have"
    if dtype == float64:
        return "it takes 16- and 32-bit values, not float64"
    if extents.channels * dtype.itemsize % CHUNK:
        return f"it needs channels in multiples of {CHUNK} bytes, and {extents.channels} of {dtype} are not"
    if extents.levels > LISTED_LEVELS:
        return f"it takes up to {LISTED_LEVELS} levels, not {extents.levels}"
    if sizes is None:
        return "it needs spatial_shapes on the host, to describe each level to TMA"
    return None
