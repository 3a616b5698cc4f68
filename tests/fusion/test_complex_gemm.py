"""`gemm` of complex numbers against complex128."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import random_array
from support.marks import full

import nbkern
from nbkern.launch import entry

M, N, K = 20, 24, 16
ALPHA, BETA = 0.5 - 2j, -1.25 + 0.75j


def draw(*shapes, dtype=np.complex64):
    rng = np.random.default_rng(0)
    return [np.asarray(random_array(rng, shape, dtype)) for shape in shapes or ((M, K), (K, N), (M, N))]


def assert_gemm(got, a, b, c=0, alpha=1, beta=1, bias=0):
    a, b, c, alpha, beta, bias = (np.asarray(it, np.complex128) for it in (a, b, c, alpha, beta, bias))
    expected = alpha * (a @ b) + beta * c + bias
    magnitude = abs(alpha) * (abs(a) @ abs(b)) + abs(beta * c) + abs(bias)
    assert got.shape == expected.shape
    assert (abs(got - expected) <= 8 * np.finfo(got.dtype).eps * magnitude).all()


@pytest.mark.parametrize("dtype", [np.complex64, full(np.complex128)])
@pytest.mark.parametrize("layout", [it if it == "contiguous" else full(it) for it in LAYOUTS])
def test_any_layout(device, dtype, layout):
    values = draw((M, K), (K, N), (M, N), (N,), dtype=dtype)
    (a, b, c, bias), out = (Guarded.holding(it, layout).array for it in values), Guarded((M, N), dtype, layout)
    keywords = {"alpha": ALPHA, "beta": BETA, "bias": bias, "out": out.array}
    report = nbkern.explain(nbkern.gemm, a, b, c, **keywords)
    assert [it.purpose for it in report.launches].count("scale and add") == 1
    assert nbkern.gemm(a, b, c, **keywords) is out.array
    assert_gemm(out.read(), *values[:3], ALPHA, BETA, values[3])


def test_new_numbers_take_the_short_way(device, monkeypatch):
    values = draw()
    a, b, c = map(nbkern.to_device, values)
    for step, number in enumerate((1 + 2j, 3 - 1j, 0.5 + 0.25j, 2 + 7j, -3 - 0.1j, np.complex64(1.5 - 3j))):
        if step == 4:
            monkeypatch.setattr(entry, "perform", None)
        found = nbkern.gemm(a, b, c, alpha=number, beta=number * 1j)
        assert_gemm(nbkern.to_host(found), *values, number, number * 1j)


def test_a_graph_reads_factors_from_the_device(device):
    values, factors = draw(), nbkern.to_device(np.zeros(2, np.complex64))
    graph = nbkern.capture(nbkern.gemm, *map(nbkern.to_device, values), alpha=factors[0], beta=factors[1])
    factors[:] = [ALPHA, BETA]
    assert_gemm(nbkern.to_host(graph()), *values, ALPHA, BETA)


@pytest.mark.parametrize("zero", [0, 0j, full(np.zeros((), np.complex64))], ids=repr)
def test_a_factor_of_zero_hides_nan(device, zero):
    a, b, c = draw()
    assert_gemm(nbkern.gemm(a * np.nan, b, c, alpha=zero, beta=BETA), a, b, c, 0, BETA)
    assert_gemm(nbkern.gemm(a, b, c * np.nan, alpha=ALPHA, beta=zero), a, b, alpha=ALPHA)


def test_a_real_factor_keeps_an_infinity(device):
    a, b, c = draw()
    c[1, 2] = complex(np.inf, 3)
    found = nbkern.gemm(a, b, c, beta=-2)[1, 2]
    assert found.real == -np.inf and found.imag == pytest.approx((a @ b)[1, 2].imag - 6, rel=1e-5)


@pytest.mark.parametrize("rows", [slice(M), full(slice(M, 0, -1))], ids=str)
def test_out_may_be_c_or_overlap_it(device, rows):
    a, b, whole = draw((M, K), (K, N), (M + 1, N))
    guarded = Guarded.holding(whole)
    keywords = {"alpha": ALPHA, "beta": BETA, "out": guarded.array[rows]}
    report = nbkern.explain(nbkern.gemm, a, b, guarded.array[:M], **keywords)
    assert (report.launches[-1].purpose == "scale and add") == (rows == slice(M))
    nbkern.gemm(a, b, guarded.array[:M], **keywords)
    assert_gemm(guarded.read()[rows], a, b, whole[:M], ALPHA, BETA)


@pytest.mark.full
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 1, M, K), (3, K, N), (3, 1, N)),
        ((K,), (K, N), (N,)),
        ((M, K), (K,), (M,)),
        ((K,), (K,), ()),
        ((M, 0), (0, N), (M, 1)),
        ((0, K), (K, N), (N,)),
        ((2, 300), (300, 200), (2, 200)),
    ],
    ids=str,
)
def test_any_shape(device, shapes):
    values = draw(*shapes)
    assert_gemm(np.asarray(nbkern.gemm(*values, alpha=ALPHA, beta=BETA)), *values, ALPHA, BETA)


@pytest.mark.full
@pytest.mark.parametrize(
    ("types", "dtype", "result"),
    [
        ("float32 complex64 float16", None, "complex64"),
        ("complex64 float64 int8", None, "complex128"),
        ("complex64 complex64 complex128", None, "complex64"),
        ("float32 float32 complex64", "complex64", "complex64"),
        ("complex128 complex128 complex128", "complex64", "complex64"),
    ],
)
def test_the_matrices_or_dtype_decide_the_type(device, types, dtype, result):
    values = [draw(shape, dtype=it)[0] for shape, it in zip(((M, K), (K, N), (M, N)), types.split(), strict=True)]
    found = nbkern.gemm(*values, alpha=np.complex128(ALPHA), beta=BETA, dtype=dtype)
    assert found.dtype == result
    assert_gemm(found, *values, ALPHA, BETA)


@pytest.mark.parametrize(
    ("dtype", "change", "error", "message"),
    [
        (np.float32, {"alpha": 1j}, TypeError, "alpha is complex, but the product is float32"),
        (np.float32, {"beta": np.complex64(2)}, TypeError, "beta is complex"),
        (np.float32, {"c": np.ones(N, np.complex64)}, TypeError, "c is complex"),
        (np.complex64, {"activation": "relu"}, TypeError, "an activation needs a real one"),
        (np.complex64, {"alpha": 1e39j}, ValueError, "alpha is 1e\\+39; it must be in the range of float32"),
        (np.complex64, {"alpha": np.ones(2, np.complex64)}, ValueError, "alpha has shape"),
        (np.complex64, {"c": None, "beta": 1j}, ValueError, "no c for it to multiply"),
        (np.complex64, {"c": np.ones((M, 3), np.complex64)}, ValueError, "c has shape"),
        (np.complex64, {"bias": 1.0}, ValueError, "bias is a number"),
        (np.complex64, {"bias": 1j}, ValueError, "bias has shape"),
    ],
)
def test_refusals(device, dtype, change, error, message):
    (a, b, c), out = draw(dtype=dtype), Guarded((M, N), dtype)
    with pytest.raises(error, match=message):
        nbkern.gemm(a, b, **{"c": c, "out": out.array} | change)
    out.assert_untouched()
