"""A kernel that is in no tutorial: each point's nearest centroid, and its squared distance from it."""

import inspect
import math

import numpy as np
import pytest
from support.arrays import Guarded, place_of

import nbkern
from nbkern import tile


def assignment_kernel():
    points_tile, centroids_tile = tile.Tile(128, 64, tile.bfloat16), tile.Tile(64, 64, tile.bfloat16)
    mma = tile.Wgmma(128, 64, warpgroups=2)
    block = tile.Block(
        consumer=tile.Role(warps=8),
        producer=tile.Role(warps=1),
        ring=tile.TmaPipeline(stages=3, read_by="consumer", points=points_tile, centroids=centroids_tile),
    )

    def distance(dot, i, j, point_norms, centroid_norms):
        return point_norms[i] + centroid_norms[j] - 2 * dot if j < centroid_norms.shape[0] else math.inf

    def index_if_least(value, i, j, least):
        return j if value == least else math.inf

    def nearer_index(new, old, new_index, old_index):
        return new_index if new < old else old_index

    @nbkern.kernel(block)
    def assign(
        points: tile.InputTiles(points_tile),
        centroids: tile.InputTiles(centroids_tile),
        point_norms: tile.Input(tile.float32, ndim=1),
        centroid_norms: tile.Input(tile.float32, ndim=1),
        distances: tile.Output(tile.float32, ndim=1),
        labels: tile.Output(tile.int32, ndim=1),
    ):
        row = tile.block_index() * 128
        if block.producer.is_leader:
            for column in range(0, centroids.shape[0], 64):
                for k in range(0, points.shape[1], 64):
                    empty = block.ring.acquire()
                    empty.points.load(points, row, k)
                    empty.centroids.load(centroids, column, k)
                    empty.commit()
        if block.consumer.is_mine:
            best, label = mma.per_row(math.inf), mma.per_row(0)
            for column in range(0, centroids.shape[0], 64):
                dots = mma.start(block.ring)
                for _ in range(0, points.shape[1], 64):
                    stage = block.ring.wait()
                    dots = mma.issue(stage.points, stage.centroids.T, dots, release=stage)
                squares = dots.wait().map_indexed(distance, row, column, point_norms, centroid_norms)
                least = squares.row_min()
                index = squares.map_indexed(index_if_least, row, column, least).row_min()
                best, label = best.map(min, least), least.map(nearer_index, best, index, label)
            distances.store(best, row)
            labels.store(label, row)

    return assign


def test_it_takes_under_60_lines():
    assert len(inspect.getsourcelines(assignment_kernel)[0]) < 60


@pytest.mark.parametrize(
    "sizes",
    [
        (200, 150, 72),
        pytest.param((1, 1, 1), marks=pytest.mark.full),
        pytest.param((129, 65, 3), marks=pytest.mark.full),
        pytest.param((20000, 1000, 256), marks=pytest.mark.gpu),
    ],
)
def test_each_point_gets_its_nearest_centroid(device, sizes):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    # Small integers make every distance exact, and some of them equal: the first centroid must then win.
    points, centroids = (rng.integers(-2, 3, (count, k)).astype(np.float64) for count in (m, n))
    point_norms, centroid_norms = np.square(points).sum(1), np.square(centroids).sum(1)
    given = [it.astype(tile.bfloat16.numpy) for it in (points, centroids)]
    given += [it.astype(np.float32) for it in (point_norms, centroid_norms)]
    distances, labels = Guarded((m,), "float32", "stepped"), Guarded((m,), "int32")
    assignment_kernel()[math.ceil(m / 128)](*(Guarded.holding(it).array for it in given), distances.array, labels.array)
    assert place_of(labels.array) == device
    expected = point_norms[:, None] + centroid_norms - 2 * points @ centroids.T
    np.testing.assert_array_equal(distances.read(), expected.min(1))
    np.testing.assert_array_equal(labels.read(), expected.argmin(1))
