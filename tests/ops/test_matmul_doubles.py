"""float64 and complex128 on Hopper, whose warps read each layout, and complex numbers, from the tiles as they lie."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import LAYOUTS
from support.cards import assert_compiles_cleanly
from support.checking import check_product, check_shape, kernels_of, random_array
from support.fusion import HOPPER_DOUBLE, check, linear_call
from support.marks import full

import nbkern
from nbkern import GemmConfig
from nbkern.ops.gemm.offers import _OFFERS
from nbkern.plan.card import H100

MAJORS = list(itertools.product(("row", "column"), repeat=2))
DTYPES = np.float64, np.complex128
TILES = [
    (dtype, (offer.rows, offer.columns, offer.depth_bytes // 8))
    for dtype, kind in zip(DTYPES, ("64 bits", "complex"), strict=True)
    for offer in _OFFERS[f"sm90, {kind}"]
]


def operands(m, n, k, dtypes=(np.complex128,) * 2):
    rng = np.random.default_rng(0)
    return random_array(rng, (m, k), dtypes[0]), random_array(rng, (k, n), dtypes[1])


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("majors", [full(MAJORS[0]), MAJORS[1], *map(full, MAJORS[2:])], ids="-".join)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout_is_read_in_place(device, dtype, majors, swap):
    config = GemmConfig(tile=(64, 48), stages=2, schedule="tiles", swap=swap)
    report, _ = check_shape(device, (70, 53, 75), dtype, majors=majors, batch=(3,), path="sm90", config=config)
    assert kernels_of(report) == ["gemm_sm90"]


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "tile"), TILES, ids=str)
@pytest.mark.parametrize(("majors", "swap"), [(MAJORS[1], False), (MAJORS[2], False), (MAJORS[2], True)], ids=str)
def test_every_tile(device, dtype, tile, majors, swap):
    config = GemmConfig(tile=tile, schedule="stream_k", swap=swap)
    report, _ = check_shape(device, (150, 134, 141), dtype, majors=majors, path="sm90", config=config)
    assert report.config.tile == tile


@pytest.mark.parametrize("dtype", [full(np.float64), np.complex128])
def test_a_deep_product_is_split_and_gives_the_same_bits(device, dtype):
    results = []
    for seed in range(2):
        with nbkern.options(seed=seed):
            report, got = check_shape(device, (16, 8, 3000), dtype, path="sm90")
        assert kernels_of(report) == ["gemm_sm90", "combine"]
        results.append(got)
    np.testing.assert_array_equal(*results)


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(40, 37, 21), (1, 70, 33), (70, 1, 33), (40, 37, 1)], ids=str)
def test_complex_arrays_of_any_strides(device, sizes, layout):
    check_product(device, *operands(*sizes), layouts=(layout,) * 3, path="sm90")


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtypes", "result"), [(DTYPES, np.complex128), ((np.complex64, np.complex128), np.complex64)], ids=str
)
def test_other_types_beside_complex128(device, dtypes, result):
    check_product(device, *operands(40, 37, 21, dtypes), result=result, path="sm90")


@pytest.mark.full
def test_a_nan_stays_in_its_row_and_column(device):
    a, b = operands(40, 37, 21)
    a[3, 20], b[0, 36] = complex(1, np.nan), np.nan
    np.testing.assert_array_equal(np.isnan(nbkern.matmul(a, b)), np.isnan(a @ b))


@pytest.mark.full
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("schedule", ["tiles", "split_k"])
def test_an_epilogue_runs_in_the_kernel(device, schedule, swap):
    way = replace(HOPPER_DOUBLE, config=replace(HOPPER_DOUBLE.config, schedule=schedule, swap=swap))
    report, _ = check(device, way, linear_call(way.sizes, way.dtype))
    assert kernels_of(report) == ["gemm_sm90"] + ["combine"] * (schedule == "split_k")


@pytest.mark.full
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("dtype", "tile"), [it for it in TILES if it[1][0] * it[1][1] >= 64 * 48], ids=str)
def test_the_tiles_with_most_sums_and_boxes_compile_cleanly(dtype, tile, swap):
    a = np.zeros((256, 256), dtype)
    assert_compiles_cleanly(H100, lambda: nbkern.matmul(a.T, a, config=GemmConfig(tile=tile, swap=swap)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cluster": (2, 1)}, "no clusters"),
        ({"schedule": "cluster_split_k"}, "no clusters"),
        ({"ping_pong": True}, "no ping-pong"),
        ({"tile": (256, 128)}, "registers"),
        ({"tile": (64, 80)}, "shares of its 8 warps"),
        ({"tile": (64, 64, 8)}, "multiples of 16"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused(device, fields, message):
    with pytest.raises(ValueError, match=message):
        nbkern.matmul(*np.ones((2, 64, 64)), config=GemmConfig(**fields))
