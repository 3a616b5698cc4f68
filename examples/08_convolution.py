"""Tutorial 8: a convolution is tutorial 4's GEMM with another `a`. Needs Hopper, or no GPU.

Lay each pixel's 3 x 3 neighbours out in a row, and a convolution is the product of those rows with the filters. That
matrix is nine times the images' size, so it is never stored: TMA's im2col mode gathers each tile from the images, and
fills in the padding. Only the declaration of `x` says so. The loops see a matrix.
"""

import numpy as np

import nbkern
from nbkern import tile

M, N, K = 128, 128, 64  # pixels, filters, and channels of one tap
A, B = tile.Tile(M, K, tile.float16), tile.Tile(K, N, tile.float16, "column")
mma = tile.Wgmma(M, N, warpgroups=2)
block = tile.Block(
    consumer=tile.Role(warps=8),
    producer=tile.Role(warps=1),
    ring=tile.TmaPipeline(stages=5, read_by="consumer", a=A, b=B),
    writer=tile.Writer(mma, tile.float16),
)


@nbkern.kernel(block)
def convolve(
    x: tile.InputImages(A, taps=(3, 3), padding=1),
    filters: tile.InputTiles(B),
    y: tile.OutputTiles(block.writer),
    schedule: tile.Schedule(M, N),
):
    terms = x.shape[1]  # taps times channels
    if block.producer.is_mine:
        if block.producer.is_leader:
            for task in schedule:
                for k in range(0, terms, K):
                    empty = block.ring.acquire()
                    empty.a.load(x, task.row, k)
                    empty.b.load(filters, k, task.column)
                    empty.commit()
    else:
        for task in schedule:
            product = mma.start(block.ring)
            for _ in range(0, terms, K):
                stage = block.ring.wait()
                product = mma.issue(stage.a, stage.b, product, release=stage)
            y.store(product.wait(), task.row, task.column)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 14, 11, 64)).astype(np.float16)  # images, height, width, channels
    weight = rng.standard_normal((96, 3, 3, 64)).astype(np.float16)  # filters, taps, channels
    y = np.full((2 * 14 * 11, 96), np.nan, np.float16)  # a row for each pixel
    convolve(x, weight.reshape(96, -1).T, y, y.shape)

    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    neighbours = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcrs,krsc->nhwk", neighbours, weight)
    np.testing.assert_allclose(y.reshape(expected.shape), expected, rtol=1e-3, atol=1e-3)
    print("The convolution agrees with NumPy.")
