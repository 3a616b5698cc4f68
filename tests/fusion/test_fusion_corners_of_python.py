"""What a user of NumPy writes in a function."""

import numpy as np
import pytest
from numpy import exp
from support.arrays import place_of
from support.kernels import computes_in_float64

import nbkern
from nbkern import PerElement

ROOT, HALF, THREE = np.sqrt(2 / np.pi), np.float16(0.5), np.int64(3)
VALUES = np.array([[-2.5, -0.3, 0.0, 0.5, 1.5, 2.5, 2.46, 17.0, 1e15, np.nan]])


def applied(device, function, x):
    """To the elements of x, beside a sum of no terms, which takes one small kernel. Also gives its PTX."""
    a, b = (nbkern.to_device(np.ones(shape, x.dtype)) for shape in ((x.shape[0], 0), (0, x.shape[1])))
    epilogue = nbkern.epilogue(function)(x=x)
    results = nbkern.matmul(a, b, epilogue=epilogue)
    assert {*map(place_of, results)} == {device}
    return [nbkern.to_host(it) for it in results], nbkern.explain(nbkern.matmul, a, b, epilogue=epilogue).ptx


def common(acc, x: PerElement):
    return x * ROOT + HALF * THREE, np.maximum(0, x) + exp(-x), np.round(x * 1e4), np.round(x, 1)


def rarer(acc, x: PerElement):
    bounded = np.minimum(x, 1) + np.clip(x, -1, 2) + np.clip(x, None, 1)
    chosen = np.where(x > 0, 1, 0.5) * np.sign(x) + np.square(x) + np.power(np.abs(x), 0.3)
    return bounded, chosen, np.arctan(x) + np.sqrt(np.log1p(np.abs(x))) + np.floor(x), np.rint(x)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (common, np.float32),
        pytest.param(common, np.float64, marks=pytest.mark.full),
        pytest.param(rarer, np.float32, marks=pytest.mark.full),
    ],
)
def test_numpys_scalars_and_functions_stay_in_the_type_of_the_sums(device, function, dtype):
    x = VALUES.astype(dtype)
    results, ptx = applied(device, function, x)
    for got, expected in zip(results, function(0, x.astype(float)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=8 * np.finfo(dtype).eps)
    assert computes_in_float64(ptx) == (dtype == np.float64)


@pytest.mark.full
def test_round_takes_ties_to_even_and_keeps_what_no_integer_holds(device):
    def rounded(acc, x: PerElement):
        return round(x), round(x, -1), round(x * 1e-30, -20)

    (ones, tens, underflowing), _ = applied(device, rounded, np.float32([[0.5, 1.5, -2.5, 26, 1e30, -np.inf, np.nan]]))
    np.testing.assert_array_equal(ones, np.float32([[0, 2, -2, 26, 1e30, -np.inf, np.nan]]))
    np.testing.assert_allclose(tens, [[0, 0, 0, 30, 1e30, -np.inf, np.nan]], rtol=3e-7)
    np.testing.assert_array_equal(underflowing, [[0, 0, 0, 0, 0, -np.inf, np.nan]])


@pytest.mark.full
def test_an_edit_of_a_keyword_default_or_a_class_attribute_is_noticed(device):
    class Gains:
        outer = 2.0

    def helper(x, *, gain=1.0):
        return x * gain

    @nbkern.epilogue
    def by_default(acc):
        return helper(acc + 1)

    @nbkern.epilogue
    def by_class(acc):
        return acc + Gains.outer

    def results():
        return [nbkern.to_host(nbkern.matmul(empty, empty.T, epilogue=it)).item() for it in (by_default, by_class)]

    empty = nbkern.to_device(np.ones((1, 0), np.float32))
    assert results() == [1, 2]
    helper.__kwdefaults__["gain"], Gains.outer = 5.0, 7.0
    assert results() == [5, 7]


def with_a_missing_ufunc(acc, x: PerElement):
    y = x + 1
    return np.logaddexp(x, y), y


def with_a_list(acc, x: PerElement):
    y = x + 1
    return sorted((x, 1.0))[0], y


@pytest.mark.parametrize(
    ("function", "message"),
    [(with_a_missing_ufunc, r"return np.logaddexp.*\nnumpy.logaddexp cannot run"), (with_a_list, r"return sorted\(")],
)
def test_what_cannot_run_is_told_at_the_users_line(device, function, message):
    with pytest.raises(nbkern.Error, match=message):
        applied(device, function, VALUES.astype(np.float32))
