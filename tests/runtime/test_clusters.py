"""Persistent grids hold no more clusters than are resident at once."""

from dataclasses import replace

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support.checking import check_shape

import nbkern
from nbkern import GemmConfig, tile
from nbkern.launch.cache import get_image
from nbkern.ops.gemm.planner import ProductKeywords, plan_matmul
from nbkern.plan.card import H100
from nbkern.plan.dtypes import float16
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.runtime.devices import open_gpu
from nbkern.runtime.driver import check
from nbkern.runtime.gpu_launcher import cluster_attribute


def plan(card, sizes=(8192, 8192, 8192), **config):
    m, n, k = sizes
    operands = Layout.contiguous((m, k), float16), Layout.contiguous((k, n), float16)
    return plan_matmul(
        Request(operands, None, False, card, "auto", ProductKeywords(None, False, GemmConfig(**config)), ("a", "b"))
    )


@pytest.mark.parametrize("schedule", [None, "tiles", "stream_k", "split_k"])
@pytest.mark.parametrize(
    ("cluster", "sms", "blocks"), [((2, 1), 132, 132), ((2, 2), 132, 120), ((4, 2), 132, 120), ((2, 2), 50, 48)]
)
def test_a_products_grid(cluster, sms, blocks, schedule):
    program = plan(replace(H100, sms=sms), tile=(128, 256), cluster=cluster, schedule=schedule)
    assert program.launches[0].blocks == blocks


@pytest.mark.parametrize("sizes", [(8192, 8192, 8192), (2048, 2048, 8192), (256, 512, 65536)], ids=str)
def test_work_is_divided_as_on_a_card_without_the_sms_that_no_cluster_can_use(sizes):
    whole, cut = (plan(card, sizes, tile=(128, 256), cluster=(2, 2)) for card in (H100, replace(H100, sms=120)))
    assert whole.launches == cut.launches


def test_the_card_is_not_asked_for_a_plain_product():
    class Unasked:
        def count(self, blocks, per_sm):
            pytest.fail("the first call of a process would have to wait for the driver")

    assert plan(replace(H100, clusters=Unasked())).launches == plan(H100).launches


@nbkern.kernel(tile.Block(warps=1, cluster=4))
def mark_tiles(out: tile.Output(tile.int32, 2), schedule: tile.Schedule(1, 1)):
    for task in schedule:
        out[task.row, task.column] = 1


def test_a_users_kernel():
    out = np.zeros((64, 64), np.int32)
    with nbkern.options(device="emulator", card="H100"):
        assert nbkern.explain(mark_tiles, out, out.shape).launches[0].blocks == 120


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(2, 1), (2, 2), (4, 2)], ids=str)
@pytest.mark.parametrize("config", [{"tile": (128, 256)}, {"tile": (64, 32), "stages": 4}], ids=["1 per SM", "2"])
def test_the_grid_is_what_the_driver_says_of_the_kernel_itself(device, cluster, config):
    gpu = open_gpu()
    if gpu.card.capability != (9, 0):
        pytest.skip("only the sm90 path has clusters")
    launch = plan(gpu.card, cluster=cluster, swap=False, schedule="tiles", **config).launches[0]
    image, asked = get_image(launch.kernel, gpu.card.target, False), cu.CUlaunchConfig()
    asked.gridDimX, asked.gridDimY, asked.gridDimZ = launch.blocks, 1, 1
    asked.blockDimX, asked.blockDimY, asked.blockDimZ = image.threads, 1, 1
    asked.sharedMemBytes, asked.attrs, asked.numAttrs = image.shared_bytes, [cluster_attribute(launch.cluster)], 1
    with gpu.current():
        assert launch.blocks == launch.cluster * check(cu.cuOccupancyMaxActiveClusters(gpu.function(image), asked))


@pytest.mark.gpu
def test_a_product_in_clusters_of_four(device):
    if open_gpu().card.capability != (9, 0):
        pytest.skip("only the sm90 path has clusters")
    config = GemmConfig(tile=(128, 256), cluster=(2, 2), schedule="stream_k")
    check_shape(device, (2048, 2560, 640), path="sm90", config=config)
