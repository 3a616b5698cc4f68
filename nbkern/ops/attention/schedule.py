"""The order of the Hopper kernel's tasks: the host's half of `kernels/attention/schedule.py`."""

from __future__ import annotations

from typing import Any

from nbkern.ops.attention.problem import Problem
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.traced import atomic, most

_SORTED_WAVES = 2  # at the least


def schedule_argument(problem: Problem, scheduler: dict[str, Any], blocks: int) -> dict[str, Any]:
    """The launch argument for a `Schedule`, from that for its `TileScheduler`."""
    units = scheduler["units"]
    per_head = scheduler["tiles"] * scheduler["key_parts"]["value"] if problem.is_triangular else units
    head_pairs = _head_pairs(units // per_head, per_head, blocks)
    return {
        "scheduler": scheduler,
        "per_head": divisor(per_head),
        "paired_waves": 2 * ceil_div(head_pairs * per_head, blocks),
        "pairs": head_pairs * per_head,
        "sorted_heads": divisor(most(units // per_head - 2 * head_pairs, 1)),
    }


@atomic
def _head_pairs(heads: int, per_head: int, blocks: int) -> int:
    double_waves = max(heads * per_head // blocks - _SORTED_WAVES, 0) // 2
    return double_waves * blocks // per_head
