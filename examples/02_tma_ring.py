"""Tutorial 2: the same ring with TMA and mbarriers. Needs Hopper or later, or no GPU.

One thread now asks for a whole tile, and the copy engine works out the addresses. Each stage has two mbarriers: `full`
counts the bytes that land, and `empty` the warps that have finished reading. The block never meets at a barrier.
"""

import numpy as np

import nbkern
from nbkern import tile

ROWS, COLUMNS, STAGES = 16, 128, 4
X = tile.Tile(ROWS, COLUMNS, tile.float32)
block = tile.Block(warps=4, ring=tile.TmaPipeline(stages=STAGES, x=X))
ring = block.ring


@tile.device_function  # so that its `if` runs on the GPU
def fetch(x, row, column):
    if tile.thread_index() == 0 and row < x.shape[0]:
        empty = ring.acquire()  # waits on the `empty` barrier, until every warp has released the stage
        empty.x.load(x, row, column)
        empty.commit()  # tells the `full` barrier how many bytes to expect


@nbkern.kernel(block)
def column_sums(x: tile.InputTiles(X), sums: tile.Output(tile.float32, ndim=1)):
    column, thread = tile.block_index() * COLUMNS, tile.thread_index()
    for step in range(STAGES):
        fetch(x, step * ROWS, column)
    total = 0.0
    for row in range(0, x.shape[0], ROWS):
        stage = ring.wait()  # waits on the `full` barrier. The ring keeps track of slots and phases
        for i in tile.unrolled(ROWS):
            total += stage.x[i, thread]
        stage.release()
        fetch(x, row + STAGES * ROWS, column)
    sums[column + thread] = total


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((150, 200), np.float32)
    for matrix in (x, x[:, 1:]):  # TMA cannot take rows of 199 floats, so the second is repacked first
        sums = np.full(matrix.shape[1], np.nan, np.float32)
        column_sums[2](matrix, sums)
        np.testing.assert_allclose(sums, matrix.sum(0, np.float64), atol=1e-4)
    print("The sums agree with NumPy.")
    print(nbkern.explain(column_sums[2], matrix, sums))
