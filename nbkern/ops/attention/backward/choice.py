"""Chooses the backward pass's path and kernels: a pure function of problem and card."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.attention.backward.passes_plan import Totals
from nbkern.kernels.attention.backward.plan import (
    COARSE_LSE,
    PIECE,
    WIDEST_SUMS,
    AmpereGradient,
    Gradient,
    HopperGradient,
    PortableGradient,
    RowStatsPlan,
    SlicedGradient,
)
from nbkern.ops.attention.choice import choose_path
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.variants import padded_head, scoring_of
from nbkern.plan.arithmetic import round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float16, sum_dtype
from nbkern.plan.tiles import SLICED_TERMS


@dataclass(frozen=True)
class BackwardConfig:
    """What `explain` reports. The tile is that of the kernel which makes dk and dv."""

    rows: int
    keys: int
    sums_dq_atomically: bool


@dataclass(frozen=True)
class Choice:
    path: str
    for_keys: Gradient
    for_queries: Gradient | None  # None if the other adds up dq too
    totals: Totals | None  # None if the lse is taken as given, however coarse
    reasons: tuple[str, ...]

    @property
    def config(self) -> BackwardConfig:
        return BackwardConfig(self.for_keys.rows, self.for_keys.keys, self.for_queries is None)


def choose(problem: Problem, card: Card, arch: str, deterministic: bool, renormalize: bool, learns: bool) -> Choice:
    """It `learns` if gradients of the `score_mod`'s operands are wanted."""
    path, why_path = choose_path(problem, card, arch)
    dtype, reasons, on_hopper = problem.q.dtype, [why_path], card.highest_path(arch) == "sm90"
    dim = round_up(problem.widest, 64) if path == "sm90" else padded_head(problem.widest, dtype)
    width = max(round_up(problem.widest, 16), 32)  # of Hopper's products
    has_bias = problem.mask is not None and problem.mask.dtype.kind == "float"
    is_plain = problem.mask is problem.softcap is problem.score_mod is None  # else the scores need more registers
    obstacles = {
        "the bits must repeat": deterministic,
        "under a float mask the bits always repeat": has_bias,
        "it sums the gradients of the operands too": learns,
        "heads this wide would need twice the atomic additions for each product": dim > WIDEST_SUMS,
    }
    because = next((reason for reason, holds in obstacles.items() if holds), None)
    adds_dq = path == "sm90" and because is None
    if adds_dq:
        reasons.append("One kernel makes all three gradients, and sums dq atomically.")
    elif path == "sm90":
        reasons.append(f"dq has a kernel of its own, because {because}.")

    # The tile of scores, as (queries, keys), of the kernel that owns keys and of the one that owns queries.
    if path == "sm90" and dim > WIDEST_SUMS:
        for_keys, for_queries = (64, 64), (128, 64 if dim < 256 else 48)  # what fits in shared memory
    elif path == "sm90":
        for_keys = 2 * PIECE * PIECE // dim if adds_dq or is_plain else 64, 128
        for_queries = 128, 128 if is_plain else 64
    elif path == "sm80" and dtype.bits == 32:
        own, visited = (128, 32) if dim > 64 and on_hopper else (64, 32 if dim > 64 else 64)
        for_keys, for_queries = (visited, own), (own, visited)
    elif path == "sm80":
        rows = {64: 64, 128: 32, 256: 32 if card.shared_per_block >= 128 * 1024 else 16}[dim]
        for_keys, for_queries = (rows, 64), (64, 64 if dim <= 128 else rows)
    else:
        for_keys, for_queries = (32, 64), (64, 32)
    passes_cap = has_bias or problem.sinks or problem.score_mod
    is_bounded = problem.softcap is not None and problem.softcap <= COARSE_LSE / 2 and not passes_cap
    stats = RowStatsPlan(sum_dtype(dtype), for_keys[0], not is_bounded, dtype == float16 and path != "portable")

    def kernel(owns_keys: bool) -> Gradient:
        scoring = scoring_of(problem, widest_vec=1 if owns_keys or path == "portable" else 2)
        start = (dtype, scoring, *(for_keys if owns_keys else for_queries))
        if path == "portable":
            return PortableGradient(*start, 16, 32 if dtype.bits == 64 else 64, False, owns_keys, stats)
        if path == "sm80" and dtype.bits == 32:
            return SlicedGradient(*start, dim, dim, False, owns_keys, stats, on_hopper)
        if path == "sm80":
            return AmpereGradient(*start, dim, min(dim, WIDEST_SUMS) if owns_keys else dim, False, owns_keys, stats)
        return HopperGradient(*start, width, width, False, owns_keys, stats, adds_dq)

    totals = None
    if stats.has_references and (renormalize or has_bias):
        # A sum of float32 has the same bits only if its terms are grouped alike.
        terms = 16 if path == "portable" else SLICED_TERMS if dtype.bits == 32 else 64
        scoring, sinks = scoring_of(problem, widest_vec=1), problem.sinks.dtype if problem.sinks else None
        totals = Totals(dtype, scoring, *for_keys, terms, 0, False, path != "portable", sinks=sinks)
    return Choice(path, kernel(owns_keys=True), None if adds_dq else kernel(owns_keys=False), totals, tuple(reasons))
