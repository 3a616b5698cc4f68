"""Products with a packed weight, against float64 on the weights that the codes mean."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.arrays import Guarded
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.checking import PATHS, assert_product, bfloat16, kernels_of, random_array
from support.marks import full
from support.packed import FORMATS, Codes, check_linear, random_codes

import nbkern
from nbkern import GemmConfig
from nbkern.plan.card import H100

on_every_path = pytest.mark.parametrize("path", ["sm90", full("sm80"), full("portable")])
NARROW = GemmConfig(tile=(64, 16), schedule="tiles")


def normal(*shape, dtype=np.float16, seed=2):
    return random_array(np.random.default_rng(seed), shape, dtype)


@on_every_path
@pytest.mark.parametrize("dtype", [bfloat16, full(np.float16)], ids=lambda it: it.__name__)
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_exact(device, path, format, dtype):
    """Row r has the zero point r, and a column for each code. The identity picks each weight alone."""
    count = 16 if "4" in format else 256
    codes = np.tile(np.arange(count, dtype=np.uint8), (count if "int" in format else 2, 1))
    given = {
        "fp8": Codes(
            format, np.where(codes & 0x7F == 0x7F, 0, codes).view(ml_dtypes.float8_e4m3fn), np.ones((2, 1), dtype)
        ),
        "mxfp4": Codes(format, codes, np.full((2, 1), 127, np.uint8), group=32),
    }.get(format, Codes(format, codes, np.ones((len(codes), 1), dtype), np.arange(len(codes))[:, None]))
    with nbkern.options(arch=path):
        got = nbkern.linear(np.eye(max(count, 17), count, dtype=dtype), given.packed(), dtype=np.float32)
    np.testing.assert_array_equal(got[:count], given.weights.T)


@pytest.mark.parametrize(
    ("path", "format", "group", "has_zeros", "scales", "dtype"),
    [
        ("sm90", "int4", 128, False, np.float16, np.float16),
        ("sm80", "int4", 32, True, np.float16, bfloat16),
        ("portable", "int8", None, True, np.float32, np.float32),
        *(
            full(path, *it)
            for path in PATHS
            for it in (
                ("int4", 64, True, np.float32, np.float16),
                ("int4", 96, False, bfloat16, bfloat16),
                ("int8", 256, False, np.float32, bfloat16),
                ("int8", 32, True, bfloat16, np.float16),
                ("fp8", None, False, np.float64, bfloat16),
                ("mxfp4", 32, False, None, np.float16),
            )
        ),
    ],
    ids=str,
)
def test_ragged_edges(device, path, format, group, has_zeros, scales, dtype):
    check_linear(device, path, random_codes((77, 576 - 3), format, group, scales=scales, has_zeros=has_zeros), 5, dtype)


@pytest.mark.parametrize(
    ("path", "tile", "result"),
    [
        ("sm90", (128, 256), None),
        full("sm90", (128, 192), np.float32),
        full("sm90", (128, 128), np.float32),
        *(full("sm90", it, None) for it in ((128, 64), (64, 64), (128, 32), (128, 16), (64, 32), (256, 128, 64))),
        *(full("sm80", it, None) for it in ((128, 128), (128, 64), (64, 32))),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", ["int4", full("int8"), full("mxfp4")])
def test_each_tile_stores_in_place(device, path, tile, result, format):
    config, codes = GemmConfig(tile=tile, schedule="tiles"), random_codes((264, 300), format)
    with nbkern.options(sms=2):
        report = check_linear(device, path, codes, tile[1] + 9, result=result, config=config)
    assert kernels_of(report) == [f"gemm_{path}"]


@pytest.mark.full
@pytest.mark.parametrize("layout", ["transposed", "ragged", "reversed", "misaligned", "byte_swapped"])
@pytest.mark.parametrize("rows", [3, (2, 40), ()], ids=str)
def test_layouts(device, layout, rows):
    check_linear(device, "sm90", random_codes((41, 130)), rows, layouts=(layout, layout))


@pytest.mark.parametrize("schedule", ["split_k", full("stream_k"), full("cluster_split_k")])
def test_k_is_shared_out(device, schedule):
    config = replace(NARROW, schedule=schedule, splits=None if schedule == "stream_k" else 3)
    assert check_linear(device, "sm90", random_codes((70, 2100)), 4, config=config).config.schedule == schedule


@on_every_path
@pytest.mark.parametrize("is_even", [False, full(True)])
def test_act_order(device, path, is_even):
    codes = random_codes((20, 384), has_zeros=True).reordered(rng := np.random.default_rng(0))
    codes = codes if is_even else replace(codes, g_idx=rng.choice([0, 2], 384))
    assert kernels_of(check_linear(device, path, codes, (2, 3)))[0] == "reorder"


@pytest.mark.full
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 700), (9, 31), pytest.param((50257, 576), marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("path", PATHS)
def test_odd_shapes(device, path, shape):
    for rows in (1, 70):
        check_linear(device, path, random_codes(shape), rows)


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_padding_stays_finite_where_an_unused_code_would_not(device, path):
    codes = Codes("int8", np.full((3, 5), 129, np.uint8), np.full((3, 1), 1000, np.float16))
    check_linear(device, path, codes, 2, result=np.float32)


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_scales_beyond_the_activations_range(device, path):
    for codes in (
        Codes("fp8", np.full((2, 8), 448, ml_dtypes.float8_e4m3fn), np.full((2, 1), 2.0**-27, np.float32)),
        Codes("mxfp4", np.ones((2, 8), np.uint8), np.full((2, 1), 127 + 16, np.uint8), group=32),
    ):
        check_linear(device, path, codes, 2, result=np.float32)


@nbkern.epilogue
def with_sums(total, shift: nbkern.PerRow) -> tuple[nbkern.PerElement, nbkern.ColumnSum]:
    return total + shift, total


@nbkern.prologue
def doubled(value):
    return 2 * value


@pytest.mark.full
@pytest.mark.parametrize(("rows", "format"), [(12, "int4"), (30, "mxfp4")])
def test_a_short_weight_is_split_within_one_launch(device, rows, format):
    codes, x, residual = random_codes((120, 4088), format), normal(rows, 4088), normal(rows, 120)
    weight, sums = codes.packed(), x.astype(float) @ codes.seen_by("sm90", x.dtype).T.astype(float)
    given, keywords = nbkern.to_device(x), {"residual": residual, "dtype": np.float32}
    with nbkern.options(arch="sm90", sms=4):
        assert nbkern.explain(nbkern.linear, given, weight, **keywords).config.schedule == "cluster_split_k"
        got = nbkern.to_host(nbkern.linear(given, weight, **keywords))
        twice = nbkern.to_host(nbkern.matmul(given, weight.T, prologue=doubled, dtype=np.float32))
    np.testing.assert_allclose([got, twice], [sums + residual, 2 * sums], atol=2e-5 * np.abs(sums).max())


@on_every_path
@pytest.mark.parametrize("rows", [6, full(150)])
def test_a_layer(device, path, rows):
    codes, x, bias, residual = random_codes((72, 200), group=64), normal(rows, 200), normal(72), normal(rows, 72)
    with nbkern.options(arch=path):
        got = nbkern.linear(x, codes.packed(), bias, activation="relu", residual=residual, dtype=np.float32)
    expected = np.maximum(x.astype(float) @ codes.seen_by(path, x.dtype).T.astype(float) + bias, 0) + residual
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("rows", [6, 150])
@pytest.mark.parametrize("is_reordered", [False, True])
def test_own_functions_and_gates(device, path, rows, is_reordered):
    first, second = (random_codes((72, 256), group=64, seed=seed) for seed in (0, 1))
    first = first.reordered(np.random.default_rng(0)) if is_reordered else first
    x, shift, dense = normal(rows, 256), normal(rows), normal(72, 256)
    gate, up = (x.astype(float) @ it.seen_by(path, x.dtype).T.astype(float) for it in (first, second))
    with nbkern.options(arch=path):
        keywords = {"prologue": doubled, "epilogue": with_sums(shift=shift), "dtype": np.float32}
        results = [*nbkern.matmul(x, first.packed().T, **keywords)]
        results.append(nbkern.gemm(x, first.packed().T, x[:, :72], alpha=3, beta=2, dtype=np.float32))
        results += (
            nbkern.gated_linear(x, first.packed(), it, activation="relu", dtype=np.float32)
            for it in (second.packed(), dense)
        )
    ups = up, x.astype(float) @ dense.T
    expected = 2 * gate + shift[:, None], 2 * gate.sum(0), 3 * gate + 2 * x[:, :72], *(gate.clip(0) * it for it in ups)
    for got, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, right, atol=2e-5 * np.abs(right).max())


@pytest.mark.full
@pytest.mark.parametrize(
    ("of_x", "of_weight"), [((2, 3), (2, 3, 20)), ((2, 1, 5), (3, 1)), ((4,), (2, 1, 2, 1, 9))], ids=str
)
def test_batches(device, of_x, of_weight):
    codes, x = random_codes((*of_weight, 70), group=32), normal(*of_x, 70)
    x = x if len(of_x) != 2 else np.repeat(x[:, :, None], 2, 2)
    assert_product(nbkern.matmul(x, codes.packed().mT), x, codes.seen_by("sm90", x.dtype).mT)


@nbkern.epilogue
def weighted(total, share: nbkern.PerRow):
    return total * share


@on_every_path
@pytest.mark.parametrize(
    ("routes", "tile"), [(True, None), full(False, None), full(True, (128, 128)), full(False, (128, 128))]
)
def test_experts(device, path, routes, tile):
    codes, sizes, rng = random_codes((4, 70, 96), "mxfp4"), [3, 0, 37, 8], np.random.default_rng(0)
    x, bias, share = normal(50, 96, dtype=bfloat16), normal(4, 70), rng.choice(np.float32([0.5, 2]), 50)
    gather, scatter = (rng.integers(50, size=50), rng.permutation(50)) if routes else (np.arange(50),) * 2
    out, keywords = Guarded((50, 70), np.float32, "padded"), {"gather": gather, "scatter": scatter} if routes else {}
    keywords |= {"bias": bias, "epilogue": weighted(share=share), "out": out.array, "config": GemmConfig(tile=tile)}
    with nbkern.options(arch=path, sms=4):
        assert nbkern.explain(nbkern.grouped_matmul, x, codes.packed().mT, sizes, **keywords).path == path
        nbkern.grouped_matmul(x, codes.packed().mT, sizes, **keywords)
    got, groups = out.read()[scatter], np.repeat(range(4), sizes)
    sums = np.einsum("rk,rnk->rn", x[gather[:48]].astype(float), codes.weights[groups])
    np.testing.assert_allclose(got[:48], (sums + bias[groups]) * share[:48, None], atol=1e-4)
    assert np.isnan(got[48:]).all()


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_experts_with_act_order_keep_their_gather(device, path):
    codes, x, gather = (
        random_codes((2, 16, 128), group=32).reordered(np.random.default_rng(0)),
        normal(3, 128),
        [2, 1, 0, 2],
    )
    with nbkern.options(arch=path):
        got = nbkern.grouped_matmul(x, codes.packed().mT, [2, 2], gather=gather)
    assert_product(got[:, None], x[gather, None], codes.seen_by(path, x.dtype).repeat(2, 0).mT)


def test_the_weight_does_not_decide_the_kind_of_a_result(device, monkeypatch):
    codes, x = random_codes((77, 573)), normal(5, 573)
    weight, given = codes.packed(), nbkern.to_device(x)
    assert type(nbkern.linear(x, weight)) is np.ndarray and type(nbkern.linear(given, weight)) is nbkern.DeviceArray
    graph = nbkern.capture(lambda: nbkern.linear(given, weight))
    monkeypatch.setattr("nbkern.launch.entry.perform", None)  # the short way
    for result in (nbkern.linear(given, weight), graph()):
        assert_product(nbkern.to_host(result), x, codes.seen_by("sm90", x.dtype).T)


@pytest.mark.full
def test_large_host_arrays_and_no_rows(device, monkeypatch):
    codes, x = random_codes((77, 573)), normal(40, 573)
    weight = codes.packed()
    monkeypatch.setattr("nbkern.runtime.staging.STAGED_BYTES", 64)
    assert_product(nbkern.matmul(x, weight.T), x, codes.seen_by("sm90", x.dtype).T)
    assert nbkern.linear(x[:0], weight).shape == (0, 77)


def test_refusals(device):
    weight, x = random_codes((64, 64)).packed(), normal(3, 64)
    for call, kind, words in (
        (lambda: nbkern.matmul(x, weight), ValueError, "b is packed along its last axis.*transpose"),
        (lambda: nbkern.linear(x, weight.T), ValueError, "weight is packed along"),
        (lambda: nbkern.matmul(weight, x.T), TypeError, "a is a PackedWeight"),
        (lambda: nbkern.linear(x[:, 1:], weight), ValueError, r"weight has shape \(64, 64\)"),
        (lambda: nbkern.linear(x.astype(float), weight), TypeError, "would be float64"),
        (lambda: nbkern.linear(x.astype(int), weight), TypeError, "would be int64"),
        (lambda: nbkern.linear(x, weight, config=GemmConfig(swap=False)), ValueError, "cannot take those sides"),
        (lambda: nbkern.to_host(weight), TypeError, "unpack"),
    ):
        with pytest.raises(kind, match=words):
            call()


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS, ids=lambda it: it.target)
@pytest.mark.parametrize("format", FORMATS)
def test_kernels_fit_every_card(card, format):
    with nbkern.options(device="emulator"):
        weight = random_codes((128, 128), format, scales=bfloat16).packed()
    tiles = [(128, 256), (128, 128), (128, 16), (64, 32)] if card is H100 else [None]
    for tile in tiles:
        call = lambda tile=tile: nbkern.linear(unfilled((256, 128), bfloat16), weight, config=GemmConfig(tile=tile))  # noqa: E731
        for image in compiled_for(card, call)[1]:
            assert_clean(image, card)


@pytest.mark.full
@pytest.mark.parametrize("rows", [16, 4096])
def test_experts_and_residuals_lose_nothing_to_ptxas(rows):
    with nbkern.options(device="emulator"):
        experts, weight = (random_codes(it, "mxfp4").packed() for it in ((2, 256, 128), (1024, 128)))
        x, residual = unfilled((rows, 128), bfloat16), unfilled((rows, 1024), bfloat16)
    for call in (
        lambda: nbkern.grouped_matmul(x, experts.mT, [1, 1]),
        lambda: nbkern.linear(x, weight, residual=residual),
    ):
        for image in compiled_for(H100, call)[1]:
            assert_clean(image, H100)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [12, 64])
def test_a_layer_of_real_size(device, rows):
    check_linear(device, "sm90", random_codes((4096, 4096), scales=bfloat16), rows, bfloat16)
