"""Splits each row's gradient into a factor of up to `largest`, and a scale that all share. One block does it all.

The logits' gradients are rounded before the scale is applied. So a mean over many rows does not make them underflow.
"""

import math

from nbkern import tile
from nbkern.kernels.loss.plan import IGNORED, OUT_OF_RANGE, THREADS, Weigh
from nbkern.tile import bool_, int32
from nbkern.tile.experimental import WARP, Kernel, as_kernel


def build(plan: Weigh) -> Kernel:
    block, real = tile.Block(warps=THREADS // WARP, reducer=tile.Reducer()), plan.dtype
    Labels, Rows, Results = tile.Input(int32, 1), tile.Input(real, 1), tile.Output(real, 1)

    @as_kernel(block)
    def weigh(labels: Labels, grads: Rows, averages: bool_, largest: real, factors: Results, scale: Results) -> None:
        top, count = real(0), 0
        for row in range(tile.thread_index(), labels.shape[0], THREADS):
            if labels[row] != IGNORED:
                top, count = tile.maximum(top, abs(grads[row])), count + 1
        top, count = block.reducer.max(top), block.reducer.sum(count)
        for row in range(tile.thread_index(), labels.shape[0], THREADS):
            factor = real(0) if labels[row] == IGNORED or grads[row] == 0 else grads[row] / top * largest
            factors[row] = math.nan if labels[row] == OUT_OF_RANGE else factor
        scale[tile.thread_index()] = top / largest / real(max(count, 1) if averages else 1)

    return weigh
