"""A kernel that is in no tutorial: each point's squared distance to the nearest of some centres."""

import inspect
import math

import numpy as np
import pytest
from support.arrays import Guarded, place_of

import nbkern
from nbkern import tile


def nearest_kernel():
    points_tile, centres_tile = tile.Tile(128, 64, tile.bfloat16), tile.Tile(64, 64, tile.bfloat16)
    mma = tile.Wgmma(128, 64, warpgroups=2)
    block = tile.Block(
        consumer=tile.Role(warps=8),
        producer=tile.Role(warps=1),
        ring=tile.TmaPipeline(stages=3, read_by="consumer", points=points_tile, centres=centres_tile),
    )

    def distance(dot, i, j, point_norms, centre_norms):
        return point_norms[i] + centre_norms[j] - 2 * dot if j < centre_norms.shape[0] else math.inf

    @nbkern.kernel(block)
    def nearest(
        points: tile.InputTiles(points_tile),
        centres: tile.InputTiles(centres_tile),
        point_norms: tile.Input(tile.float32, ndim=1),
        centre_norms: tile.Input(tile.float32, ndim=1),
        out: tile.Output(tile.float32, ndim=1),
    ):
        row = tile.block_index() * 128
        if block.producer.is_leader:
            for column in range(0, centres.shape[0], 64):
                for k in range(0, points.shape[1], 64):
                    empty = block.ring.acquire()
                    empty.points.load(points, row, k)
                    empty.centres.load(centres, column, k)
                    empty.commit()
        if block.consumer.is_mine:
            least = mma.per_row(math.inf)
            for column in range(0, centres.shape[0], 64):
                dots = mma.start(block.ring)
                for _ in range(0, points.shape[1], 64):
                    stage = block.ring.wait()
                    dots = mma.issue(stage.points, stage.centres.T, dots, release=stage)
                distances = dots.wait().map_indexed(distance, row, column, point_norms, centre_norms)
                least = least.map(min, distances.row_min())
            out.store(least, row)

    return nearest


@pytest.mark.parametrize("sizes", [(200, 150, 72), pytest.param((20000, 1000, 256), marks=pytest.mark.gpu)])
def test_pairwise_distances_with_a_row_minimum(device, sizes):
    assert len(inspect.getsourcelines(nearest_kernel)[0]) < 60
    (m, n, k), rng = sizes, np.random.default_rng(0)
    given = [rng.standard_normal((count, k)).astype(tile.bfloat16.numpy) for count in (m, n)]
    points, centres = (it.astype(np.float64) for it in given)
    given += [np.square(it).sum(1).astype(np.float32) for it in (points, centres)]
    out = Guarded((m,), "float32", "stepped")
    nearest_kernel()[math.ceil(m / 128)](*(Guarded.holding(it).array for it in given), out.array)
    assert place_of(out.array) == device
    expected = np.square(points).sum(1)[:, None] + np.square(centres).sum(1) - 2 * points @ centres.T
    np.testing.assert_allclose(out.read(), expected.min(1), rtol=1e-5)
