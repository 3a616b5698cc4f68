"""Chooses the tile and cluster that hold whole rows of `gemm_softmax`'s result, where that beats a second pass."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from nbkern.ops.gemm.config import GemmConfig
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card

STRIP, STEP = 64, 128  # rows of a warpgroup, and bytes of K in a step
_NARROWEST, _WIDEST = 64, 256  # of a tile

# Cycles, on Hopper
_SUM = 1 / 32  # for a step of one element
_LINE = 2.4  # for loading a step of one row or column
_FINISH = 0.09  # for the softmax of one element
_LEAST_STEP, _MOST_STEPS = 300, 40  # of a small product with a second pass, which can split a longer K
_WASTE = 1.25  # of its waves
_SECOND_LAUNCH, _SECOND_PASS = 3000, 0.3  # the latter for each element of an SM


@functools.lru_cache(1024)
def whole_rows(matrices: int, strips: int, columns: int, steps: int, card: Card) -> GemmConfig | None:
    elements = matrices * strips * STRIP * columns / card.sms
    product = max(steps * _WASTE * _SUM * elements, min(steps, _MOST_STEPS) * _LEAST_STEP)
    two_passes = product + _SECOND_LAUNCH + _SECOND_PASS * elements
    ways = [*_ways(matrices, strips, columns, steps, card), (two_passes, None)]
    return min(ways, key=lambda way: way[0])[1]


def _ways(matrices: int, strips: int, columns: int, steps: int, card: Card) -> Iterator[tuple[float, GemmConfig]]:
    """A cluster's blocks take one tile each, and hide nothing of the next wave. So only single blocks take several."""
    for blocks in (1 << bits for bits in range(min(MAX_CLUSTER, card.sms).bit_length())):
        width, room = round_up(ceil_div(columns, blocks), _NARROWEST), card.resident_clusters(blocks, 1)
        if width > _WIDEST or (blocks > 1 and blocks * width >= 2 * columns) or not room:
            continue
        for rows in (STRIP, 2 * STRIP):
            waves = ceil_div(matrices * ceil_div(strips * STRIP, rows), room)
            if waves > 1 and blocks > 1:
                continue
            ping_pong = waves > 1 and rows * width <= STRIP * _WIDEST
            tile = steps * max(_SUM * rows * width, _LINE * (rows / blocks + width))
            finish = _FINISH * rows * width * (2 if rows == STRIP or ping_pong else 1)  # by one warpgroup
            cycles = (waves - 1) * max(tile, (tile + finish) / 2 if ping_pong else tile + finish) + tile + finish
            yield (
                cycles,
                GemmConfig(tile=(rows, width), cluster=(1, blocks), schedule="tiles", ping_pong=ping_pong, swap=False),
            )
