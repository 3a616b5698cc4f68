"""Rounds hidden values to float16. A row that would overflow is first divided by a power of two, which is noted.

A float32 product instead would copy every expert's weights.
"""

import math

from nbkern import tile
from nbkern.kernels.experts.plan import Shrink
from nbkern.tile import float16, float32, int32
from nbkern.tile.experimental import WARP, Kernel, as_kernel

_LARGEST = 65504.0  # of float16


def build(plan: Shrink) -> Kernel:
    Wide, Narrow = tile.Input(float32), tile.Output(float16)
    Counts, Factors, warps = tile.Input(int32, 1), tile.Output(float32, 1), plan.WARPS

    @as_kernel(tile.Block(warps=warps, blocks_per_sm=8))
    def shrink(wide: Wide, sizes: Counts, scatter: Counts, narrow: Narrow, factors: Factors) -> None:
        row, rows = tile.block_index() * warps + tile.warp_index(), 0
        for expert in range(tile.lane_index(), sizes.shape[0], WARP):
            rows += sizes[expert]
        if row < tile.warp_sum(rows):
            top = factor = float32(1)
            for column in range(tile.lane_index(), wide.shape[1], WARP):
                if abs(wide[row, column]) < math.inf:
                    top = max(top, abs(wide[row, column]))
            top = tile.warp_max(top)
            while top > _LARGEST * factor:
                factor *= 2
            for column in range(tile.lane_index(), wide.shape[1], WARP):
                narrow[row, column] = wide[row, column] * (1 / factor)
            if tile.lane_index() == 0:
                factors[scatter[row]] = factor

    return shrink
