"""A weight's product with a few rows, which is one launch of a kernel of its own on Hopper."""

from dataclasses import replace

import numpy as np
import pytest
from support.arrays import Guarded
from support.cards import assert_clean, compiled_for, unfilled
from support.checking import assert_product, bfloat16, kernels_of, random_array
from support.marks import full
from support.packed import FORMATS, check_linear, random_codes

import nbkern
from nbkern.plan.card import H100


@pytest.fixture
def small_dense(monkeypatch):
    monkeypatch.setattr("nbkern.ops.gemm.gemv._FEWEST_DENSE", 0)


def normal(*shape, dtype=np.float16, seed=2):
    return random_array(np.random.default_rng(seed), shape, dtype)


def by_gemv(function, *arguments, **keywords):
    with nbkern.options(arch="sm90"):
        assert kernels_of(nbkern.explain(function, *arguments, **keywords)) == ["gemv"]
        return function(*arguments, **keywords)


@pytest.mark.parametrize(
    ("format", "group", "has_zeros", "scales", "dtype", "rows"),
    [
        ("int4", 128, False, bfloat16, bfloat16, 3),
        full("int4", 256, True, np.float16, np.float16, 1),
        full("int4", 64, True, bfloat16, bfloat16, 7),
        full("int4", 32, True, np.float32, np.float16, 2),
        full("int8", None, False, bfloat16, bfloat16, 8),
        full("int8", 64, True, np.float32, bfloat16, 13),
        full("int8", 32, True, np.float16, np.float16, 4),
        full("fp8", None, False, np.float32, bfloat16, 16),
        full("mxfp4", 32, False, None, bfloat16, 4),
    ],
    ids=str,
)
def test_ragged_edges(device, format, group, has_zeros, scales, dtype, rows):
    """Five bands leave a warp idle, and the ring goes round."""
    codes = random_codes((139, 2072), format, group, scales=scales, has_zeros=has_zeros)
    with nbkern.options(sms=1):
        assert kernels_of(check_linear(device, "sm90", codes, rows, dtype, result=np.float32)) == ["gemv"]


@pytest.mark.full
@pytest.mark.parametrize("shape", [(1, 8), (9, 40), (1100, 136), pytest.param((50257, 576), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_odd_shapes(device, shape, layout):
    with nbkern.options(sms=2):
        report = check_linear(device, "sm90", random_codes(shape), 3, layouts=("padded", layout))
    assert kernels_of(report) == ["gemv"]


@pytest.mark.full
@pytest.mark.parametrize("dtype", [bfloat16, np.float16], ids=lambda it: it.__name__)
@pytest.mark.parametrize("format", FORMATS)
def test_each_weight_is_exact(device, format, dtype):
    codes = random_codes((256, 32), format, 128, scales=dtype, has_zeros="int" in format)
    weight, x = codes.packed(), np.eye(32, dtype=dtype)
    got = [by_gemv(nbkern.linear, x[first : first + 4], weight, dtype=np.float32) for first in range(0, 32, 4)]
    np.testing.assert_array_equal(np.concatenate(got), codes.weights.T)


@pytest.mark.parametrize("rows", [5, full(1), full(16)])
def test_a_dense_weight_with_an_infinity(device, small_dense, rows):
    x, weight = normal(rows, 328), normal(75, 328, seed=3)
    weight[74, 327] = np.inf
    given, out = [Guarded.holding(it, "padded") for it in (x, weight)], Guarded((rows, 75), np.float16, "padded")
    by_gemv(nbkern.linear, *(it.array for it in given), out=out.array)
    assert_product(out.read()[:, :74], x, weight[:74].T)
    np.testing.assert_array_equal(out.read()[:, 74], np.inf * x[:, 327])


@pytest.mark.parametrize("format", ["int4", full("int8"), full("mxfp4"), full(None)])
def test_a_gate_is_one_launch(device, small_dense, format):
    pair, x = [random_codes((75, 328), format or "int4", seed=seed) for seed in (0, 1)], normal(3, 328)
    numbers = [it.weights if format else it.weights.astype(x.dtype) for it in pair]
    weights = [it.packed() for it in pair] if format else numbers
    with nbkern.options(sms=2):
        got = by_gemv(nbkern.gated_linear, x, *weights, activation="relu", dtype=np.float32)
    gate, up = (x.astype(float) @ it.T.astype(float) for it in numbers)
    np.testing.assert_allclose(got, gate.clip(0) * up, atol=1e-5 * np.abs(gate * up).max())


@nbkern.epilogue
def shifted_and_bare(total, shift: nbkern.PerRow) -> tuple[nbkern.PerElement, nbkern.PerElement]:
    return total + shift, total


@pytest.mark.full
def test_epilogues(device):
    codes, x, bias, residual, shift = random_codes((72, 200)), normal(4, 200), normal(72), normal(4, 72), normal(4)
    weight, sums = codes.packed(), x.astype(float) @ codes.weights.T
    got = [by_gemv(nbkern.linear, x, weight, bias, activation="relu", residual=residual, dtype=np.float32)]
    got += by_gemv(nbkern.matmul, x, weight.T, epilogue=shifted_and_bare(shift=shift), dtype=np.float32)
    np.testing.assert_allclose(got, [(sums + bias).clip(0) + residual, sums + shift[:, None], sums], atol=1e-4)


@pytest.mark.full
def test_weights_of_two_kinds_are_multiplied_in_turn(device):
    first, x = random_codes((40, 256)), normal(2, 256)
    for second in (replace(first, format="int8"), random_codes((40, 256), has_zeros=True)):
        weights = first.packed(), second.packed()
        assert kernels_of(nbkern.explain(nbkern.gated_linear, x, *weights)) == ["gemv", "gemv"]
        expected = (x.astype(float) @ first.weights.T) * (x.astype(float) @ second.weights.T)
        got = nbkern.gated_linear(x, *weights, activation=None, dtype=np.float32)
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.gpu
def test_a_dense_weight_that_the_previous_kernel_writes():
    x, first, second = (nbkern.to_device(normal(rows, 2048, seed=rows)) for rows in (2, 4096, 4097))
    weight = first.copy()

    def step():
        nbkern.linear(second[:4096, :64], first[:2048, :64], out=weight)
        return by_gemv(nbkern.linear, x, weight, dtype=np.float32)

    assert_product(nbkern.to_host(step()), nbkern.to_host(x), nbkern.to_host(weight).T)


@pytest.mark.full
@pytest.mark.parametrize(
    ("format", "rows"), [*((it, 8) for it in (*FORMATS, None)), *((it, 16) for it in ("int8", "fp8", None))]
)
def test_nothing_is_lost_to_ptxas(small_dense, format, rows):
    with nbkern.options(device="emulator"):
        x, dense = (unfilled((it, 128), bfloat16) for it in (rows, 128))
        weight = random_codes((128, 128), format, has_zeros="int" in format).packed() if format else dense
    for call in (lambda: nbkern.linear(x, weight, residual=x), lambda: nbkern.gated_linear(x, weight, weight)):
        report, (image,) = compiled_for(H100, call)
        assert kernels_of(report) == ["gemv"]
        assert_clean(image, H100)


@pytest.mark.parametrize("format", ["int4", full("int8"), full("fp8")])
@pytest.mark.parametrize("size", [2.0**126, 2.0**-110])
def test_extreme_vectors(device, format, size):
    """Their sums with the codes alone would leave float32's range."""
    values = np.abs(normal(16, 256, dtype=np.float32)) / 1024
    weight, x = nbkern.pack_weight(values.astype(bfloat16), format, group=128), np.full((1, 256), size, bfloat16)
    meant = nbkern.to_host(weight.unpack(np.float32)).astype(np.float64).sum(1) * size
    np.testing.assert_allclose(by_gemv(nbkern.linear, x, weight, dtype=np.float32)[0], meant, rtol=2**-8)
