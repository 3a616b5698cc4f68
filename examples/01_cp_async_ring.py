"""Tutorial 1: hide the latency of memory with a ring of cp.async copies. Needs Ampere or later, or no GPU.

Each block adds up 128 columns of a matrix. While it reads one tile, the next three are on their way.
"""

import numpy as np

import nbkern
from nbkern import tile

ROWS, COLUMNS = 16, 128
X = tile.Tile(ROWS, COLUMNS, tile.float32)

# The block plan says what a block is made of. The library works out where in shared memory it all goes.
block = tile.Block(warps=4, ring=tile.CpAsyncPipeline(stages=4, x=X))
ring = block.ring


def fetch(x, row, column):
    """A plain function is inlined. All threads call this one, and each copies its share of the tile."""
    empty = ring.acquire(needed=row < x.shape[0])
    empty.x.load(x, row, column)  # what lies beyond the matrix arrives as zeros
    empty.commit()


# Annotations say how the kernel reaches each argument, and which it writes.
@nbkern.kernel(block)
def column_sums(x: tile.InputTiles(X), sums: tile.Output(tile.float32, ndim=1)):
    column, thread = tile.block_index() * COLUMNS, tile.thread_index()
    for step in range(ring.lookahead):
        fetch(x, step * ROWS, column)
    total = 0.0
    for row in range(0, x.shape[0], ROWS):
        stage = ring.wait()  # the oldest tile has landed
        for i in tile.unrolled(ROWS):
            total += stage.x[i, thread]
        stage.release()
        fetch(x, row + ring.lookahead * ROWS, column)
    sums[column + thread] = total  # a store beyond the array's end is dropped


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((150, 200), np.float32)
    sums = np.full(200, np.nan, np.float32)
    column_sums[2](x, sums)  # on 2 blocks. The arrays may be NumPy's, PyTorch's, CuPy's or Numba's
    np.testing.assert_allclose(sums, x.sum(0, np.float64), atol=1e-4)
    print("The sums agree with NumPy.")
    print(nbkern.explain(column_sums[2], x, sums))
