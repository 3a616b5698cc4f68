"""The tile for a decoding step on an FP8 cache: one warp, which the sm80 kernel runs as a block of its own.

wgmma reads keys only from shared memory, and to widen them there takes longer than to load them.

A 16-bit cache gains nothing from this tile. The sm80 kernel multiplies an FP8 cache in float16, so it scales a bfloat16
query by a power of two, which keeps its elements exactly down to 2 ** -31 of the largest.
"""

from __future__ import annotations

from dataclasses import replace

from nbkern.kernels.attention.plan import AmpereAttention, DecodingAttention
from nbkern.ops.attention.problem import Problem
from nbkern.plan.tiles import CHUNK

_ROWS, _KEYS, _WIDEST = 16, 32, 128


def decodes(problem: Problem) -> bool:
    """Among packed sequences, a prompt would read its keys again for every few queries."""
    keys, (heads, _, dim) = problem.keys, problem.q.shape[2:]
    if not keys.cache.narrow or problem.mask or problem.widest > _WIDEST or dim % CHUNK or keys.value_dim % CHUNK:
        return False
    queries = problem.typical_queries
    return heads * queries <= _ROWS * keys.heads and not (problem.offsets and queries > 1)


def for_decoding(kernel: AmpereAttention) -> DecodingAttention:
    return replace(DecodingAttention(**vars(kernel)), rows=_ROWS, keys=_KEYS)
