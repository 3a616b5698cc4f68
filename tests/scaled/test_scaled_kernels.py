"""Each way of scaling on each path, at sizes where on four SMs a block takes several tiles."""

import itertools

import numpy as np
import pytest
from support.checking import PATHS, check_shape, kernels_of
from support.scaled import BLOCKS, FP8_SLACK, Operand, check_scaled, draw_scaled, e4m3, e5m2

import nbkern
from nbkern import GemmConfig

full = pytest.mark.full


def whole_tiles(*tile, **fields):
    return GemmConfig(**{"tile": tile, "schedule": "tiles", "swap": False, "cluster": (1, 1)} | fields)


@pytest.mark.parametrize("scales", [("rows", "columns"), BLOCKS], ids=["lines", "blocks"])
def test_the_widest_tile_is_promoted_in_halves(device, scales):
    config = whole_tiles(128, 256, cluster=(2, 1))
    report, _ = check_scaled(device, *draw_scaled((520, 520, 700), scales=scales), path="sm90", config=config)
    assert kernels_of(report) == ["gemm_sm90"]


HOPPER_CASES = {
    "192 columns": (("rows", "columns"), whole_tiles(128, 192, cluster=(1, 2))),
    "192 columns, over two blocks": (BLOCKS, whole_tiles(128, 192, cluster=(2, 1))),
    "160 columns": (BLOCKS, whole_tiles(128, 160)),
    "blocks of rows, in two strips": (((128, 128), (128, 128)), whole_tiles(256, 64)),
    "split in a cluster": (BLOCKS, whole_tiles(128, 128, schedule="cluster_split_k", splits=2)),
    "128 columns": (BLOCKS, whole_tiles(128, 128, cluster=(1, 2))),
    "64 columns": (BLOCKS, whole_tiles(128, 64)),
    "one warpgroup": (BLOCKS, whole_tiles(64, 128)),
    "one stage": (BLOCKS, whole_tiles(128, 256, stages=1)),
    "ping-pong": (BLOCKS, whole_tiles(128, 128, ping_pong=True)),
    "swapped": (BLOCKS, whole_tiles(64, 32, swap=True)),
    "swapped and wide": (BLOCKS, whole_tiles(128, 64, swap=True)),
    "split": (BLOCKS, whole_tiles(128, 128, schedule="split_k")),
    "streamed": (BLOCKS, whole_tiles(128, 256, schedule="stream_k")),
    "split, by lines": (("rows", "columns"), whole_tiles(128, 128, schedule="split_k")),
    "a scale for each column of a block": (((1, 128), (128, 1)), whole_tiles(128, 64, cluster=(1, 2))),
}


@pytest.mark.parametrize(
    "name", [it if it in ("swapped", "split") else pytest.param(it, marks=full) for it in HOPPER_CASES]
)
def test_hopper_variants(device, name):
    scales, config = HOPPER_CASES[name]
    a, b = draw_scaled((300, 264, 700), (e4m3, e5m2), scales)
    report, _ = check_scaled(device, a, b, path="sm90", config=config, bias=np.linspace(-9, 9, 264, dtype=np.float32))
    assert report.config.schedule == config.schedule


def test_scales_come_with_the_stages_for_many_laps_of_the_ring(device):
    config = whole_tiles(64, 16, swap=True, stages=3)
    report, _ = check_scaled(device, *draw_scaled((9, 70, 35 * 128), scales=BLOCKS), path="sm90", config=config)
    assert report.launches[0].threads == 6 * 32  # a warpgroup, a warp for the operands and one for the scales


GRIDS = [
    ("number", "number"),
    ("scalar", "scalar"),
    ("rows", "scalar"),
    ("scalar", "columns"),
    ((None, None), (None, None)),
    ((50, None), (None, 128)),
    ((1, 128), "columns"),
    ("rows", (128, 128)),
    ((128, 128), (128, 128)),
    ((None, 256), (384, 256)),
    ((7, 128), (128, 24)),
    ((1, 64), (128, 128)),
    ((1, 32), (32, 1)),
    ((3, 5), (100, 7)),
    ((None, 1), (1, None)),
    ((999, 999), (999, 999)),
]


@pytest.mark.parametrize(
    ("path", "scales"),
    [
        pytest.param(path, scales, marks=[] if (path, scales) in [("sm90", GRIDS[13]), ("sm80", GRIDS[10])] else full)
        for path, scales in itertools.product(PATHS, GRIDS)
    ],
    ids=str,
)
def test_any_block_works(device, path, scales):
    is_portable = scales in GRIDS[13:15] and path != "sm90"  # irregular blocks go by float32, which Hopper slices
    with nbkern.options(arch=path):
        a, b = draw_scaled((150, 280, 520), scales=scales)
        check_scaled(device, a, b, path="portable" if is_portable else path, config=GemmConfig(tile=(64, 64)))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("scales", [("rows", "columns"), pytest.param(BLOCKS, marks=full)], ids=["lines", "blocks"])
@pytest.mark.parametrize(
    "dtypes",
    [(np.int8, np.int8), *(pytest.param(it, marks=full) for it in ((e5m2, e4m3), (e5m2, e5m2), (np.int8, e4m3)))],
    ids=lambda pair: "-".join(it.__name__ for it in pair),
)
def test_every_pair_of_types(device, path, scales, dtypes):
    with nbkern.options(arch=path):
        check_scaled(device, *draw_scaled((140, 136, 300), dtypes, scales), path=path, result=np.float32)


@pytest.mark.parametrize("card", ["A100", pytest.param("RTX 4090", marks=full), pytest.param("T4", marks=full)])
def test_only_a_card_with_no_fp8_tensor_cores_widens(card):
    with nbkern.options(device="emulator", card=card, sms=4):
        report, _ = check_scaled("emulator", *draw_scaled((70, 140, 300), scales=BLOCKS))
    assert report.path == ("portable" if card == "T4" else "sm80")
    assert ("e4m3.e4m3" in report.ptx) == (card == "RTX 4090")


def every_code(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("path", ["sm90", *(pytest.param(it, marks=full) for it in PATHS[1:])])
@pytest.mark.parametrize("dtypes", [(e4m3, e5m2), pytest.param((e5m2, e4m3), marks=full)], ids=["e4m3", "e5m2"])
def test_each_code_times_each_other_is_exact(device, path, dtypes):
    a, b = every_code(dtypes[0])[:, None], every_code(dtypes[1])[None, :]
    with nbkern.options(arch=path), np.errstate(invalid="ignore"):
        assert nbkern.explain(nbkern.scaled_matmul, a, b, 0.5, 4.0, dtype="float32").path == path
        got = nbkern.scaled_matmul(a, b, 0.5, 4.0, dtype="float32")
        np.testing.assert_array_equal(got, 2 * a.astype(np.float64) * b.astype(np.float64))


@pytest.mark.parametrize("path", ["sm90", pytest.param("sm80", marks=full)])
def test_a_long_sum_is_promoted_unless_the_caller_opts_out(device, path):
    rng, config = np.random.default_rng(0), GemmConfig(tile=(64, 64), schedule="tiles")
    a, b = (Operand(rng.uniform(0.5, 2, shape).astype(e4m3), 1.0) for shape in ((16, 16384), (16384, 64)))
    with nbkern.options(arch=path):
        _, promoted = check_scaled(device, a, b, path=path, result=np.float32, config=config)
        fast = nbkern.scaled_matmul(a.values, b.values, 1.0, 1.0, dtype="float32", fast_accumulate=True, config=config)
    errors = [np.abs(got / (a.wide() @ b.wide()) - 1).max() for got in (promoted, fast)]
    assert errors[0] < FP8_SLACK and errors[1] < 0.5
    assert errors[1] > 4 * errors[0] or path != "sm90"


@full
@pytest.mark.parametrize("config", [whole_tiles(128, 256, cluster=(2, 1)), whole_tiles(128, 128, ping_pong=True), None])
def test_fast_accumulation(device, config):
    check_scaled(device, *draw_scaled((300, 520, 700)), path="sm90", fast_accumulate=True, config=config)


@pytest.mark.parametrize("path", [pytest.param(it, marks=full) for it in PATHS])
def test_an_int8_sum_beyond_int32_is_right(device, path):
    a, b = (Operand(np.full(shape, -128, np.int8), 2.0**-7) for shape in ((9, 2**17), (2**17, 9)))
    with nbkern.options(arch=path, time_limit=300):
        _, got = check_scaled(device, a, b, path=path, result=np.float32, config=GemmConfig(schedule="tiles"))
    assert (got == 2**17).all()


@pytest.mark.parametrize("path", ["sm90", "sm80"])
@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (np.int8, np.int32),
        *(pytest.param(*it, marks=full) for it in ((np.int8, np.int16), (np.uint8, np.uint32), (np.uint8, np.uint8))),
    ],
)
def test_plain_bytes_take_the_tensor_cores_and_are_exact(device, path, dtype, result):
    with nbkern.options(arch=path):
        report, _ = check_shape(device, (300, 272, 700), dtype, majors=("row", "column"), result=result, path=path)
    assert "repack" not in kernels_of(report)


@pytest.mark.parametrize("tile", [(128, 256), pytest.param((128, 96), marks=full)])
def test_an_int8_result_wraps(device, tile):
    check_shape(device, (300, 272, 300), np.int8, path="sm90", config=whole_tiles(*tile))
