"""Tutorial 3: a matrix product on the tensor cores, with a bias and a ReLU. Needs Ampere or later, or no GPU.

Tutorial 1's ring now carries two tiles. Four warps multiply them with ldmatrix and mma.sync, and hold the sums in a
fragment: a tile that is spread over their registers.
"""

import numpy as np

import nbkern
from nbkern import tile

M, N, K = 128, 128, 32  # of a tile
A, B = tile.Tile(M, K, tile.float16), tile.Tile(K, N, tile.float16)
mma = tile.WarpMma(M, N, tile.float16, warps_down=2, warps_across=2)
block = tile.Block(warps=4, blocks_per_sm=2, ring=tile.CpAsyncPipeline(stages=3, a=A, b=B))
ring = block.ring


def fetch(a, b, task, k):
    empty = ring.acquire(needed=k < a.shape[1])
    empty.a.load(a, task.row, k)
    empty.b.load(b, k, task.column)
    empty.commit()


def biased_relu(value, row, column, bias):
    return max(value + bias[column], 0.0)


@nbkern.kernel(block)
def dense_layer(
    a: tile.InputTiles(A),
    b: tile.InputTiles(B),
    bias: tile.Input(tile.float16, ndim=1),
    c: tile.Output(tile.float16),
    schedule: tile.Schedule(M, N),
):
    for task in schedule:  # the tiles of `c` that fall to this block
        ring.restart()
        for step in range(ring.lookahead):
            fetch(a, b, task, step * K)
        product = mma.start(ring)
        for k in range(0, a.shape[1], K):
            stage = ring.wait()
            product = mma.issue(stage.a, stage.b, product, release=stage)
            fetch(a, b, task, k + ring.lookahead * K)
        sums = product.wait()  # only now can they be read
        c.store(sums.map_indexed(biased_relu, task.row, task.column, bias), task.row, task.column)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape).astype(np.float16) for shape in ((150, 104), (104, 136), 136))
    c = np.full((150, 136), np.nan, np.float16)
    dense_layer(a, b, bias, c, c.shape)  # a schedule takes the shape to cover, and chooses the number of blocks
    np.testing.assert_allclose(c, np.maximum(a.astype(np.float64) @ b + bias, 0), rtol=1e-3, atol=1e-4)
    print("The layer agrees with NumPy.")
