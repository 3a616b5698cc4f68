"""Tutorial 7: causal attention in one kernel, whose scores never leave the registers. Needs Hopper, or no GPU.

A block takes 64 queries of one head. For each tile of keys it multiplies, updates a running softmax, and feeds the
weights straight back to the tensor cores. `nbkern.attention` adds overlap and tuning to the same steps.
"""

import math

import numpy as np

import nbkern
from nbkern import tile

ROWS, DIM = 64, 64
T = tile.Tile(ROWS, DIM, tile.float16)  # of queries, keys or values
qk, pv = tile.Wgmma(ROWS, ROWS, warpgroups=1), tile.Wgmma(ROWS, DIM, warpgroups=1)
block = tile.Block(
    consumer=tile.Role(warps=4),
    producer=tile.Role(warps=1),
    queries=tile.TmaPipeline(stages=1, read_by="consumer", q=T),
    ring=tile.TmaPipeline(stages=2, read_by="consumer", k=T, v=T),
    blocks_per_sm=2,
)
Heads = tile.InputTiles(T, ndim=3)  # (heads, length, DIM)


def causal(score, query, key):
    return score if key <= query else -math.inf


@nbkern.kernel(block)
def attention(q: Heads, k: Heads, v: Heads, out: tile.Output(tile.float16, ndim=3), scale: tile.float32):
    head, first_query = tile.block_index() % q.shape[0], tile.block_index() // q.shape[0] * ROWS
    if block.producer.is_leader:
        empty_q = block.queries.acquire()
        empty_q.q.load(q, head, first_query, 0)
        empty_q.commit()
        for first_key in range(0, first_query + 1, ROWS):
            empty = block.ring.acquire()
            empty.k.load(k, head, first_key, 0)
            empty.v.load(v, head, first_key, 0)
            empty.commit()
    if block.consumer.is_mine:
        queries = block.queries.wait().q
        sums, top, total = pv.zeros(), qk.per_row(-math.inf), qk.per_row(0.0)
        for first_key in range(0, first_query + 1, ROWS):
            stage = block.ring.wait()
            scores = (qk.issue(queries, stage.k.T).wait() * scale).map_indexed(causal, first_query, first_key)
            new_top = top.map(max, scores.row_max())
            weights, decay = (scores - new_top).map(math.exp), (top - new_top).map(math.exp)
            top, total = new_top, total * decay + weights.row_sum()
            sums = pv.issue(weights.to(tile.float16), stage.v, sums * decay, release=stage).wait()
        out.store(sums / total, head, first_query, 0)


if __name__ == "__main__":
    heads, length = 2, 150
    q, k, v = np.random.default_rng(0).standard_normal((3, heads, length, DIM)).astype(np.float16)
    out = np.full_like(q, np.nan)
    attention[heads * math.ceil(length / ROWS)](q, k, v, out, DIM**-0.5)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.mT * DIM**-0.5))
    np.testing.assert_allclose(out, weights @ v / weights.sum(-1, keepdims=True), atol=2e-3)
    print("The attention agrees with NumPy.")
