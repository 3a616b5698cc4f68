"""How Hopper's blocks share the tiles of a gradient's kernel, by a small cost model."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from nbkern.kernels.attention.backward.plan import HopperGradient
from nbkern.ops.attention.launches import Arguments
from nbkern.ops.attention.problem import Problem
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.traced import atomic, least, most

_MOST_SLOTS = 8  # for each SM, which bounds the scratch
_LEAST_GAIN = 0.97
# In the time of one step:
_TASK_COST = 1.5
_ADDING_COST = 2  # of the launch that adds the parts
_BYTES_IN_A_STEP = 32 * 1024  # of partial sums, that one SM stores and loads again


@dataclass(frozen=True)
class Division:
    """The host's half of a `Schedule`."""

    tasks: int  # all the tiles
    tiles: int  # of a head
    tiles_per_unit: int
    parts: int
    sms: int

    @classmethod
    def of(cls, problem: Problem, kernel: HopperGradient, tasks: int, tiles: int, sms: int) -> Division:
        longest, shortest = _steps(problem, kernel)
        code = _cheapest(tasks, longest, shortest if problem.is_triangular else 0, kernel.slot_bytes, sms)
        return cls(tasks, tiles, code % 2 + 1, code // 2, sms)

    @property
    def units(self) -> int:
        return ceil_div(self.tasks, self.tiles_per_unit)

    @property
    def shared(self) -> int:
        """Units: those of the last wave, if it is worth sharing."""
        return self.units % self.sms * least(self.parts - 1, 1)

    @property
    def shared_tasks(self) -> int:
        return self.tasks - (self.units - self.shared) * self.tiles_per_unit

    @property
    def turns(self) -> int:
        return self.units + self.shared * (self.parts - 1)

    def argument(self, scheduler: Arguments) -> Arguments:
        return {
            "scheduler": scheduler,
            "tiles": divisor(self.tiles),
            "folded": self.tiles_per_unit - 1,
            "whole": self.units - self.shared,
            "shared": divisor(most(self.shared, 1)),
            "parts": self.parts,
            "turns": self.turns,
        }


def _steps(problem: Problem, kernel: HopperGradient) -> tuple[int, int]:
    """Of a typical sequence's longest tile and, if the mask is causal, of its shortest."""
    queries, keys = (ceil_div(total, problem.sequences) for total in (problem.q.shape[3], problem.keys.length))
    own, visited = (keys, queries) if kernel.owns_keys else (queries, keys)
    left, right = problem.window
    widest = visited if left is None or right is None else least(visited, left + right + kernel.own)
    narrowest = least(most(visited - own, 0) + kernel.own, widest)
    heads = problem.q.shape[2] // problem.keys.heads if kernel.owns_keys else 1
    return heads * ceil_div(widest, kernel.visited), heads * ceil_div(narrowest, kernel.visited)


@atomic
@functools.lru_cache(4096)
def _cheapest(tasks: int, longest: int, shortest: int, slot_bytes: int, sms: int) -> int:
    """Twice the parts, plus 1 to fold: one number, so that a trace has no branch. Without a `shortest`, none folds."""
    best = (math.inf, 1, 1)
    for unit in ((longest,), (longest, shortest))[: 1 + (shortest > 0)]:
        waves, left = divmod(ceil_div(tasks, len(unit)), sms)
        whole, slots = sum(unit) + len(unit) * _TASK_COST, left * len(unit)
        best = min(best, ((waves + (left > 0)) * whole * _LEAST_GAIN, 1, len(unit)))
        for parts in range(2, min(longest, _MOST_SLOTS * sms // slots) + 1 if left else 0):
            fixed = waves * whole + _ADDING_COST + slots * parts * slot_bytes / (sms * _BYTES_IN_A_STEP)
            if fixed >= best[0]:
                break
            part = sum(ceil_div(steps, parts) + _TASK_COST for steps in unit)
            best = min(best, (fixed + ceil_div(left * parts, sms) * part, parts, len(unit)))
    _, parts, tiles_per_unit = best
    return 2 * parts + tiles_per_unit - 1
