"""Shapes and values at which a fused layer's shortcuts must not be taken, and numbers that it cannot take."""

import math

import numpy as np
import pytest
from support.arrays import Guarded, place_of
from support.checking import bfloat16, random_array

import nbkern
from nbkern import GemmConfig


def run(device, function, shape, dtype, *arguments, **keywords):
    """The result as float64, and `explain`'s report."""
    out = Guarded(shape, dtype)
    report = nbkern.explain(function, *arguments, out=out.array, **keywords)
    function(*arguments, out=out.array, **keywords)
    assert report.device == place_of(out.array) == device
    return out.read().astype(float), report


@pytest.mark.parametrize(
    ("a_shape", "columns"), [((16,), 40), ((1, 16), 40), pytest.param((1, 16), 1, marks=pytest.mark.full)], ids=str
)
def test_matrices_that_share_a_row_each_have_their_own_softmax(device, a_shape, columns):
    rng = np.random.default_rng(0)
    query, keys = random_array(rng, a_shape, np.float16), random_array(rng, (3, columns, 16), np.float16)
    weights = np.exp(query.astype(float) @ keys.astype(float).swapaxes(1, 2))
    got, report = run(device, nbkern.gemm_softmax, weights.shape, np.float16, query, nbkern.to_device(keys).mT)
    assert any("one kernel" in reason for reason in report.reasons)
    np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True), rtol=1e-3, atol=1e-7)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gamma", "beta"])
def test_a_gain_or_shift_that_varies_only_from_matrix_to_matrix_is_not_folded(device, name):
    rng = np.random.default_rng(0)
    a, b0, b1 = (random_array(rng, shape, bfloat16) for shape in ((2, 40, 16), (16, 24), (24, 16)))
    given = {"gamma": np.ones(24, np.float32), "beta": np.zeros(24, np.float32), name: np.float32([[1], [3]])}
    hidden = a.astype(float) @ b0.astype(float)
    normal = (hidden - hidden.mean(-1, keepdims=True)) / np.sqrt(hidden.var(-1, keepdims=True) + 1e-5)
    expected = (normal * given["gamma"][..., None, :] + given["beta"][..., None, :]) @ b1.astype(float)
    got, _ = run(device, nbkern.gemm_layernorm_gemm, expected.shape, bfloat16, a, b0, b1=b1, **given)
    np.testing.assert_allclose(got, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_constant_row_is_normalized_to_zeros_though_its_sum_is_inexact(device, dtype):
    rng = np.random.default_rng(0)
    b0, b1 = random_array(rng, (8, 100), dtype), random_array(rng, (100, 8), dtype)
    residual = np.repeat(1000 * random_array(rng, (80, 1), np.float32), 100, axis=1)
    arguments = np.zeros((80, 8), dtype), b0, np.ones(100, dtype), None, b1
    config = GemmConfig(tile=(64, 64), swap=False)
    got, _ = run(device, nbkern.gemm_layernorm_gemm, (80, 8), dtype, *arguments, residual=residual, config=config)
    np.testing.assert_array_equal(got, 0)


@pytest.mark.parametrize("number", [1e300, -(10**400)], ids=["float", "int"])
@pytest.mark.parametrize("name", ["alpha", "scale", "eps"])
def test_a_number_beyond_float32_is_refused_by_name(device, name, number):
    x = np.ones((8, 8), np.float16)
    function, arguments = {
        "alpha": (nbkern.gemm, (x, x)),
        "scale": (nbkern.gemm_softmax, (x, x)),
        "eps": (nbkern.gemm_layernorm_gemm, (x, x, x[0], None, x)),
    }[name]
    with pytest.raises(ValueError, match=f"^{name} is"):
        function(*arguments, **{name: number})


def test_numbers_that_compare_equal_are_told_apart_and_a_nan_is_bound_like_any_other(device, monkeypatch):
    @nbkern.epilogue
    def inverse(acc, *, of: nbkern.Scalar = 4.0):
        return 1 / of

    def inverse_of(**operands):
        return nbkern.to_host(nbkern.matmul(empty, empty.T, epilogue=inverse(**operands))).item()

    empty = nbkern.to_device(np.ones((1, 0), np.float32))
    assert [inverse_of(of=zero) for zero in (0.0, -0.0, 0.0)] == [math.inf, -math.inf, math.inf]
    assert inverse_of() == 0.25
    assert all(math.isnan(inverse_of(of=float("nan"))) for _ in range(3))
    monkeypatch.setattr("nbkern.launch.entry.Call", None)
    monkeypatch.setattr("nbkern.ops.functions.versions.Snapshot", None)
    assert math.isnan(inverse_of(of=float("nan")))
