"""TMA must not refill a stage while a warp's loads from it are still on their way."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.checking import assert_product, random_array

import nbkern
from nbkern import tile
from nbkern.emulator import Fault, Module

CONFIG = nbkern.GemmConfig(tile=(64, 64, 64), cluster=(1, 1), schedule="tiles", ping_pong=True, swap=False)
T = tile.Tile(64, 64, tile.float16)
STEPS = 4
mma = tile.Wgmma(64, 64, warpgroups=1)
ring = tile.TmaPipeline(stages=2, read_by="consumer", a=T, b=T)
block = tile.Block(consumer=tile.Role(warps=4), producer=tile.Role(warps=1), ring=ring)


@nbkern.kernel(block)
def product_and_corners(
    a: tile.InputTiles(T), b: tile.InputTiles(T), c: tile.Output(tile.float32), sums: tile.Output(tile.float32, ndim=1)
):
    if block.producer.is_mine:
        if block.producer.is_leader:
            for step in range(STEPS):
                empty = block.ring.acquire()
                empty.a.load(a, 0, 64 * step)
                empty.b.load(b, 64 * step, 0)
                empty.commit()
    else:
        product, total = mma.start(block.ring), 0.0
        for _ in range(STEPS):
            stage = block.ring.wait()
            total += stage.a[0, 0]
            product = mma.issue(stage.a, stage.b, product, release=stage)
        c.store(product.wait(), 0, 0)
        sums[tile.thread_index()] = total


def test_a_stage_that_is_indexed_and_released_by_its_product(device):
    rng = np.random.default_rng(0)
    a, b = (random_array(rng, shape, np.float16) for shape in ((64, 64 * STEPS), (64 * STEPS, 64)))
    c, sums = np.full((64, 64), np.nan, np.float32), np.full(128, np.nan, np.float32)
    product_and_corners[1](a, b, c, sums)
    assert_product(c, a, b)
    np.testing.assert_allclose(sums, a[0, ::64].astype(np.float64).sum(), atol=1e-5)


def layer(rows):
    """Small integers, so that the result is exact."""
    rng = np.random.default_rng(0)
    x, weight, bias, residual = (rng.integers(-2, 3, shape) for shape in ((rows, 224), (56, 224), 56, (rows, 56)))
    expected = (x.astype(np.float64) @ weight.T + bias + residual).astype(bfloat16)
    return [it.astype(bfloat16) for it in (x, weight, bias, residual)], expected


def test_a_residual_s_stage_is_fenced(monkeypatch):
    (*arrays, residual), expected = layer(64 * 6)
    keywords, launch = {"residual": residual, "config": CONFIG}, Module.launch
    with nbkern.options(device="emulator", sms=1):
        np.testing.assert_array_equal(nbkern.linear(*arrays, **keywords), expected)
        ptx = nbkern.explain(nbkern.linear, *arrays, **keywords).ptx
        bare = re.sub(r"fence\.proxy[^;]*;", "", ptx, count=1)

        def launch_the_bare(module, *args, **kwargs):
            launch(Module(bare, module.names, module._program.cluster_size), *args, **kwargs)

        monkeypatch.setattr(Module, "launch", launch_the_bare)
        with pytest.raises(Fault, match="between it and an ordinary read"):
            nbkern.linear(*arrays, **keywords)


@pytest.mark.gpu
def test_a_residual_beside_a_product_that_waits_on_memory(device):
    """The race is rare, and needs narrow tiles whose producer is always waiting for the residual's stage."""
    arrays, expected = layer(68_839)
    x, weight, bias, residual, expected = map(nbkern.to_device, (*arrays, expected))
    wrong = sum((nbkern.linear(x, weight, bias, residual=residual) != expected).sum() for _ in range(5000))
    assert wrong.item() == 0
