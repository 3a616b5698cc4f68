"""Work that the device shares out by the lengths: the host's half of `kernels/attention/balance.py`.

It serves `kv_lengths` and `cu_seqlens_k`, with or without pages, on sm90 and sm80. Its scratch is up to two float32
tiles for each block that the card holds. A prompt's tiles are dealt out whole, since on the line they would share no
keys in L2.
"""

from __future__ import annotations

import math
from typing import Any

from nbkern.kernels.attention.plan import STEPS_TO_START, Attention, Weigh
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div, divisor
from nbkern.plan.card import Card
from nbkern.plan.program import Work
from nbkern.plan.traced import atomic, least

_FEWEST_KEYS = 1024  # with fewer, no task is long enough to be worth cutting
_FEWEST_BYTES = 3 << 20  # of a full cache, for each SM. Less is read so soon that two more launches would not pay
_KEYS_TO_A_QUERY = 4  # with fewer, the call is mostly prompts, whose tiles are many
_MOST_MEMBERS, _IDLE_SHARE = 16, 0.04
_FEWEST_ROWS = _FEWEST_KEYS_IN_A_STEP = 32  # in use, of a tile that is not the last of its sequence


def needs_balance(problem: Problem, card: Card) -> bool:
    """Whether some sequences may be far longer than others, and have too few tiles to fill the card."""
    keys, entries = problem.keys, _entries(problem)
    if not (keys.lengths or keys.offsets) or math.prod(problem.q.shape[:2]) * problem.sequences == 1:
        return False
    if keys.length < _FEWEST_KEYS or problem.typical_keys < _KEYS_TO_A_QUERY * problem.typical_queries:
        return False
    all_keys = math.prod(problem.q.shape[:2]) * problem.sequences * problem.typical_keys * keys.heads
    if all_keys * keys.k.dtype.itemsize * (problem.q.shape[-1] + keys.value_dim) < _FEWEST_BYTES * card.sms:
        return False
    most_tasks = entries * (math.prod(problem.q.shape[2:4]) // _FEWEST_ROWS + problem.q.shape[2])  # with any offsets
    return most_tasks * (keys.length // _FEWEST_KEYS_IN_A_STEP + 1 + STEPS_TO_START) <= MAX_LENGTH


def weigh(
    program: ProgramBuilder, problem: Problem, kernel: Attention, scheduler: dict[str, Any], workers: int
) -> dict[str, Any]:
    """Plans the launch that fills a `Balance`'s table, and gives its argument."""
    entries, (left, right), steps = _entries(problem), problem.window, ceil_div(problem.keys.length, kernel.keys)
    if left is not None and right is not None:
        steps = least(steps, ceil_div(left + right + scheduler["per_tile"]["value"], kernel.keys) + 1)
    groups = problem.q.shape[2] // scheduler["packed"]["value"]
    members = _members(groups, workers)
    balance = {
        "scheduler": scheduler,
        "table": program.buffer(8 * (entries + 1)),
        "entries": entries,
        "inner": divisor(entries // problem.q.shape[0]),
        "members": divisor(members),
        "groups": groups // members,
        "most_steps": steps,
        "gangs": workers // members,
    }
    effort = Work(bytes_moved=16 * entries)
    program.launch("attention.weigh", Weigh(kernel.keys), 1, {"balance": balance}, "weigh the sequences", effort)
    return balance


def blocks_of(balance: dict[str, Any]) -> int:
    count: int = balance["gangs"] * balance["members"]["value"]
    return count


@atomic
def _members(groups: int, workers: int) -> int:
    """Of the largest gang that leaves few blocks over."""
    counts = (it for it in range(1, _MOST_MEMBERS + 1) if groups % it == 0)
    return max(it for it in counts if workers % it <= _IDLE_SHARE * workers)


def _entries(problem: Problem) -> int:
    """The rows after the last sequence are one more."""
    return problem.sequences + 1 if problem.offsets else math.prod(problem.q.shape[:2])
