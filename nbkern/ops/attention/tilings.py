"""The tiles that Hopper's forward kernel offers for a head size, and what each costs.

A warpgroup's softmax and products mostly wait for each other, so an SM is the quicker the more warpgroups it holds.
Their registers set how many that can be, and how many keys each can take at a time.

Tall tiles put three or four warpgroups on an SM. Tiles of 64 rows do so with two or three blocks, and waste less at
edges and on the diagonal. Each multiple of 16 is a head size with kernels of its own, from 32 up, or from 64 with a
mask, a soft cap or a `score_mod`. If the two dims round to different ones, each is padded to a multiple of 64.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from nbkern.kernels.attention.plan import Cache, HopperAttention, Scoring, stored_width
from nbkern.plan.arithmetic import round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType

_BARRIER_BYTES = 512
_MOST_STAGES = 4
WIDEST_TO_A_WARP = 256  # columns of the result, in its registers
WIDEST_DIMS = 576, 512  # of the keys and of the values


class Tiling(NamedTuple):
    rows: int
    keys: int
    resident: int  # blocks that share an SM
    # In µs of a full SM: a constant, and so much for each 100 columns of a head.
    step: tuple[float, float]
    task: tuple[float, float]  # beside its steps
    may_split: bool = False  # each that does is one more kernel to compile
    across: int = 1  # warpgroups with the same rows


_64X64_THRICE = Tiling(64, 64, 3, (0.23, 0.12), (0.3, 0.2))
_64X64_TWICE = Tiling(64, 64, 2, (0.24, 0.15), (0.3, 0.45))
_64X64 = Tiling(64, 64, 1, (0.30, 0.22), (0.3, 0.8), may_split=True)
_64X128_TWICE = Tiling(64, 128, 2, (0.44, 0.25), (0.4, 0.4), may_split=True)
_64X128 = Tiling(64, 128, 1, (0.65, 0.34), (0.7, 0.4), may_split=True)
_128X64 = Tiling(128, 64, 1, (0.40, 0.33), (0.3, 1.5), may_split=True)
_128X128 = Tiling(128, 128, 1, (0.95, 0.42), (0.7, 0.9), may_split=True)
_192X64 = Tiling(192, 64, 1, (0.57, 0.38), (0.5, 2.0))
_192X96 = Tiling(192, 96, 1, (0.85, 0.49), (1.0, 1.5))
_192X128 = Tiling(192, 128, 1, (1.18, 0.37), (1.2, 1.4), may_split=True)
_256X64 = Tiling(256, 64, 1, (0.72, 0.42), (1.4, 1.2))
_64X32_WIDE = Tiling(64, 32, 1, (0.10, 0.22), (1.0, 0.8), may_split=True, across=2)

# By the widest head that they take.
_PLAIN = {
    64: (_64X128_TWICE, _64X64_THRICE, _192X128, _256X64),
    96: (_64X128, _64X64_TWICE, _128X128, _192X96),
    128: (_64X128, _64X64_TWICE, _128X128, _192X64),
    160: (_64X64, _128X64, _192X64),
    256: (_64X64, _128X64),
}
# Anything more than a scale and a window needs registers of its own.
_WITH_FUNCTION = {64: (_64X128, _128X128, _192X128), 128: (_64X128, _128X128), 256: (_64X64, _128X64)}
# So does a producer that widens an FP8 cache.
_WITH_MASK = {128: (_64X128, _128X128), 256: (_64X64, _128X64)}


def padded_dims(scoring: Scoring, dim: int, value_dim: int) -> tuple[int, int]:
    """Those of the products. Where it is rare or gains little, a size is padded further, to save on kernels."""
    narrowest = 64 if scoring.mask or scoring.scales_first else 32
    if max(dim, value_dim) > WIDEST_TO_A_WARP:  # each warpgroup has whole panels
        return round_up(dim, 64), round_up(value_dim, 128)
    first, second = (max(round_up(size, 16), narrowest) for size in (dim, value_dim))
    return (first, second) if first == second else (round_up(first, 64), round_up(second, 64))


def tilings_for(scoring: Scoring, dims: tuple[int, int]) -> tuple[Tiling, ...]:
    if max(dims) > WIDEST_TO_A_WARP:
        return (_64X32_WIDE,)
    table = _WITH_MASK if scoring.mask or scoring.scales_keys else _WITH_FUNCTION if scoring.scales_first else _PLAIN
    return next(tilings for widest, tilings in table.items() if max(dims) <= widest)


def kernel_of(
    tiling: Tiling, dtype: DType, scoring: Scoring, dims: tuple[int, int], card: Card, cache: Cache = Cache()
) -> HopperAttention:
    cache = replace(cache, is_shared=cache.is_shared and tiling.across > 1 and dims[1] <= dims[0])
    rows, keys, resident = tiling[:3]
    dim, value_dim = map(stored_width, dims)
    room = card.shared_for_each_of(resident) - _BARRIER_BYTES
    query_bytes, stage_bytes = (
        dtype.bytes_of(rows * dim),
        dtype.bytes_of(keys * (dim + value_dim * (not cache.is_shared))),
    )
    most_query_stages = 1 if scoring.mask else 2  # a mask wants the L1
    narrow_stages = 0
    if cache.narrow:  # the loads in flight are narrow, so there need be only as many wide stages as are in use
        room, query_stages = room - query_bytes, 1
        stages = min((room - stage_bytes // 2) // stage_bytes, 3 if cache.is_shared else 2)
        narrow_stages = min((room - stages * stage_bytes) // (stage_bytes // 2), 2 * _MOST_STAGES)
    elif rows == 64 and resident == 1:  # a lone warpgroup is quick to use a stage up
        stages = min((room - query_bytes) // stage_bytes, _MOST_STAGES)
        query_stages = min((room - stages * stage_bytes) // query_bytes, most_query_stages)
    else:
        query_stages = min((room - 2 * stage_bytes) // query_bytes, most_query_stages)
        most_stages = 2 if keys > 64 or scoring.mask else _MOST_STAGES
        stages = min((room - query_stages * query_bytes) // stage_bytes, most_stages)
    return HopperAttention(
        dtype,
        scoring,
        rows,
        keys,
        *dims,
        False,
        stages,
        query_stages,
        resident,
        tiling.across,
        narrow_stages,
        cache=cache,
    )
