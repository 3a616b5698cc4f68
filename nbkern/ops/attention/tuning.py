"""What `options(tune=True)` may try in attention's forward pass: other tiles, and other splits of the keys."""

from __future__ import annotations

import math
from typing import NamedTuple

from nbkern.kernels.attention.plan import Attention
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import spec_of
from nbkern.plan.arithmetic import round_up
from nbkern.plan.traced import atomic, decided
from nbkern.plan.tuning import Contest, Tuning, remark


class Change(NamedTuple):
    """To the heuristic's choice, which differs within a class of sizes."""

    tile: int | None = None  # among those on offer
    doublings: int = 0  # of the parts of the keys: -1, 0 or 1


def tuned(tuning: Tuning, problem: Problem, path: str, kernels: tuple[Attention, ...]) -> tuple[Change, str]:
    """The change, and why. There is a kernel for each tile on offer."""
    heads, length, dim = problem.q.shape[2:]
    lengths = math.prod(problem.q.shape[:2]), problem.sequences, length, problem.keys.length, *problem.window
    exact = heads, problem.keys.heads, dim, problem.keys.value_dim, problem.bottom_right, bool(problem.keys.lengths)
    sizes = *(None if it is None else _rounded(it) for it in lengths), *exact
    return decided(_winner, tuning, path, kernels[0], sizes, len(kernels))


def _winner(tuning: Tuning, path: str, kernel: Attention, sizes: object, tiles: int) -> tuple[Change, str]:
    changes = Change(), *(Change(tile, doublings) for doublings in (0, -1, 1) for tile in range(tiles))
    place = tuning.winner(Contest(spec_of(f"attention.{path}", kernel), sizes, changes))
    return changes[place or 0], remark(place)


@atomic
def _rounded(size: int) -> int:
    """Four classes in each octave."""
    return round_up(size, 1 << max((size - 1).bit_length() - 3, 0))
