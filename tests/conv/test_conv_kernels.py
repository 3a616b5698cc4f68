"""Each way in which a convolution and its gradients run."""

from dataclasses import replace

import numpy as np
import pytest
from support.checking import PATHS, bfloat16, kernels_of
from support.conv import HOPPER, Layer, check_backward, check_forward, drawn_layer, uses_im2col_mode
from support.marks import full

import nbkern
from nbkern import GemmConfig

PLAIN = Layer(2, 64, 72, (9, 7))
BOTH = pytest.mark.parametrize("check", [check_forward, check_backward])


def products_of(report):
    return [kernel for kernel in kernels_of(report) if kernel.startswith("gemm")]


@pytest.mark.parametrize("path", PATHS)
@BOTH
def test_each_path(device, path, check):
    with nbkern.options(arch=path):
        report, _ = check(device, PLAIN, config=GemmConfig(tile=(64, 64), swap=False, schedule="tiles"))
    assert report.path == path and set(products_of(report)) == {f"gemm_{path}"}
    assert uses_im2col_mode(report) == (path == "sm90")


def test_channels_last_arrays_take_one_launch_and_no_scratch(device):
    for layer in (PLAIN, replace(PLAIN, channels=56, stride=2, dilation=(1, 2))):
        report, _ = check_forward(device, layer, config=HOPPER)
        assert kernels_of(report) == ["gemm_sm90"] and not report.scratch
    report, _ = check_backward(device, replace(PLAIN, filters=128), wanted=["x"], config=HOPPER)
    assert kernels_of(report) == ["gemm_sm90", "mend_edges"] and not report.scratch
    report, _ = check_backward(device, PLAIN, wanted=["weight"], config=HOPPER)
    assert kernels_of(report) == ["gemm_sm90"] and not report.scratch


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(tile=(128, 128), cluster=(1, 2), ping_pong=True, swap=False),
        full(GemmConfig(tile=(128, 128), cluster=(2, 1), ping_pong=False, swap=False)),
        full(GemmConfig(tile=(128, 128), cluster=(2, 1), swap=True)),
        full(GemmConfig(tile=(128, 256), cluster=(1, 2), swap=True)),
        full(GemmConfig(tile=(64, 32), swap=False)),
        full(GemmConfig(tile=(64, 16), swap=True)),
        replace(HOPPER, schedule="split_k", splits=2),
        full(replace(HOPPER, schedule="stream_k")),
        full(GemmConfig(tile=(64, 64), swap=False, schedule="cluster_split_k", splits=2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("channels", [64, full(40)])
@BOTH
def test_hopper_s_tiles_and_schedules(device, check, channels, config):
    report, _ = check(device, Layer(2, channels, 64, (12, 13)), config=config)
    assert (report.config.tile[:2], report.config.swap) == (config.tile, config.swap)


@pytest.mark.parametrize(
    ("layer", "by_tma"),
    [
        (Layer(2, 64, 64, (9, 8), (2, 3), (2, 1), ((0, 3), (2, 1)), (1, 2)), True),
        (Layer(2, 40, 64, (9, 8), (2, 3), (2, 1), ((0, 3), (2, 1)), (1, 2)), False),
        (Layer(2, 128, 128, (9, 7), groups=2), True),
        (Layer(2, 112, 128, (9, 7), groups=2), False),
        (Layer(2, 64, 64, (21, 20), stride=9), False),
        (Layer(1, 64, 64, (3, 2), 2, 8, 128, 128), True),
        (Layer(1, 64, 64, (3, 2), 2, 8, 129, 128), False),
        (Layer(1, 64, 64, (3, 2), 2, 1, 128, 255), True),
        (Layer(1, 64, 64, (3, 2), 2, 1, 128, 256), False),
        full(Layer(2, 96, 64, (9, 7)), True),
        full(Layer(3, 64, 64, (50,), 5, 3, 300, 140), True),
        full(Layer(3, 40, 64, (50,), 5, 3, 4, 2), False),
        full(Layer(2, 64, 64, (4, 5, 6), (2, 3, 3), (1, 2, 1)), True),
        full(Layer(1, 64, 64, (2, 3, 2), 2, 4, 16, 16), True),
        full(Layer(1, 64, 64, (2, 3, 2), 2, 4, 17, 16), False),
    ],
    ids=str,
)
def test_threads_copy_where_tma_cannot(device, layer, by_tma):
    report, _ = check_forward(device, layer, config=HOPPER)
    assert (report.path, uses_im2col_mode(report)) == ("sm90", by_tma)
    check_backward(device, layer, wanted=["weight"], config=HOPPER)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 3, 64, (19, 17), 7, 2, 3),
        full(Layer(2, 3, 40, (9, 17))),
        full(Layer(2, 1, 72, (90,), 10, 5, 0)),
        full(Layer(1, 3, 72, (32, 33), 16, 16, 0)),
        full(Layer(1, 4, 40, (2, 2), 2, 8, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("path", ["sm90", full("sm80"), full("portable")])
def test_few_channels_have_a_row_s_taps_joined(device, path, layer):
    with nbkern.options(arch=path):
        report, _ = check_forward(device, layer, layouts=("contiguous", "contiguous", "last"))
        check_backward(device, layer, wanted=["weight"] if path == "sm90" else ["x", "weight"])
    assert report.path == path and any("loaded as one" in reason for reason in report.reasons)


@pytest.mark.parametrize(
    ("dtype", "keywords", "paths"),
    [
        (np.float32, {"config": GemmConfig(tile=(64, 64, 32), cluster=(1, 1), ping_pong=False, stages=3)}, None),
        full(bfloat16, {}, ("sm90", "sm90")),
        full(np.float32, {"tf32": True}, ("sm90", "sm80")),
        full(np.float64, {}, ("sm80", "sm80")),
    ],
)
def test_other_types(device, dtype, keywords, paths):
    report, _ = check_forward(device, PLAIN, dtype, **keywords)
    if paths:
        assert (report.path, check_backward(device, PLAIN, dtype, **keywords)[0].path) == paths
    else:
        assert report.path == "sm90" and uses_im2col_mode(report)


@pytest.mark.parametrize("side", [28, 256])
def test_a_large_float32_layer_takes_the_tensor_cores_unasked(side):
    x, weight = np.broadcast_to(np.float32(0), (32, 128, side, side)), np.zeros((128, 128, 3, 3), np.float32)
    with pytest.MonkeyPatch.context() as patch, nbkern.options(device="emulator"):
        patch.setattr("nbkern.launch.long_way.StagedCall.suits", lambda *_: False)
        patch.setattr("nbkern.launch.long_way.build_report", lambda call, program: program)
        assert nbkern.explain(nbkern.conv2d, x, weight, padding=1).path == "sm90"


@pytest.mark.full
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("channels", [32, 20], ids=["by TMA", "by threads"])
def test_float32_is_sliced_in_the_kernel_either_way(device, channels, swap):
    layer, config = Layer(2, channels, 40, (9, 10)), GemmConfig(tile=(128, 64, 32), swap=swap)
    assert check_forward(device, layer, np.float32, config=config)[0].path == "sm90"
    assert check_backward(device, layer, np.float32, wanted=["weight"], config=config)[0].path == "sm90"


@pytest.mark.parametrize(
    "layer",
    [
        Layer(1, 16, 2, (5,), 40, 20, 7, transposed=True),
        full(Layer(2, 4, 16, (23, 19), 5, 5, 2)),
        full(Layer(2, 32, 4, (3, 4), (8, 5), (4, 5), (3, 0), groups=2, transposed=True, output_padding=(1, 4))),
        full(Layer(1, 2, 2, (2, 2, 3), (6, 3, 4), (3, 3, 2), 1, transposed=True)),
    ],
    ids=str,
)
def test_many_subgrids_that_overlap_or_have_padding_take_few_launches(device, layer):
    report, _ = check_forward(device, layer) if layer.transposed else check_backward(device, layer, wanted=["x"])
    assert len(report.launches) < 10


@pytest.mark.full
def test_a_config_may_swap_a_weight_s_gradient_with_few_channels(device):
    check_backward(device, Layer(2, 32, 32, (8, 8)), wanted=["weight"], config=GemmConfig(swap=True))


@pytest.mark.parametrize(
    ("layer", "subgrids"),
    [
        (Layer(2, 64, 64, (9, 8), 3, 2), 4),
        (Layer(2, 64, 64, (9, 8), 1, 2, 0), 1),
        (Layer(2, 64, 64, (9, 8), 3, 2, 2, 2), 1),
        (Layer(2, 64, 64, (9, 8), (2, 5), (3, 2), (0, 4), (1, 3)), 4),
        (Layer(1, 64, 64, (15, 17), 5, 5, 0), 1),
    ],
    ids=str,
)
def test_a_stride_makes_no_products_of_inserted_zeros(device, layer, subgrids):
    """With NaN in one tap, any such product would show at the pixels which that tap never reaches."""
    x, weight, grad = layer.drawn()
    weight[0, 0, 0, 0] = np.nan
    report, _ = check_backward(device, layer, arrays=(x, weight, grad), wanted=["x"], config=HOPPER)
    assert len(products_of(report)) == subgrids
    assert subgrids == 1 or not any("weight" in it.purpose and "repack" in it.purpose for it in report.launches)


@pytest.mark.parametrize(
    ("layer", "layout"),
    [
        (Layer(2, 64, 24, (5, 4), 3, 2, 1, transposed=True, output_padding=(1, 0)), "last"),
        full(Layer(2, 64, 24, (5, 4), (4, 2), (2, 3), ((3, 0), (0, 1)), transposed=True), "contiguous"),
        full(Layer(2, 20, 12, (30,), 7, 3, 9, transposed=True, output_padding=2), "reversed"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_fused", [False, full(True)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_small_subgrids_that_overlap_are_one_product(device, layer, layout, is_fused):
    (x, weight, _), bias = layer.drawn(), np.arange(layer.filters, dtype=np.float16)
    weight.flat[0] = np.inf
    fused = {"bias": bias, "after": lambda it: it + bias.reshape(-1, *[1] * len(layer.size))} if is_fused else {}
    report, _ = check_forward(device, layer, layouts=(layout,) * 3, arrays=(x, weight), **fused)
    assert kernels_of(report)[-1] == "add_overlaps" and products_of(report).count("gemm_sm90") == 1


@pytest.mark.parametrize("path", ["sm90", full("sm80")])
def test_subgrids_are_stored_in_place(device, path):
    layer, bias = Layer(2, 64, 64, (12, 12), 2, 2, 0, transposed=True), np.arange(64, dtype=np.float16)
    with nbkern.options(arch=path, sms=4):
        report, _ = check_forward(device, layer, bias=bias, after=lambda it: it + bias[:, None, None])
    assert kernels_of(report) == [f"gemm_{path}"] * 4


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 64, 64, (5, 4), 3, 2, 1, transposed=True, output_padding=(1, 0)),
        Layer(2, 64, 64, (5, 4), 2, 1, 0, 3, transposed=True, output_padding=2),
        full(Layer(2, 48, 40, (11,), 16, 8, 4, groups=2, transposed=True)),
        full(Layer(1, 24, 16, (2, 3, 2), 3, 3, 0, groups=2, transposed=True, output_padding=1)),
    ],
    ids=str,
)
@BOTH
def test_transposed(device, check, layer):
    check(device, layer, config=HOPPER)


@pytest.mark.parametrize(
    ("layer", "layout", "thread"),
    [
        (Layer(2, 40, 40, (9, 11), groups=40), "last", "4 channels of 8 pixels, 3 taps"),
        (Layer(2, 5, 5, (11, 9), groups=5), "contiguous", "1 channels of 8 pixels, 3 taps"),
        full(Layer(2, 96, 96, (9, 17), 7, 1, 3, groups=96), "last", "4 channels of 8 pixels, 7 taps"),
        full(Layer(2, 8, 8, (9, 19), 3, 2, groups=8), "last", "4 channels of 8 pixels, 3 taps"),
        full(Layer(2, 8, 8, (9, 19), 3, 1, 2, 2, groups=8), "last", "4 channels of 8 pixels, 1 taps"),
        full(Layer(2, 8, 8, (40,), 9, groups=4), "last", "4 channels of 8 pixels, 3 taps"),
        full(Layer(2, 32, 32, (5, 9), groups=8), "last", "4 channels of 8 pixels, 3 taps"),
        full(Layer(2, 32, 16, (3, 4, 5), groups=4), "last", "4 channels of 8 pixels, 3 taps"),
        full(Layer(2, 3, 24, (5, 9), groups=3), "last", "4 channels of 8 pixels, 3 taps"),
        full(Layer(2, 6, 9, (70,), 4, groups=3), "contiguous", "1 channels of 8 pixels, 4 taps"),
    ],
    ids=str,
)
@BOTH
def test_tiny_groups_take_the_direct_kernels(device, check, layer, layout, thread):
    report, _ = check(device, layer, layouts=(layout,) * 3)
    assert not products_of(report) and any(thread in reason for reason in report.reasons)


@pytest.mark.parametrize("layout", ["last", full("contiguous")])
def test_one_tap_needs_no_im2col(device, layout):
    report, _ = check_forward(device, Layer(2, 64, 72, (24, 24), 1, 1, 0), layouts=(layout,) * 3)
    assert kernels_of(report) == ["gemm_sm90"] and not uses_im2col_mode(report) and not report.scratch


@pytest.mark.parametrize(("size", "copies"), [((9, 7), 2), full((24, 23), 1)])
def test_planes_are_repacked_and_large_ones_are_stored_in_place(device, size, copies):
    config = HOPPER if copies == 2 else None
    report, _ = check_forward(
        device, replace(PLAIN, size=size), layouts=("contiguous", "last", "contiguous"), config=config
    )
    assert kernels_of(report) == ["elementwise", "gemm_sm90", "repack_planes"][: 1 + copies]


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer(2, 72, 64, (11, 12), 1, 2, 0), np.float16),
        full(Layer(1, 64, 24, (17, 25)), np.float16),
        full(Layer(2, 20, 12, (3, 4, 5), 2), np.float32),
    ],
    ids=str,
)
def test_planes_of_any_size_go_channels_last_and_back(device, layer, dtype):
    report, _ = check_forward(device, layer, dtype, ("contiguous",) * 3, config=HOPPER if layer.taps == 1 else None)
    assert "repack_planes" in kernels_of(report) and not (layer.taps == 1 and uses_im2col_mode(report))


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 64, 24, (9, 7)),
        full(Layer(2, 128, 16, (9, 12), (2, 5), (3, 2), ((0, 3), (2, 1)), (2, 2))),
        full(Layer(2, 56, 5, (40,), 4, 2, 5, 3)),
        full(Layer(1, 64, 8, (3, 4, 5), (1, 3, 2))),
        full(Layer(2, 64, 16, (5, 6), 4, 2, transposed=True)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_fused", [False, full(True)])
def test_few_filters_take_an_axis_s_taps_as_further_ones(device, monkeypatch, layer, is_fused):
    for cost in ("_LAUNCHES", "_STORED_SUM"):  # which only large layers repay
        monkeypatch.setattr(f"nbkern.ops.conv.few_filters.{cost}", 0)
    monkeypatch.setattr("nbkern.ops.conv.overlaps._MOST_BYTES", 0)  # so that small ones have subgrids too
    bias = np.arange(layer.filters, dtype=np.float16)
    fused = {"bias": bias, "after": lambda it: it + bias.reshape(-1, *[1] * len(layer.size))} if is_fused else {}
    with nbkern.options(memory_limit=2**30):
        report, _ = check_forward(device, layer, **fused)
    assert any("become further ones" in reason for reason in report.reasons)


@pytest.mark.full
@pytest.mark.parametrize(("channels", "pixels", "is_copied"), [(56, 126, True), (56, 127, False), (160, 126, False)])
def test_many_pixels_get_filters_in_whole_lines(device, monkeypatch, channels, pixels, is_copied):
    monkeypatch.setattr("nbkern.ops.conv.unfolding._MANY_PIXELS", pixels)  # the layer has 126
    with nbkern.options(memory_limit=2**30 + pixels):  # so that no earlier plan serves
        report, _ = check_forward(device, replace(PLAIN, channels=channels), config=HOPPER)
    assert kernels_of(report) == ["elementwise"] * is_copied + ["gemm_sm90"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("seed", [*range(2), *map(full, range(2, 60))])
def test_any_arguments(device, path, seed):
    rng = np.random.default_rng([seed, len(path)])
    layer = drawn_layer(rng, [1, 2, 3, 4, 8, 12, 24, 32, 64, 72])
    dtype = [np.float16, bfloat16, np.float32, np.float64][rng.integers(4) * (seed > 1)]
    layouts = rng.choice(["last", "last", "last", "contiguous", "contiguous", "ragged", "reversed", "misaligned"], 3)
    with nbkern.options(arch=path):
        for check in (check_forward, check_backward)[: 1 + (seed > 1)]:
            report, _ = check(device, layer, dtype, tuple(map(str, layouts)))
            assert PATHS.index(report.path) >= PATHS.index(path)
