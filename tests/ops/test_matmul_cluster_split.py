"""Split K within a cluster: one launch, with no scratch."""

from dataclasses import replace

import numpy as np
import pytest
from support.cards import assert_clean, assert_compiles_cleanly
from support.checking import aligned, bfloat16, check_product, check_shape, kernels_of, random_array
from support.fusion import (
    Way,
    assert_same_bits,
    check,
    gated_call,
    gemm_call,
    layernorm_call,
    linear_call,
    softmax_call,
    ways,
)
from support.fusion_functions import prologue_call, relu_call, statistics_call
from support.marks import full
from support.scaled import BLOCKS, check_grouped, check_scaled, draw_grouped, draw_indices, draw_scaled, e4m3, e5m2

import nbkern
from nbkern import GemmConfig
from nbkern.launch.cache import get_image
from nbkern.ops.gemm.choice import candidates, choose
from nbkern.ops.gemm.problem import Problem
from nbkern.plan import dtypes
from nbkern.plan.card import H100, Gpcs
from nbkern.plan.image import KernelSpec
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.view import View

SCHEDULE = "cluster_split_k"


def split(rows, columns, splits, **fields):
    return GemmConfig(**{"tile": (rows, columns), "schedule": SCHEDULE, "splits": splits, "swap": False} | fields)


def assert_one_launch(report, splits):
    assert kernels_of(report) == ["gemm_sm90"]
    assert (report.config.schedule, report.config.splits, report.launches[0].cluster) == (SCHEDULE, splits, splits)


def dense(m, n, k):
    shapes = (m, k), (k, n), (m, n)
    return Problem.dense(*(View(Pointer(at), Layout.contiguous(it, dtypes.bfloat16)) for at, it in enumerate(shapes)))


@pytest.mark.parametrize("splits", [3, *map(full, (2, 4, 5, 6, 7, 8))])
def test_any_cluster_gives_the_same_bits_each_time(device, splits):
    results = []
    for seed in range(2):
        with nbkern.options(seed=seed, sms=8):
            report, got = check_shape(device, (130, 104, 700), batch=(2,), config=split(128, 96, splits))
        assert_one_launch(report, splits)
        results.append(got)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("depth", [8, 72, 136, 200], ids="{} terms".format)
def test_there_may_be_fewer_steps_than_blocks(device, depth):
    report, _ = check_shape(device, (100, 88, depth), config=split(128, 96, 3))
    assert_one_launch(report, 3)


TILES = {
    "largest": split(128, 256, 2),
    "two strips": split(256, 96, 4),
    "swapped and wide": split(128, 160, 3, swap=True),
    "narrow": split(64, 32, 4),
    "one stage": split(64, 16, 2, stages=1),
}


@pytest.mark.parametrize("name", [full(name) for name in TILES])
@pytest.mark.parametrize("major", ["row", "column"])
def test_tiles_and_layouts(device, name, major):
    report, _ = check_shape(device, (168, 264, 600), bfloat16, majors=(major, major), config=TILES[name])
    assert_one_launch(report, TILES[name].splits)


@pytest.mark.parametrize("rows", [1, 5, 21])
def test_few_rows_are_swapped(device, rows):
    config = split(64, 16, 4, swap=True)
    report, _ = check_shape(device, (rows, 136, 1100), majors=("row", "column"), config=config)
    assert_one_launch(report, 4)


@pytest.mark.parametrize("swap", [False, full(True)])
@pytest.mark.parametrize(
    ("columns", "layout", "result"),
    [
        (67, "padded", np.float16),
        full(72, "transposed", np.float16),
        full(72, "stepped", np.float16),
        full(72, "padded", np.float32),
    ],
)
def test_any_result_is_written_in_place(device, swap, columns, layout, result):
    rng = np.random.default_rng(0)
    a, b = (random_array(rng, shape, np.float16) for shape in ((72, 300), (300, columns)))
    layouts = *(aligned(x.shape, x.dtype, "row") for x in (a, b)), layout
    report, _ = check_product(device, a, b, result=result, layouts=layouts, config=split(64, 64, 2, swap=swap))
    assert_one_launch(report, 2)


@pytest.mark.full
@pytest.mark.parametrize("result", [np.int32, np.int8])
def test_integers(device, result):
    config = split(64, 64, 3)
    report, _ = check_shape(device, (70, 80, 700), np.int8, majors=("row", "column"), result=result, config=config)
    assert_one_launch(report, 3)


@pytest.mark.full
def test_tf32_repairs_each_blocks_share(device):
    rng = np.random.default_rng(0)
    a, b = (random_array(rng, shape, np.float32) for shape in ((70, 200), (200, 72)))
    a[3, 150], b[150] = np.finfo(np.float32).max, b[150] / 64  # which rounds to infinity in TF32
    layouts = "padded", aligned(b.shape, b.dtype, "column"), "padded"
    report, got = check_product(device, a, b, layouts=layouts, tf32=True, config=split(64, 64, 3))
    assert_one_launch(report, 3)
    assert np.isfinite(got).all()


@pytest.mark.full
@pytest.mark.parametrize("scales", [BLOCKS, ("rows", "columns")], ids=["blocks", "lines"])
@pytest.mark.parametrize("config", [split(128, 128, 4), split(64, 32, 3, swap=True)], ids=["wide", "swapped"])
def test_fp8(device, scales, config):
    for depth in (700, 200):
        a, b = draw_scaled((140, 136, depth), (e4m3, e5m2), scales)
        report, _ = check_scaled(device, a, b, config=config, bias=np.linspace(-9, 9, 136, dtype=np.float32))
        assert (report.config.schedule, report.launches[-1].cluster) == (SCHEDULE, config.splits)


WIDE = Way("wide", "sm90", split(128, 256, 3), bfloat16, (142, 264, 300))
SWAPPED = Way("swapped", "sm90", split(64, 16, 2, swap=True), sizes=(22, 136, 304))


@ways([SWAPPED, WIDE], always=(SWAPPED,))
@pytest.mark.parametrize("make", [relu_call, full(linear_call), full(gemm_call), full(prologue_call)])
def test_functions_run_in_the_one_launch(device, way, make):
    report, _ = check(device, way, make(way.sizes, way.dtype))
    assert_one_launch(report, way.config.splits)


@pytest.mark.full
@pytest.mark.parametrize("make", [statistics_call, gated_call, softmax_call, layernorm_call])
def test_reductions_and_dual_products_take_passes_of_their_own(device, make):
    way = Way("plain", "sm90", split(64, 64, 2), sizes=(70, 72, 200))
    report, _ = check(device, way, make(way.sizes))
    assert {it.cluster for it in report.launches if it.kernel == "gemm_sm90"} == {2}


@pytest.mark.full
def test_an_epilogue_gives_the_same_bits_each_time(device):
    assert_same_bits(device, SWAPPED, relu_call(SWAPPED.sizes))


REFUSALS = {
    "ping-pong": (split(64, 64, 2, ping_pong=True), "has no ping-pong"),
    "shared loads": (split(64, 64, 2, cluster=(2, 1)), "shares no loads"),
    "stages": (split(128, 256, 2, stages=2), "need 3 stages"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_it_cannot_hold_is_refused(name):
    config, message = REFUSALS[name]
    with pytest.raises(ValueError, match=message):
        choose(dense(512, 512, 512), dtypes.bfloat16, "sm90", H100, config)


def test_it_needs_hopper_and_room_for_a_cluster():
    with pytest.raises(ValueError, match="only the sm90 path"):
        choose(dense(512, 512, 512), dtypes.bfloat16, "sm80", H100, GemmConfig(schedule=SCHEDULE))
    with pytest.raises(ValueError, match="no room for a cluster of 8"):
        choose(dense(512, 512, 512), dtypes.bfloat16, "sm90", replace(H100, clusters=Gpcs((6, 6))), split(64, 64, 8))


@pytest.mark.parametrize("splits", [1, 9])
def test_a_cluster_has_two_to_eight_blocks(splits):
    with pytest.raises(ValueError, match="2 to 8 blocks"):
        split(64, 64, splits)


def test_a_grouped_product_with_few_tiles_chooses_it(device):
    with nbkern.options(sms=32):
        report, _ = check_grouped(device, *draw_grouped(20, 3, 16, 4096), [7, 0, 11])
    assert_one_launch(report, 4)


@pytest.mark.parametrize("is_indexed", [False, full(True)])
@pytest.mark.parametrize("result", ["padded", full("transposed"), full("stepped")])
def test_groups_may_need_every_cluster_or_none(device, is_indexed, result):
    indices = draw_indices(132, 132) if is_indexed else {}
    operands, keywords = draw_grouped(132, 4, 72, 330), {"layouts": ("row", "column", result), **indices}
    for sizes in ([65, 1, 65, 1], [0, 130, 0, 0], [0, 0, 0, 0]):
        report, _ = check_grouped(device, *operands, sizes, config=split(64, 64, 2, swap=None), **keywords)
        assert_one_launch(report, 2)
        assert report.launches[0].blocks == 6 * 2 * 2


@pytest.mark.full
@pytest.mark.parametrize("scales", [("rows", "columns"), BLOCKS], ids=str)
def test_groups_with_scales_and_a_bias(device, scales):
    operands, bias = draw_grouped(40, 3, 64, 1024, (e4m3, e4m3), scales), np.ones((3, 64), np.float32)
    report, _ = check_grouped(device, *operands, [7, 20, 11], bias=bias, config=split(64, 64, 4, swap=None))
    assert report.config.schedule == SCHEDULE


def test_it_is_not_chosen_unasked():
    given = dense(160, 4896, 3920), dtypes.bfloat16, "sm90", H100
    best = candidates(*given, GemmConfig(schedule=SCHEDULE))[0]
    assert best.schedule == SCHEDULE
    assert best.division.workers <= best.room == H100.resident_clusters(best.kernel.cluster, 1)
    assert choose(*given, best.config).kernel == best.kernel
    chosen = choose(*given, GemmConfig())
    assert chosen.schedule != SCHEDULE
    assert not any(getattr(spec.settings[0], "cluster_splits", 1) > 1 for spec in chosen.siblings())


@pytest.mark.full
@pytest.mark.parametrize("swap", [False, True])
def test_the_largest_slice_compiles_cleanly_with_an_epilogue(swap):
    assert_compiles_cleanly(H100, lambda: linear_call((512, 512, 512)).run(config=split(128, 256, 2, swap=swap)))


@pytest.mark.full
@pytest.mark.parametrize(("splits", "swap"), [(2, False), (3, True)])
def test_each_tile_compiles_cleanly(splits, swap):
    config = GemmConfig(schedule=SCHEDULE, splits=splits, swap=swap)
    for choice in candidates(dense(512, 512, 512), dtypes.bfloat16, "sm90", H100, config, np.inf):
        assert_clean(get_image(KernelSpec("nbkern.kernels.gemm.sm90:build", (choice.kernel,)), H100.target), H100)
