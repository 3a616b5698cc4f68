"""Chooses attention's path, tile, packing of heads and split of the keys: a pure function of problem and card."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.kernels.attention.plan import (
    Attention,
    Weigh,
)
from nbkern.ops.attention.balance import needs_balance
from nbkern.ops.attention.costs import (
    FEWEST_TO_CUT,
    MOST_PARTS,
    MOST_WAVES_TO_SPLIT,
    Sizes,
    leading_queries,
    packings_for,
    quickest,
)
from nbkern.ops.attention.decoding import decodes
from nbkern.ops.attention.merging import merge_of, pieces_plan
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.tilings import WIDEST_DIMS, WIDEST_TO_A_WARP
from nbkern.ops.attention.tuning import Change, tuned
from nbkern.ops.attention.variants import Kernels, kernels_for, tilings_of
from nbkern.ops.builder import spec_of
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float32
from nbkern.plan.image import KernelSpec
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import atomic, least, most
from nbkern.plan.tuning import Tuning

# In the time of one block of keys:
_TASK_COST = 1.5
_MERGE_COST = 3
_HIGHEST = "{} is the highest path that {}, {}, the head size and the options allow."


@dataclass(frozen=True)
class AttentionConfig:
    """What `explain` reports."""

    rows: int  # of a tile
    keys: int  # of a block
    packed_heads: int
    key_parts: int


@dataclass(frozen=True)
class Choice:
    path: str
    kernel: Attention
    packed: int
    key_parts: int
    reasons: tuple[str, ...]

    @property
    def per_tile(self) -> int:
        return self.kernel.rows // self.packed

    def with_whole_keys(self) -> Choice:
        reasons = *self.reasons[:-1], "memory_limit leaves no room to cut the keys into parts."
        return replace(
            self, kernel=replace(self.kernel, is_split=False, is_balanced=False), key_parts=1, reasons=reasons
        )

    @property
    def config(self) -> AttentionConfig:
        return AttentionConfig(self.kernel.rows, self.kernel.keys, self.packed, self.key_parts)


def choose(problem: Problem, card: Card, arch: str, tuning: Tuning | None = None) -> Choice:
    path, reason = _forward_path(problem, card, arch)
    reasons, kernels, change = [reason], kernels_for(problem, path, card, arch), Change()
    if path != "portable" and needs_balance(problem, card):
        return _balanced(problem, path, kernels, reason)
    if tuning:
        change, remark = tuned(tuning, problem, path, kernels)
        reasons.append(remark)
    kernel, packed, parts = (_by_costs if path == "sm90" else _by_rule)(problem, card, kernels, change.tile)
    if change.doublings < 0:
        parts = ceil_div(parts, 2)
    elif change.doublings and _tasks(problem, kernel.rows, packed) < MOST_WAVES_TO_SPLIT * _workers(kernel, card):
        parts = most(least(2 * parts, ceil_div(problem.typical_keys, kernel.keys), MOST_PARTS), 1)
    if kernel.rows == 64 < kernels[-1].rows and change.tile is None:
        reasons.append("Tiles are small, since larger ones would be mostly empty or leave SMs idle.")
    reasons += _remarks(kernel, packed)
    if parts > 1:
        reasons.append(f"Whole tiles would leave SMs idle, so the keys are cut into {parts} parts, merged in order.")
    return Choice(path, replace(kernel, is_split=parts > 1), packed, parts, tuple(reasons))


def _balanced(problem: Problem, path: str, kernels: Kernels, reason: str) -> Choice:
    """Any sequence may be decoding, so the heads are always packed."""
    ratio, (small, large) = problem.q.shape[2] // problem.keys.heads, _for_balance(problem, path, kernels)
    kernel = small if ratio * problem.typical_queries <= small.rows else large
    packed = max(packings_for(ratio, kernel.rows))
    reasons = [reason, *_remarks(kernel, packed)]
    reasons.append("The sequences' lengths may differ widely, so the device shares the work out by them.")
    return Choice(path, kernel, packed, 1, tuple(reasons))


def _remarks(kernel: Attention, packed: int) -> list[str]:
    of_values = ["The values are loaded with the keys."] * kernel.cache.is_shared
    return of_values + [f"{packed} heads that share their keys are packed into each tile."] * (packed > 1)


def _for_balance(problem: Problem, path: str, kernels: Kernels) -> tuple[Attention, Attention]:
    if path == "sm90":
        kernels = tuple(it for it, tiling in zip(kernels, tilings_of(problem), strict=True) if tiling.may_split)
    return replace(kernels[0], is_balanced=True), replace(kernels[-1], is_balanced=True)


def queries_to_lead(problem: Problem, card: Card, arch: str) -> int:
    """If not 0, so many queries should have a launch of their own. The others then fill the SMs with smaller tasks."""
    needs_places = problem.window != (None, None) or problem.mask or problem.entries or problem.offsets
    if needs_places or problem.keys.lengths or problem.q.shape[3] < FEWEST_TO_CUT:
        return 0
    if _forward_path(problem, card, arch)[0] != "sm90":
        return 0
    return leading_queries(tilings_of(problem), Sizes.of(problem, card.sms))


def siblings_of(problem: Problem, path: str, card: Card, arch: str) -> Iterator[KernelSpec]:
    """The kernels that other lengths might take."""
    for at, kernel in enumerate(kernels_for(problem, path, card, arch)):
        yield spec_of(f"attention.{path}", kernel)
        if path != "sm90" or tilings_of(problem)[at].may_split:
            yield spec_of(f"attention.{path}", replace(kernel, is_split=True))
    yield spec_of("attention.merge", merge_of(problem.out))
    if path != "portable" and problem.keys.cache.is_paged:
        for kernel in _for_balance(problem, path, kernels_for(problem, path, card, arch)):
            yield spec_of(f"attention.{path}", kernel)
            yield spec_of("attention.weigh", Weigh(kernel.keys))
            yield spec_of("attention.merge_pieces", pieces_plan(kernel, problem.out))


def choose_path(problem: Problem, card: Card, arch: str) -> tuple[str, str]:
    """The path that both passes can take, and why."""
    dtype = problem.q.dtype
    path = card.highest_path(arch) if dtype.bits == 16 and problem.widest <= WIDEST_TO_A_WARP else "portable"
    if dtype == float32 and problem.widest <= WIDEST_TO_A_WARP // 2 and card.gains_by_slices and arch != "portable":
        path = "sm80"
    return path, _HIGHEST.format(path, card.name, dtype)


def _forward_path(problem: Problem, card: Card, arch: str) -> tuple[str, str]:
    (path, reason), keys, dims = (
        choose_path(problem, card, arch),
        problem.keys,
        (problem.q.shape[-1], problem.keys.value_dim),
    )
    if path != "portable" and decodes(problem):
        return "sm80", "There are few queries, so each warp takes keys of its own, and widens them in registers."
    fits_hopper = problem.q.dtype.bits == 16 and dims[0] <= WIDEST_DIMS[0] and dims[1] <= WIDEST_DIMS[1]
    if fits_hopper and card.highest_path(arch) == "sm90":
        if keys.suits_hopper:
            return "sm90", _HIGHEST.format("sm90", card.name, problem.q.dtype)
        path, reason = "sm80" if path == "sm90" else path, "TMA takes only pages whose size is a multiple of 8."
    if path == "sm80" and keys.cache.narrow and (dims[0] % CHUNK or dims[1] % CHUNK):
        return "portable", f"On sm80, the heads of an FP8 cache must be multiples of {CHUNK}."
    return path, reason


def _by_costs(problem: Problem, card: Card, kernels: Kernels, tile: int | None) -> tuple[Attention, int, int]:
    """The kernel, the heads to pack and the parts of the keys, on Hopper."""
    tilings = tilings_of(problem)
    tiling, packed, parts = quickest(tilings if tile is None else (tilings[tile],), Sizes.of(problem, card.sms))
    return kernels[tilings.index(tiling)], packed, parts


def _by_rule(problem: Problem, card: Card, kernels: Kernels, tile: int | None) -> tuple[Attention, int, int]:
    """The same on the other paths."""
    ratio = problem.q.shape[2] // problem.keys.heads

    def tasks_with(rows: int) -> tuple[int, int]:
        """The fewest tasks, and the least packing that gives them."""
        packings = packings_for(ratio, rows)
        counts = [_tasks(problem, rows, packed) for packed in packings]
        fewest = least(counts[0], *counts)
        return fewest, packings[counts.index(fewest)]

    kernel = kernels[-1 if tile is None else tile]
    if tile is None and len(kernels) > 1:
        tasks = tasks_with(kernel.rows)[0]
        if tasks < card.sms // 2 + 1 or tasks == tasks_with(kernels[0].rows)[0]:
            kernel = kernels[0]
    (tasks, packed), (left, right), keys = tasks_with(kernel.rows), problem.window, problem.typical_keys
    seen = keys if left is None or right is None else least(keys, left + right + kernel.rows)
    return kernel, packed, _key_parts(tasks, ceil_div(seen, kernel.keys), _workers(kernel, card))


def _tasks(problem: Problem, rows: int, packed: int) -> int:
    groups = math.prod(problem.q.shape[:3]) // packed * problem.sequences
    return groups * ceil_div(problem.typical_queries, rows // packed)


def _workers(kernel: Attention, card: Card) -> int:
    return card.sms * kernel.block.resident_on(card)


@atomic
@functools.lru_cache(4096)
def _key_parts(tasks: int, blocks: int, workers: int) -> int:
    def cost(parts: int) -> float:
        return ceil_div(tasks * parts, workers) * (ceil_div(blocks, parts) + _TASK_COST) + _MERGE_COST * (parts > 1)

    if tasks / workers * blocks >= 0.8 * cost(1):  # even a perfect split would gain too little
        return 1
    best = min(range(1, max(min(blocks, MOST_PARTS), 1) + 1), key=cost)
    return best if cost(best) < 0.8 * cost(1) else 1
