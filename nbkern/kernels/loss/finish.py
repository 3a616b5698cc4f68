"""Each row's loss from its statistics, and their sum or mean. One block does it all, in a fixed order."""

import math

from nbkern import tile
from nbkern.kernels.loss.plan import IGNORED, OUT_OF_RANGE, THREADS, Finish
from nbkern.tile import bool_, int32
from nbkern.tile.experimental import WARP, Kernel, as_kernel


def build(plan: Finish) -> Kernel:
    block, real = tile.Block(warps=THREADS // WARP, reducer=tile.Reducer()), plan.dtype
    Labels, Rows, Results = tile.Input(int32, 1), tile.Input(real, 1), tile.Output(real, 1)

    @as_kernel(block)
    def finish(
        labels: Labels, tops: Rows, inverses: Rows, expected: Rows, averages: bool_, losses: Results, total: Results
    ) -> None:
        own, count = real(0), 0
        for row in range(tile.thread_index(), labels.shape[0], THREADS):
            loss = real(0)
            if labels[row] != IGNORED:
                loss = (tops[row] - expected[row]) - math.log(inverses[row])
                loss, count = math.nan if labels[row] == OUT_OF_RANGE else loss, count + 1
            losses[row] = loss
            own += loss
        own, count = block.reducer.sum(own), block.reducer.sum(count)
        total[tile.thread_index()] = own / real(count) if averages else own

    return finish
