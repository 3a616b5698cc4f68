"""Bias, residual, activation, and users' epilogues and prologues."""

from dataclasses import replace

import numpy as np
import pytest
from support.checking import kernels_of, random_array
from support.conv import HOPPER, Layer, assert_close, check_backward, check_forward, held
from support.marks import full

import nbkern
from nbkern import ColumnMax, ColumnSum, GemmConfig, PerColumn, PerElement, PerRow, RowSum, Scalar

PLAIN = Layer(2, 64, 64, (9, 7))
DEPTHWISE = Layer(2, 40, 40, (9, 11), groups=40)
UPWARDS = Layer(2, 64, 64, (4, 5), 3, 2, 0, transposed=True)


@nbkern.prologue
def normalized(value, scale: PerColumn, bias: PerColumn, floor: Scalar):
    return max(value * scale + bias, floor)


@nbkern.prologue
def shifted(value, by_image: PerColumn, by_pixel: PerRow):
    return value + by_image - by_pixel


@nbkern.epilogue
def with_statistics(total, bias: Scalar) -> tuple[PerElement, ColumnSum, ColumnSum]:
    return total + bias, total, total * total


@nbkern.epilogue
def only_reduced(total, gain: PerRow) -> tuple[ColumnMax, RowSum]:
    return total * gain, total


def by_channel(values, layer):
    return values.astype(np.float64).reshape(*values.shape, *[1] * len(layer.size))


def config_for(layer):
    return None if layer.groups > 4 else HOPPER


@pytest.mark.parametrize(
    ("path", "layer", "layout", "launches"),
    [
        ("sm90", PLAIN, "last", 1),
        ("portable", DEPTHWISE, "last", 2),
        full("sm80", PLAIN, "last", 1),
        full("portable", PLAIN, "last", 1),
        full("portable", DEPTHWISE, "contiguous", 2),
        full("sm90", replace(PLAIN, channels=128, filters=128, groups=2), "last", 1),
        full("sm90", PLAIN, "contiguous", None),
        full("sm90", replace(PLAIN, size=(24, 22)), "contiguous", None),
        full("sm90", UPWARDS, "last", None),
        full("sm90", replace(UPWARDS, taps=1), "last", None),
        full("sm90", replace(UPWARDS, taps=5, stride=5, output_padding=1), "last", None),
    ],
    ids=str,
)
def test_the_activation_comes_after_the_bias_and_the_residual(device, path, layer, layout, launches):
    rng = np.random.default_rng(1)
    bias, residual = (random_array(rng, shape, np.float16) * 8 for shape in (layer.filters, layer.shapes[2]))
    fused = {"bias": bias, "residual": held(residual, layout).array, "activation": "relu"}
    config = config_for(layer) and replace(HOPPER, ping_pong=None, cluster=None)
    with nbkern.options(arch=path):
        report, _ = check_forward(
            device,
            layer,
            layouts=(layout,) * 3,
            after=lambda it: np.maximum(it + by_channel(bias, layer) + residual, 0),
            config=config,
            **fused,
        )
    assert report.path == path and launches in (None, len(report.launches))


@pytest.mark.parametrize("size", [(9, 7), full((24, 22))])
def test_each_image_may_have_its_own_bias(device, size):
    layer, bias = replace(PLAIN, size=size), random_array(np.random.default_rng(1), (2, 64), np.float16) * 8
    report, _ = check_forward(device, layer, bias=bias, after=lambda it: it + by_channel(bias, layer), config=HOPPER)
    assert len(report.launches) == (2 if size == (9, 7) else 1)


@pytest.mark.parametrize(
    ("layer", "is_fused"),
    [
        (PLAIN, True),
        (DEPTHWISE, False),
        full(replace(PLAIN, channels=128, filters=128, groups=2), True),
        full(replace(UPWARDS, stride=1, padding=2), True),
        full(replace(UPWARDS, stride=1), False),
        full(UPWARDS, False),
        (replace(PLAIN, images=0), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["last", full("contiguous")])
def test_a_batch_norm_s_statistics_run_over_all_images(device, layer, is_fused, layout):
    (x, weight, _), bias = layer.drawn(), np.linspace(-1, 1, layer.filters, dtype=np.float32)
    arguments = held(x, layout).array, held(weight).array, bias
    keywords = layer.keywords | {"epilogue": with_statistics(bias=2.0), "config": config_for(layer)}
    report = nbkern.explain(layer.function, *arguments, **keywords)
    assert report.device == device and ("apply" not in kernels_of(report)) == (is_fused or not layer.images)
    result, total, squares = map(nbkern.to_host, layer.function(*arguments, **keywords))
    expected, magnitude = layer.forward(x, weight) + by_channel(bias, layer), layer.forward(abs(x), abs(weight)) + 3
    assert_close(result, expected + 2, magnitude, weight[0].size)
    assert total.dtype == squares.dtype == np.float32
    assert_close(total, expected.sum((0, 2, 3)), magnitude.sum((0, 2, 3)), weight[0].size)
    assert_close(squares, (expected**2).sum((0, 2, 3)), (magnitude**2).sum((0, 2, 3)), weight[0].size)


@pytest.mark.parametrize("layer", [replace(PLAIN, groups=2), full(PLAIN), full(DEPTHWISE)], ids=str)
def test_an_epilogue_may_only_reduce(device, layer):
    (x, weight, _), gain = layer.drawn(), np.random.default_rng(1).uniform(1, 2, (layer.images, *layer.size))
    keywords = layer.keywords | {
        "epilogue": only_reduced(gain=gain.astype(np.float32)),
        "out": np.empty(2 * layer.filters, np.float32)[::2],
    }
    largest, total = layer.function(x, weight, **keywords)
    expected = layer.forward(x, weight)
    np.testing.assert_allclose(largest, (expected * gain[:, None]).max((0, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(total, expected.sum(1), atol=1e-3)


def batch_norm(layer):
    """A prologue that gives padding a value if it can, and what it makes of x."""
    scale, bias = np.random.default_rng(2).uniform(0.5, 1.5, (2, layer.channels)).astype(np.float32)
    seen = np.maximum(layer.drawn()[0] * by_channel(scale, layer) + by_channel(bias, layer), 0.25)
    return {"prologue": normalized(scale=scale, bias=bias, floor=0.25), "seen": seen}


@pytest.mark.parametrize(
    ("path", "layer", "is_fused"),
    [
        ("sm90", replace(PLAIN, stride=(1, 2), dilation=(2, 1)), True),
        ("sm80", PLAIN, True),
        ("portable", DEPTHWISE, True),
        ("sm90", replace(PLAIN, channels=56), False),
        full("sm90", replace(PLAIN, taps=1, padding=0), True),
        full("sm90", replace(PLAIN, channels=96), True),
        full("sm90", replace(PLAIN, channels=160, size=(4, 5, 3)), True),
        full("sm90", replace(PLAIN, channels=128, filters=128, groups=2), True),
        full("sm90", replace(PLAIN, stride=9, size=(20, 21)), True),
        full("sm90", replace(PLAIN, channels=3), False),
        ("portable", replace(PLAIN, channels=128, groups=2), False),
        full("sm90", UPWARDS, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_under_a_prologue_the_padding_stays_zero(device, check, path, layer, is_fused):
    config = config_for(layer) and GemmConfig(tile=(64, 64), schedule="tiles")
    wanted = {"wanted": ["weight"]} if check is check_backward else {}
    with nbkern.options(arch=path):
        report, _ = check(device, layer, config=config, **batch_norm(layer), **wanted)
    assert report.path == path and ("apply" not in kernels_of(report)) == is_fused


@pytest.mark.full
@pytest.mark.parametrize("tile", [(128, 128), (128, 64), (192, 64), (64, 32)])
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_a_prologue_on_other_tiles(device, check, tile):
    layer = Layer(3, 128, 136, (9, 7), stride=(2, 1))
    report, _ = check(device, layer, config=GemmConfig(tile=tile), **batch_norm(layer))
    assert "apply" not in kernels_of(report)


@pytest.mark.parametrize("layer", [PLAIN, full(DEPTHWISE), full(replace(PLAIN, taps=1, padding=0))], ids=str)
def test_a_prologue_may_vary_with_the_image_and_the_pixel(device, layer):
    rng = np.random.default_rng(3)
    by_image, by_pixel = (rng.standard_normal(it, np.float32) for it in ((2, layer.channels), layer.size))
    seen = layer.drawn()[0] + by_channel(by_image, layer) - by_pixel
    prologue = shifted(by_image=by_image, by_pixel=by_pixel)
    check_forward(device, layer, prologue=prologue, seen=seen, config=config_for(layer))


@pytest.mark.parametrize("layer", [full(Layer(2, 3, 64, (9, 7))), Layer(2, 3, 3, (9, 7), groups=3)], ids=str)
def test_an_image_of_bytes(device, layer):
    x, (_, weight, _) = np.random.default_rng(0).integers(0, 256, layer.shapes[0], np.uint8), layer.drawn()
    scale, bias = np.float32([1, 2, 3]) / 256, np.float32([-0.5, -1, 0])
    seen = np.maximum(x * by_channel(scale, layer) + by_channel(bias, layer), -9)
    check_forward(device, layer, arrays=(x, weight), prologue=normalized(scale=scale, bias=bias, floor=-9.0), seen=seen)
