"""How a planner leaves a choice to timing, and still times nothing itself."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from nbkern.plan.image import KernelSpec


@dataclass(frozen=True)
class Contest:
    """One choice, for a class of sizes. It holds plain values whose repr says all about them."""

    kernel: KernelSpec  # stands for the types, layouts and users' functions
    sizes: Hashable
    candidates: tuple[Hashable, ...]  # each is right at any size of the class; the heuristic's is the first


class Tuning(Protocol):
    def winner(self, contest: Contest) -> int | None:
        """Its place among the candidates, or None if they have not been timed. The answer never changes."""


def remark(winner: int | None) -> str:
    if winner is None:
        return "tune=True, but this class of sizes has not been timed yet, so a call may choose otherwise."
    if winner:
        return "This choice is tuned: on this card, it was clearly faster than the heuristic's."
    return "This choice is tuned: on this card, none was found clearly faster than the heuristic's."
