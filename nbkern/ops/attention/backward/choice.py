"""Chooses the backward pass's path and kernels: a pure function of problem and card."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.ops.attention.choice import path_for, scoring_of
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.settings import score_dtype
from nbkern.plan.attention_backward import (
    PIECE,
    AmpereGradient,
    FactsPlan,
    Gradient,
    HopperGradient,
    PortableGradient,
)
from nbkern.plan.card import Card

_WIDEST_SUMS = 128  # columns of both dk and dv that a thread has registers for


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
    reasons: tuple[str, ...]

    @property
    def config(self) -> BackwardConfig:
        return BackwardConfig(self.for_keys.rows, self.for_keys.keys, self.for_queries is None)


def choose(problem: Problem, card: Card, arch: str, deterministic: bool) -> Choice:
    path, dtype = path_for(problem, card, arch), problem.q.dtype
    dim = max(64, 1 << (max(problem.q.shape[-1], problem.v.shape[-1]) - 1).bit_length())
    if path == "sm90" and dim > _WIDEST_SUMS:
        path = "sm80"
    reasons = [f"{path} is the highest path that {card.name}, {dtype}, the head size and the options allow."]
    has_bias = problem.mask is not None and problem.mask.dtype.kind == "float"
    is_plain = problem.mask is None and problem.softcap is None  # else the scores need more registers
    adds_dq = path == "sm90" and not deterministic and not has_bias
    if adds_dq:
        reasons.append("One kernel makes all three gradients, and sums dq atomically.")
    elif path == "sm90":
        because = "the bits must repeat" if deterministic else "a float mask's weights must be totalled again"
        reasons.append(f"dq has a kernel of its own, because {because}.")

    if path == "sm90":
        own, rows = 128, 2 * PIECE * PIECE // dim if adds_dq or is_plain else 64
        keys = 128 if is_plain else 64
    elif path == "sm80":
        own, rows = 64, {64: 64, 128: 32, 256: 32 if card.shared_per_block >= 128 * 1024 else 16}[dim]
        keys = 64 if dim <= 128 else rows
    else:
        own, rows, keys = 64, 32, 32
    facts = FactsPlan(score_dtype(dtype), rows, has_bias)

    def kernel(owns_keys: bool) -> Gradient:
        scoring = scoring_of(problem, widest_run=1 if owns_keys or path == "portable" else 2)
        start = (dtype, scoring, *((rows, own) if owns_keys else (own, keys)))
        if path == "portable":
            return PortableGradient(*start, 16, 32 if dtype.bits == 64 else 64, False, owns_keys, facts)
        if path == "sm80":
            return AmpereGradient(*start, dim, min(dim, _WIDEST_SUMS) if owns_keys else dim, False, owns_keys, facts)
        return HopperGradient(*start, dim, dim, False, owns_keys, facts, adds_dq)

    return Choice(path, kernel(owns_keys=True), None if adds_dq else kernel(owns_keys=False), tuple(reasons))
