"""Chooses attention's path, tile, packing of heads and split of the keys: a pure function of problem and card."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.attention.plan import (
    AmpereAttention,
    Attention,
    HopperAttention,
    Merge,
    PortableAttention,
    Scoring,
    stored_width,
)
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.tuning import Change, tuned
from nbkern.ops.builder import spec_of
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, float32, sum_dtype
from nbkern.plan.image import KernelSpec
from nbkern.plan.strided import has_vectors
from nbkern.plan.tiles import CHUNK, WIDEST_SWIZZLE
from nbkern.plan.traced import atomic, least, most
from nbkern.plan.tuning import Tuning
from nbkern.plan.view import View

_WIDEST_HEAD = 256  # on the tensor cores
_THIRD_WARPGROUP_GAIN = 1.2
_MOST_PARTS = 64
_MOST_WAVES_TO_SPLIT = 4  # in tuning; more would take much scratch, for no gain
# In the time of one block of keys:
_TASK_COST = 1.5
_MERGE_COST = 3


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

    @property
    def config(self) -> AttentionConfig:
        return AttentionConfig(self.kernel.rows, self.kernel.keys, self.packed, self.key_parts)


def choose(problem: Problem, card: Card, arch: str, tuning: Tuning | None = None) -> Choice:
    path, reason = choose_path(problem, card, arch)
    reasons = [reason]
    sequences = problem.sequences
    heads, length = problem.q.shape[2:4]
    typical_length, typical_keys = (ceil_div(total, sequences) for total in (length, problem.keys.length))

    def tasks_with(rows: int) -> tuple[int, int]:
        """The fewest tasks, and the least packing that gives them."""
        ratio = heads // problem.keys.heads
        packings = [packed for packed in range(1, min(ratio, rows) + 1) if ratio % packed == 0]
        counts = [heads // packed * ceil_div(typical_length, rows // packed) for packed in packings]
        fewest = least(counts[0], *counts)
        return fewest * math.prod(problem.q.shape[:2]) * sequences, packings[counts.index(fewest)]

    change = Change()
    if tuning:
        smallest = _kernel(problem, path, card, 64, is_split=False)
        change, remark = tuned(tuning, problem, path, smallest, _row_counts(problem, path))
        reasons.append(remark)
    rows = change.rows or _usual_rows(problem, path)
    if (
        not change.rows
        and rows > 64
        and (tasks_with(rows)[0] < card.sms // 2 + 1 or tasks_with(rows)[0] == tasks_with(64)[0])
    ):
        rows = 64
        reasons.append("Tiles are small, since larger ones would be mostly empty or leave SMs idle.")
    tasks, packed = tasks_with(rows)
    if packed > 1:
        reasons.append(f"{packed} heads that share their keys are packed into each tile.")

    whole = _kernel(problem, path, card, rows, is_split=False)
    left, right = problem.window
    seen = typical_keys if left is None or right is None else least(typical_keys, left + right + rows)
    blocks, workers = ceil_div(seen, whole.keys), card.sms * whole.block.resident_blocks
    parts = _key_parts(tasks, blocks, workers)
    if change.doublings < 0:
        parts = ceil_div(parts, 2)
    elif change.doublings and tasks < _MOST_WAVES_TO_SPLIT * workers:
        parts = most(least(2 * parts, blocks, _MOST_PARTS), 1)
    if parts > 1:
        reasons.append(f"{tasks} tiles would leave SMs idle, so the keys are cut into {parts} parts, merged in order.")
    return Choice(path, _kernel(problem, path, card, rows, parts > 1), packed, parts, tuple(reasons))


def siblings_of(problem: Problem, path: str, card: Card) -> Iterator[KernelSpec]:
    """The kernels that other lengths might take."""
    for rows in _row_counts(problem, path):
        for is_split in (False, True):
            yield spec_of(f"attention.{path}", _kernel(problem, path, card, rows, is_split))
    yield spec_of("attention.merge", merge_of(problem.out))


def merge_of(out: View) -> Merge:
    dtype = sum_dtype(out.dtype)
    vec = CHUNK // dtype.itemsize
    return Merge(dtype, out.dtype, vec if has_vectors(out, vec) else 1)


def choose_path(problem: Problem, card: Card, arch: str) -> tuple[str, str]:
    """The path, and why."""
    dtype = problem.q.dtype
    path = card.highest_path(arch) if dtype.bits == 16 and problem.widest <= _WIDEST_HEAD else "portable"
    if dtype == float32 and problem.widest <= _WIDEST_HEAD // 2 and card.has_quick_tf32 and arch != "portable":
        path = "sm80"
    return path, f"{path} is the highest path that {card.name}, {dtype}, the head size and the options allow."


def _row_counts(problem: Problem, path: str) -> tuple[int, ...]:
    if path == "portable" or (path == "sm80" and problem.q.dtype.bytes_of(problem.widest) > 256):
        return (64,)
    return (64, 128, 192) if path == "sm90" and problem.widest <= 64 and problem.mask is None else (64, 128)


def _usual_rows(problem: Problem, path: str) -> int:
    if 192 in (offered := _row_counts(problem, path)):
        # Small heads spend longer in the softmax than in the products, and a third warpgroup fills that time.
        length = ceil_div(problem.q.shape[3], problem.sequences)
        beyond_diagonal = 0 if problem.window == (None, None) else 192 / length
        if round_up(length, 192) / round_up(length, 128) * (1 + beyond_diagonal) < _THIRD_WARPGROUP_GAIN:
            return 192
    return 128 if 128 in offered else 64


@atomic
@functools.lru_cache(4096)
def _key_parts(tasks: int, blocks: int, workers: int) -> int:
    def cost(parts: int) -> float:
        return ceil_div(tasks * parts, workers) * (ceil_div(blocks, parts) + _TASK_COST) + _MERGE_COST * (parts > 1)

    if tasks / workers * blocks >= 0.8 * cost(1):  # even a perfect split would gain too little
        return 1
    best = min(range(1, max(min(blocks, _MOST_PARTS), 1) + 1), key=cost)
    return best if cost(best) < 0.8 * cost(1) else 1


def _kernel(problem: Problem, path: str, card: Card, rows: int, is_split: bool) -> Attention:
    dtype, sizes = problem.q.dtype, (problem.q.shape[-1], problem.keys.value_dim)
    if path == "portable":
        return PortableAttention(dtype, scoring_of(problem, widest_vec=1), rows, 32, 16, 64, is_split)
    if path == "sm80":  # within the 99 KB of consumer cards
        dim, value_dim = (padded_head(size, dtype) for size in sizes)
        keys = (
            32 if dtype.bytes_of(max(dim, value_dim)) > 256 or (dtype.bytes_of(value_dim) > 128 and rows > 64) else 64
        )
        return AmpereAttention(dtype, scoring_of(problem, widest_vec=2), rows, keys, dim, value_dim, is_split)
    dims = [max(round_up(size, 16), 32) for size in sizes]
    dim, value_dim = map(stored_width, dims)
    keys = 128 if max(dim, value_dim) <= 128 else 64
    room, query_bytes = card.shared_per_block - 1024, rows * dim * dtype.itemsize
    stage_bytes = keys * (dim + value_dim) * dtype.itemsize
    stages = 2 if rows > 64 else min((room - query_bytes) // stage_bytes, 4)  # one warpgroup is quick to use one up
    query_stages = min((room - stages * stage_bytes) // query_bytes, 1 if problem.mask else 2)  # a mask wants the L1
    scoring = scoring_of(problem, widest_vec=8)
    return HopperAttention(dtype, scoring, rows, keys, *dims, is_split, stages, query_stages, 1)


def padded_head(size: int, dtype: DType) -> int:
    """On the sm80 path."""
    return max(WIDEST_SWIZZLE // dtype.itemsize, 1 << (size - 1).bit_length())


def scoring_of(problem: Problem, widest_vec: int) -> Scoring:
    mask, has_softcap = problem.mask, problem.softcap is not None
    function = problem.score_mod.plan if problem.score_mod else None
    scales_first = has_softcap or function is not None or not 1e-30 < problem.scale < 1e30
    if mask is None:
        return Scoring(None, 1, has_softcap, scales_first, function)
    vectors = [
        vec for vec in (8, 2) if vec <= widest_vec and (vec == 2 or mask.dtype.bits == 16) and has_vectors(mask, vec)
    ]
    return Scoring(
        mask.dtype, max(vectors, default=1), has_softcap, scales_first or mask.dtype.kind == "float", function
    )
