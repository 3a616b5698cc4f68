"""Small groups on the tensor cores."""

import numpy as np
import pytest
from support.checking import bfloat16, kernels_of, random_array
from support.conv import Layer, check_backward, check_forward, held
from support.marks import full

import nbkern


@pytest.mark.parametrize(
    "layer",
    [
        Layer(3, 80, 80, (9, 20), groups=10),
        Layer(7, 32, 32, (7, 7), groups=2),
        full(Layer(1, 16, 16, (35, 21), 3, 2, ((0, 3), (2, 1)), groups=4)),
        full(Layer(1, 32, 32, (19, 20), 3, (2, 1), 2, (1, 2), groups=16)),
        full(Layer(2, 144, 144, (19, 20), groups=144)),
        full(Layer(2, 64, 64, (19, 20), groups=64)),
        full(Layer(2, 96, 96, (7, 30), groups=3)),
        full(Layer(2, 32, 32, (700,), 5, 1, 4, groups=8)),
        full(Layer(2, 32, 32, (40, 1), (2, 1), 1, 0, groups=8)),
        full(Layer(1, 32, 32, (1, 1), 3, 1, 9, groups=8)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "weights"), [(np.float16, "last"), full(bfloat16, "reversed")])
def test_any_geometry(device, layer, dtype, weights):
    with nbkern.options(sms=1):  # so that a block takes several tiles
        report, _ = check_forward(device, layer, dtype, ("last", weights, "last"))
    assert (report.path, kernels_of(report)) == ("sm80", ["convolve_windows"])


@pytest.mark.full
@pytest.mark.parametrize("groups", [8, 64, 2])
def test_the_gradient_of_x(device, groups):
    report, _ = check_backward(device, Layer(2, 64, 64, (9, 7), groups=groups), wanted=["x"])
    assert kernels_of(report) == ["convolve_windows", "mend_edges"]


@pytest.mark.parametrize("groups", [8, full(32), full(16), full(4), full(2)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_and_infinity_change_no_bit_of_another_group(device, groups):
    layer = Layer(2, 32, 32, (6, 7), groups=groups)
    x, weight, _ = layer.drawn()
    _, before = check_forward(device, layer, arrays=(x, weight))
    x[0, 5, 2, 3], x[1, 18, 0, 0], weight[30, 0, 1, 1] = np.nan, np.inf, -np.inf
    report, got = check_forward(device, layer, arrays=(x, weight))
    expected = layer.forward(x, weight)
    np.testing.assert_array_equal(got, np.where(np.isfinite(expected), before, expected))
    assert kernels_of(report) == ["convolve_windows"]


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_an_epilogue(device, dtype):
    layer, rng = Layer(2, 48, 48, (5, 7), groups=6), np.random.default_rng(1)
    bias, residual = (random_array(rng, shape, np.float16) * 8 for shape in (48, layer.shapes[2]))
    x, weight, _ = layer.drawn()
    arrays = held(x).array, held(weight).array, bias
    keywords = layer.keywords | {"residual": held(residual).array, "activation": "relu", "dtype": dtype}
    assert kernels_of(nbkern.explain(nbkern.conv2d, *arrays, **keywords)) == ["convolve_windows"]
    expected = np.maximum(layer.forward(x, weight) + bias[:, None, None] + residual, 0)
    np.testing.assert_allclose(nbkern.to_host(nbkern.conv2d(*arrays, **keywords)), expected, rtol=1e-3, atol=1e-4)
