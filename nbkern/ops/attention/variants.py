"""The forward kernels that each path offers for a problem."""

from __future__ import annotations

from dataclasses import replace

from nbkern.kernels.attention.plan import (
    AmpereAttention,
    Attention,
    PortableAttention,
    Scoring,
)
from nbkern.ops.attention.decoding import decodes, for_decoding
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.sliced import sliced_kernels
from nbkern.ops.attention.tilings import Tiling, kernel_of, padded_dims, tilings_for
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.strided import has_vectors
from nbkern.plan.tiles import WIDEST_SWIZZLE

Kernels = tuple[Attention, ...]


def tilings_of(problem: Problem) -> tuple[Tiling, ...]:
    scoring = scoring_of(problem, widest_vec=8)
    return tilings_for(scoring, padded_dims(scoring, problem.q.shape[-1], problem.keys.value_dim))


def kernels_for(problem: Problem, path: str, card: Card, arch: str) -> Kernels:
    """One for each tile on offer, the smallest first, with the keys whole."""
    kernels, sinks = _without_sinks(problem, path, card, arch), problem.sinks
    return tuple(replace(it, sinks=sinks.dtype) for it in kernels) if sinks else kernels


def _without_sinks(problem: Problem, path: str, card: Card, arch: str) -> Kernels:
    dtype, sizes = problem.q.dtype, (problem.q.shape[-1], problem.keys.value_dim)
    cache = replace(problem.keys.cache, is_shared=False)  # only Hopper's wide tile gains from it
    if path == "portable":
        return (PortableAttention(dtype, scoring_of(problem, widest_vec=1), 64, 32, 16, 64, False, cache=cache),)
    if path == "sm90":
        scoring = scoring_of(problem, widest_vec=8)
        dims = padded_dims(scoring, *sizes)
        return tuple(
            kernel_of(tiling, dtype, scoring, dims, card, problem.keys.cache) for tiling in tilings_for(scoring, dims)
        )
    scoring, (dim, value_dim) = scoring_of(problem, widest_vec=2), (padded_head(size, dtype) for size in sizes)
    if dtype == float32:
        return sliced_kernels(scoring, (dim, value_dim), cache, card, arch)
    if dtype.bytes_of(max(dim, value_dim)) > 256:  # all within the 99 KB of consumer cards
        tiles = [(64, 32)]
    else:
        tiles = [(64, 64), (128, 32 if dtype.bytes_of(value_dim) > 128 else 64)]
    kernels = [AmpereAttention(dtype, scoring, rows, keys, dim, value_dim, False, cache=cache) for rows, keys in tiles]
    return (for_decoding(kernels[0]),) if decodes(problem) else tuple(kernels)


def padded_head(size: int, dtype: DType) -> int:
    """On the sm80 path."""
    return max(WIDEST_SWIZZLE // dtype.itemsize, 1 << (size - 1).bit_length())


def scoring_of(problem: Problem, widest_vec: int) -> Scoring:
    mask, has_softcap = problem.mask, problem.softcap is not None
    function = problem.score_mod.plan if problem.score_mod else None
    scales_keys, has_dropout = problem.keys.scales is not None, problem.dropout is not None
    scales_first = has_softcap or scales_keys or function is not None or not 1e-30 < problem.scale < 1e30
    if mask is None:
        return Scoring(None, 1, has_softcap, scales_first, function, scales_keys, has_dropout)
    vectors = [
        vec for vec in (8, 2) if vec <= widest_vec and (vec == 2 or mask.dtype.bits == 16) and has_vectors(mask, vec)
    ]
    scales_first = scales_first or mask.dtype.kind == "float"
    return Scoring(mask.dtype, max(vectors, default=1), has_softcap, scales_first, function, scales_keys, has_dropout)
