"""`tile.InputImages`, through both kinds of pipeline."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import random_array
from support.conv import Layer
from support.marks import full

import nbkern
from nbkern import tile

T = tile.Tile(64, 32, tile.float16)
mma = tile.WarpMma(64, 32, tile.float16, 4, 1)
EYE = tile.Tile(32, 32, tile.float16)


def unfolding(pipeline, **declared):
    """A kernel that stores the matrix, a tile for each block, as its product with the identity."""
    block, is_tma = tile.Block(warps=4, ring=pipeline(stages=1, a=T, eye=EYE)), pipeline is tile.TmaPipeline

    @nbkern.kernel(block)
    def unfold(x: tile.InputImages(T, **declared), eye: tile.InputTiles(EYE), matrix: tile.Output(tile.float16)):
        across = (x.shape[1] + 31) // 32
        row, column = tile.block_index() // across * 64, tile.block_index() % across * 32
        if not is_tma or tile.thread_index() == 0:
            empty = block.ring.acquire()
            empty.a.load(x, row, column)
            empty.eye.load(eye, 0, 0)
            empty.commit()
        stage = block.ring.wait()
        matrix.store(mma.issue(stage.a, stage.eye).wait(), row, column)

    return unfold


@pytest.mark.parametrize(
    ("pipeline", "layer", "layout"),
    [
        (tile.TmaPipeline, Layer(3, 64, 0, (9, 8), (2, 3), 2, 2, 2), "padded"),
        (tile.CpAsyncPipeline, Layer(3, 24, 0, (9, 8), (2, 3), 2, 2, 2), "reversed"),
        full(tile.TmaPipeline, Layer(2, 32, 0, (70,), (4,), 3, 5), "fortran"),
        full(tile.CpAsyncPipeline, Layer(2, 8, 0, (3, 12, 4), (1, 2, 3), 9, 20), "padded"),
    ],
)
def test_the_tiles_are_those_of_im2col(device, pipeline, layer, layout):
    terms = layer.channels * int(np.prod(layer.taps))
    layer = Layer(**vars(layer) | {"filters": terms})
    x = random_array(np.random.default_rng(0), layer.shapes[0], np.float16)
    picks = np.moveaxis(np.eye(terms).reshape(terms, *layer.taps, -1), -1, 1)
    expected = np.moveaxis(layer.forward(x, picks), 1, -1).reshape(-1, terms)
    out, blocks = Guarded(expected.shape, np.float16), -(-len(expected) // 64) * -(-terms // 32)
    kernel = unfolding(pipeline, taps=layer.taps, stride=layer.stride, padding=layer.padding, dilation=layer.dilation)
    kernel[blocks](Guarded.holding(np.moveaxis(x, 1, -1), layout).array, np.eye(32, dtype=np.float16), out.array)
    np.testing.assert_array_equal(out.read(), expected)


@pytest.mark.parametrize(
    ("shape", "declared", "words"),
    [
        ((1, 4, 4, 24), {}, "loads 32 at a time"),
        ((1, 1, 9, 32), {}, "smaller than its taps"),
        ((1, 9, 9, 32), {"stride": 9}, "TMA's limits"),
    ],
)
def test_images_that_the_kernel_cannot_load(device, shape, declared, words):
    eye = np.eye(32, dtype=np.float16)
    with pytest.raises(ValueError, match=words):
        unfolding(tile.TmaPipeline, taps=(2, 2), **declared)[1](np.zeros(shape, np.float16), eye, eye.copy())


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((tile.Tile(64, 32, tile.float16, "column"), (3,)), {}, "row-major"),
        ((T, 3), {}, "taps is 3"),
        ((T, (3, 0)), {}, "taps is 0"),
        ((T, (3,)), {"padding": -1}, "padding is -1"),
    ],
)
def test_bad_declarations(arguments, keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tile.InputImages(*arguments, **keywords)
