"""`linear` and `gated_linear` with an RMSNorm on the way in."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import bfloat16, kernels_of, random_array
from support.marks import full
from support.packed import random_codes

import nbkern


@pytest.fixture(autouse=True)
def small_dense(monkeypatch):
    monkeypatch.setattr("nbkern.ops.gemm.gemv._FEWEST_DENSE", 0)


def check(function, formula, x, weights, exact, kernels, gain_dtype=None):
    gain = random_array(np.random.default_rng(1), x.shape[-1:], gain_dtype or x.dtype)
    given, out = (
        Guarded.holding(x, "padded"),
        Guarded.holding(np.full((*x.shape[:-1], len(exact[0])), np.nan, np.float32), "padded"),
    )
    keywords = {"rms_weight": gain, "rms_eps": 0.5, "out": out.array}
    with nbkern.options(sms=2):
        assert kernels_of(nbkern.explain(function, given.array, *weights, **keywords))[: len(kernels)] == kernels
        function(given.array, *weights, **keywords)
    wide = x.astype(np.float64)
    normalized = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.5) * gain.astype(np.float64)
    meant = formula(*(normalized @ it.astype(np.float64).T for it in exact))
    np.testing.assert_allclose(out.read(), meant, atol=2**-7 * np.abs(meant).max())
    given.assert_untouched()


@pytest.mark.parametrize(
    ("shape", "dtype", "gain_dtype", "kernels"),
    [
        ((3, 1, 520), bfloat16, None, ["gemv"]),
        full((4200,), np.float16, np.float32, ["gemv"]),
        full((4, 4096), bfloat16, None, ["gemv"]),
        full((5, 64), bfloat16, None, ["norm", "gemv"]),
        full((2, 30, 64), np.float16, None, ["norm"]),
        full((3, 33), np.float32, np.float64, ["norm"]),
    ],
    ids=str,
)
def test_linear(device, shape, dtype, gain_dtype, kernels):
    x, weight = (random_array(np.random.default_rng(0), it, dtype) for it in (shape, (75, shape[-1])))
    check(nbkern.linear, lambda it: it, x, [weight], [weight], kernels, gain_dtype)


@pytest.mark.full
def test_gated_linear_with_packed_weights(device):
    codes = random_codes((70, 640), "int4", 128, scales=bfloat16)
    x = random_array(np.random.default_rng(0), (2, 640), bfloat16)
    check(
        nbkern.gated_linear,
        lambda a, b: a * b / (1 + np.exp(-a)),
        x,
        [codes.packed()] * 2,
        [codes.weights] * 2,
        ["gemv"],
    )


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"rms_weight": np.ones(7)}, ValueError, r"rms_weight has shape \(7,\)"),
        ({"rms_weight": np.ones(8, int)}, TypeError, "rms_weight has dtype int64"),
        ({"rms_weight": 2.0}, TypeError, "rms_weight"),
        ({"rms_weight": np.ones(8), "rms_eps": -1}, ValueError, "rms_eps is -1"),
    ],
)
def test_refusals(device, keywords, error, message):
    with pytest.raises(error, match=message):
        nbkern.linear(np.ones((2, 8)), np.ones((3, 8)), **keywords)
