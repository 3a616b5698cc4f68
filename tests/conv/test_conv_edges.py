"""Infinite weights. A convolution multiplies its padding, and a transposed one nothing around its input."""

from dataclasses import replace

import numpy as np
import pytest
from support.checking import kernels_of
from support.conv import HOPPER, Layer, check_backward, check_forward
from support.marks import full

import nbkern
from nbkern import ColumnSum, GemmConfig, PerColumn, PerElement

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")

UPWARDS = Layer(2, 64, 64, (4, 5), 3, 2, 0, transposed=True)
SLICED = GemmConfig(tile=(64, 64, 32), cluster=(1, 1), ping_pong=False, stages=3)


def with_infinities(layer, dtype=np.float16):
    """In the first tap and in the last, of different channels."""
    x, weight, grad = layer.drawn(dtype)
    weight.flat[0], weight.flat[-1] = np.inf, -np.inf
    return x, weight, grad


def assert_same_specials(got, expected):
    got, is_finite = got.astype(np.float64), np.isfinite(expected)
    np.testing.assert_array_equal(got[~is_finite], expected[~is_finite])
    assert np.isinf(expected).any()


@pytest.mark.parametrize(
    ("layer", "dtype", "arch", "keywords"),
    [
        (UPWARDS, np.float16, "sm90", {"config": HOPPER}),
        full(Layer(2, 6, 9, (11,), 4, 3, 1, 2, 3, True, 2), np.float16, "portable", {}),
        full(replace(UPWARDS, stride=1), np.float16, "sm80", {}),
        full(replace(UPWARDS, stride=1, dilation=(2, 3), padding=1), np.float16, "portable", {}),
        full(replace(UPWARDS, stride=1, groups=16), np.float16, "sm90", {}),
        full(replace(UPWARDS, stride=1), np.float32, "sm90", {"config": SLICED}),
        full(replace(UPWARDS, stride=1), np.float32, "sm90", {"tf32": True}),
        full(UPWARDS, np.float64, "sm90", {}),
        full(replace(UPWARDS, taps=1, output_padding=1, dilation=2, stride=1), np.float16, "sm90", {}),
        full(Layer(1, 16, 2, (5,), 40, 20, 7, transposed=True), np.float16, "sm90", {}),
        full(Layer(1, 24, 16, (2, 3, 2), 3, (1, 2, 3), 0, groups=2, transposed=True), np.float16, "sm90", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["last", full("misaligned")])
def test_a_transposed_convolution_multiplies_only_its_pixels(device, layer, dtype, arch, keywords, layout):
    arrays = with_infinities(layer, dtype)
    with nbkern.options(arch=arch):
        report, got = check_forward(device, layer, dtype, (layout,) * 3, arrays=arrays, **keywords)
    assert "mend_edges" in kernels_of(report)
    assert_same_specials(got, layer.forward(*arrays[:2]))


@pytest.mark.full
@pytest.mark.parametrize("stride", [1, 2])
def test_so_does_the_gradient_of_x(device, stride):
    layer = Layer(2, 64, 128, (9, 8), 3, stride)
    x, weight, grad = arrays = with_infinities(layer)
    _, (got, *_) = check_backward(device, layer, arrays=arrays, wanted=["x"], config=HOPPER)
    assert_same_specials(got, layer.gradients(grad, x, weight)[0])


@pytest.mark.full
@pytest.mark.parametrize("layer", [Layer(2, 64, 64, (9, 7)), Layer(2, 16, 16, (9, 7), groups=4)], ids=str)
def test_padding_is_multiplied_as_in_pytorch(device, layer):
    arrays = with_infinities(layer)
    _, got = check_forward(device, layer, arrays=arrays, config=HOPPER if layer.groups == 1 else None)
    assert np.isnan(got[:, 0, 0]).all()
    assert_same_specials(got, layer.forward(*arrays[:2]))


@pytest.mark.full
@pytest.mark.parametrize(("activation", "after"), [(None, lambda it: it), ("tanh", np.tanh)])
def test_the_edges_get_the_epilogue(device, activation, after):
    bias = np.arange(64, dtype=np.float16) / 8
    keywords = {"bias": bias, "activation": activation, "after": lambda it: after(it + bias[:, None, None])}
    report, _ = check_forward(device, UPWARDS, arrays=with_infinities(UPWARDS), config=HOPPER, **keywords)
    assert ("reduce" in kernels_of(report)) == bool(activation)


@nbkern.prologue
def shifted(value, shift: PerColumn):
    return value + shift


@nbkern.epilogue
def clipped(total) -> tuple[PerElement, ColumnSum]:
    return min(total, 2.0), min(total, 2.0)


@pytest.mark.full
def test_the_edges_get_the_prologue_and_are_reduced(device):
    layer, shift = replace(UPWARDS, stride=1), np.full(64, 8, np.float32)
    x, weight, _ = layer.drawn()
    x, weight[0, 0, 0, 0] = np.round(x), np.inf
    functions = {"prologue": shifted(shift=shift), "epilogue": clipped}
    got, sums = layer.function(x, weight, **layer.keywords, **functions, config=HOPPER)
    expected = np.minimum(layer.forward(x + 8, weight), 2)
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(sums, expected.sum((0, 2, 3)), rtol=1e-3)


def test_nan_in_one_image_changes_no_bit_of_another(device):
    x, weight, _ = UPWARDS.drawn()
    _, before = check_forward(device, UPWARDS, arrays=(x, weight), config=HOPPER)
    x[0] = np.nan
    np.testing.assert_array_equal(check_forward(device, UPWARDS, arrays=(x, weight), config=HOPPER)[1][1], before[1])
