"""Tutorial 5: call routines from your own PTX file. Needs Ampere or later, or no GPU.

Each warp finds the Hamming distance from a 1,024-bit query to one code. The routines are in hamming.ptx. Its text is
part of the kernel's cache key, so an edit there takes effect at the next run.
"""

from pathlib import Path

import numpy as np

import nbkern
from nbkern import tile

WARPS = 8
hamming = tile.load_ptx(Path(__file__).with_name("hamming.ptx"))


@nbkern.kernel(tile.Block(warps=WARPS))
def distances(codes: tile.Input(tile.uint32), query: tile.Input(tile.uint32, ndim=1), out: tile.Output(tile.int32, 1)):
    code, lane = tile.block_index() * WARPS + tile.warp_index(), tile.lane_index()
    total = hamming.over_warp(hamming.distance(codes[code, lane], query[lane]), operation="add")
    if lane == 0:
        out[code] = total


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    codes, query = rng.integers(2**32, size=(100, 32), dtype=np.uint32), rng.integers(2**32, size=32, dtype=np.uint32)
    out = np.full(100, -1, np.int32)
    distances[13](codes, query, out)
    np.testing.assert_array_equal(out, np.bitwise_count(codes ^ query).sum(1))
    print("The distances agree with NumPy. The kernel's PTX holds:")
    print(*(line for line in nbkern.explain(distances[13], codes, query, out).ptx.splitlines() if "redux" in line))
