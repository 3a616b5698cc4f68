"""The order of the Hopper kernel's tasks: the host's half of `kernels/attention/schedule.py`."""

from __future__ import annotations

from typing import Any

from nbkern.ops.attention.problem import Problem
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.card import Card
from nbkern.plan.traced import atomic, most

# Sorted heads are all in use at once. Their keys should stay in L2, or else each be read by several SMs together.
_SHARE_OF_L2 = 4
_SHARING_SMS = 4
_TRIES = 4


def schedule_argument(problem: Problem, scheduler: dict[str, Any], blocks: int, card: Card) -> dict[str, Any]:
    """The launch argument for a `Schedule`, from that for its `TileScheduler`."""
    units = scheduler["units"]
    per_head = scheduler["tiles"] * scheduler["key_parts"]["value"] if problem.is_triangular else units
    head_bytes = problem.keys.length * (problem.q.shape[-1] + problem.keys.value_dim) * problem.q.dtype.itemsize
    key_heads = most(card.l2_bytes // _SHARE_OF_L2 // most(head_bytes, 1), card.sms // _SHARING_SMS)
    head_pairs = _head_pairs(units // per_head, per_head, blocks, key_heads * scheduler["groups_per_key_head"]["value"])
    return {
        "scheduler": scheduler,
        "per_head": divisor(per_head),
        "paired_waves": 2 * ceil_div(head_pairs * per_head, blocks),
        "pairs": head_pairs * per_head,
        "sorted_heads": divisor(most(units // per_head - 2 * head_pairs, 1)),
    }


@atomic
def _head_pairs(heads: int, per_head: int, blocks: int, most_sorted: int) -> int:
    """They fill an even number of waves as nearly as may be, and leave at least one to even out the blocks' times."""
    most_double_waves = (heads * per_head // blocks - 1) // 2
    if heads <= most_sorted or most_double_waves < 1:
        return 0
    fewest = min(ceil_div((heads - most_sorted) * per_head, 2 * blocks), most_double_waves)
    tries = range(fewest, min(fewest + _TRIES, most_double_waves + 1))
    return min(tries, key=lambda count: count * blocks % per_head) * blocks // per_head
