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


# With a pipeline the phases cannot be wrong, but a step can be forgotten. The report then names roles and stages.
ROWS = tile.Tile(8, 32, tile.float32)
piped = tile.Block(
    consumer=tile.Role(warps=1),
    producer=tile.Role(warps=1),
    ring=tile.TmaPipeline(stages=2, read_by="consumer", x=ROWS),
)


@nbkern.kernel(piped)
def piped_sums(x: tile.InputTiles(ROWS), sums: tile.Output(tile.float32, ndim=1), releases: tile.bool_):
    if piped.producer.is_leader:
        for row in range(0, x.shape[0], 8):
            empty = piped.ring.acquire()
            empty.x.load(x, row, 0)
            empty.commit()
    if piped.consumer.is_mine:
        total = 0.0
        for _ in range(0, x.shape[0], 8):
            stage = piped.ring.wait()
            for i in range(8):
                total += stage.x[i, tile.lane_index()]
            if releases:
                stage.release()
        sums[tile.lane_index()] = total


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((24, 32), np.float32)
    lessons = {
        column_sums: "The consumer has left, yet the producer is at its first rows: the consumer's waits never held.",
        piped_sums: "The producer wants stage 0 again, and no consumer has arrived on its `empty` barrier.",
    }
    for kernel, lesson in lessons.items():
        sums = np.full(32, np.nan, np.float32)
        try:
            with nbkern.options(device="emulator"):
                kernel[1](x, sums, False)
        except nbkern.Error as report:
            print(f"{report}\n\n{lesson}\n")
        else:
            raise SystemExit("The bug went unnoticed.")
        for seed in range(20):  # each seed runs the warps in another order
            with nbkern.options(device="emulator", seed=seed):
                kernel[1](x, sums, True)
            np.testing.assert_allclose(sums, x.sum(0, np.float64), atol=1e-5)
    print("Mended, both kernels agree with NumPy under 20 seeds.")
