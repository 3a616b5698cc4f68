"""Tutorial 4: a Hopper GEMM of the kind that cuBLAS runs. Needs Hopper, or no GPU.

Warps take roles. One producer thread does nothing but feed the ring by TMA, and gives its warpgroup's registers to two
consumer warpgroups, which do nothing but wgmma. Blocks are persistent, so the next tile's operands arrive while this
one is stored. They come in clusters of two, which need the same tile of `b`: each loads half of it for both.
"""

import numpy as np

import nbkern
from nbkern import tile

M, N, K = 128, 256, 64  # of a tile
A, B = tile.Tile(M, K, tile.float16), tile.Tile(K, N, tile.float16)
mma = tile.Wgmma(M, N, warpgroups=2)
block = tile.Block(
    consumer=tile.Role(warps=8, registers=232),
    producer=tile.Role(warps=4, registers=40),
    ring=tile.TmaPipeline(stages=4, read_by="consumer", multicast=True, a=A, b=B),
    writer=tile.Writer(mma, tile.float16),
    cluster=2,
)


@nbkern.kernel(block)
def matmul(
    a: tile.InputTiles(A),
    b: tile.InputTiles(B, multicast=True),
    c: tile.OutputTiles(block.writer),
    schedule: tile.Schedule(M, N),
):
    if block.producer.is_mine:
        block.producer.enter()
        if block.producer.is_leader:
            for task in schedule:
                for k in range(0, a.shape[1], K):
                    empty = block.ring.acquire()
                    empty.a.load(a, task.row, k)
                    empty.b.load(b, k, task.column)
                    empty.commit()
    else:
        block.consumer.enter()
        for task in schedule:
            product = mma.start(block.ring)
            for _ in range(0, a.shape[1], K):
                stage = block.ring.wait()
                product = mma.issue(stage.a, stage.b, product, release=stage)  # released once the product is done
            c.store(product.wait(), task.row, task.column)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((300, 328), (328, 264)))
    c = np.full((300, 264), np.nan, np.float16)
    matmul(a, b, c, c.shape)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)
    print("The product agrees with NumPy.")
    print(nbkern.explain(matmul, a, b, c, c.shape))
