"""Tutorial 6: find a phase bug with the emulator. Needs no GPU, and uses none.

A pipeline keeps its phases right for you. Here two warps hand values over through bare mbarriers instead. A barrier's
phases alternate between parity 0 and 1, and the classic mistake is to wait on the same parity every time. On a GPU
that hangs or reads stale values, and only sometimes.
"""

import numpy as np
from numba import cuda

import nbkern
from nbkern import tile
from nbkern.tile import intrinsics

FULL, EMPTY = 0, 1
block = tile.Block(consumer=tile.Role(warps=1), producer=tile.Role(warps=1))


@nbkern.kernel(block)
def column_sums(x: tile.Input(tile.float32), sums: tile.Output(tile.float32, ndim=1), flips_parity: tile.bool_):
    row, barriers, lane = cuda.shared.array(32, np.float32), cuda.shared.array(2, np.uint64), tile.lane_index()
    if tile.thread_index() == 0:
        intrinsics.mbarrier_init(barriers, FULL, 32)
        intrinsics.mbarrier_init(barriers, EMPTY, 32)
    tile.sync_block()
    if block.producer.is_mine:
        for step in range(x.shape[0]):
            intrinsics.mbarrier_wait(barriers, EMPTY, (step + 1) % 2)  # on a fresh barrier, parity 1 passes
            row[lane] = x[step, lane]
            intrinsics.mbarrier_arrive(barriers, FULL)
    else:
        total = 0.0
        for step in range(x.shape[0]):
            intrinsics.mbarrier_wait(barriers, FULL, step % 2 if flips_parity else 0)
            total += row[lane]
            intrinsics.mbarrier_arrive(barriers, EMPTY)
        sums[lane] = total


if __name__ == "__main__":
    x, sums = np.random.default_rng(0).standard_normal((6, 32), np.float32), np.full(32, np.nan, np.float32)
    try:
        with nbkern.options(device="emulator"):
            column_sums[1](x, sums, flips_parity=False)
    except nbkern.Error as report:
        print(f"With the bug, the emulator says:\n\n{report}\n")
    else:
        raise SystemExit("The bug went unnoticed.")

    for seed in range(20):  # each seed runs the warps in another order
        with nbkern.options(device="emulator", seed=seed):
            column_sums[1](x, sums, flips_parity=True)
        np.testing.assert_allclose(sums, x.sum(0, np.float64), atol=1e-5)
    print("Mended, the sums agree with NumPy under 20 seeds.")
