"""The derivatives that the compiler makes of plain functions, against differences of those functions on the host."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from support.arrays import place_of
from support.marks import full

import nbkern
from nbkern import fast, tile
from nbkern.ops.layers.functions import through_activation
from nbkern.plan.derivatives import gradients, slopes

TABLE = np.array([0.5, -2.0, 3.0])


def on_device(device, function, *operands):
    """Its results, as rows. The operands are strided, so that the kernel holds the function few times."""
    spaced = (nbkern.to_device(np.repeat(it, 2))[::2] for it in operands)
    results = nbkern.elementwise(function)(*spaced)
    assert {*map(place_of, results)} == {device}
    return np.array([nbkern.to_host(it) for it in results])


def value_and_slopes(device, function, x, y):
    derivative = slopes(function)

    def all_three(x, y) -> tuple[float, float, float]:
        return derivative(x, y)

    return on_device(device, all_three, x, y)


def by_differences(function, x, y, step=1e-6):
    at = np.vectorize(function, otypes=[float])
    x, y = x.astype(float), y.astype(float)
    return at(x, y), (at(x + step, y) - at(x - step, y)) / (2 * step), (at(x, y + step) - at(x, y - step)) / (2 * step)


def cubed(t, shift=1.0):
    return (t + shift) ** 3


def operators(x, y):
    total = -x * y + x / y - (+x) ** 2 + 3 / x - y / 4 + abs(x - y) + x % y + (x // y) * y + divmod(x, 0.3)[1]
    total *= y
    return total + y**x + 2**x + x**-2 + y**0.5 + x**7 + pow(y, 2.0) + x**0 + cubed(x) - cubed(x, shift=y)


def control_flow(x, y):
    total, pair = 0, (x, 1.0)
    for power in range(1, 4):
        total += x**power if y > 1 else power * y
    for term in (x, 2.0, y):
        total += term * y
    while abs(y) < 3:
        y = y * 1.7
        pair = pair[1], pair[0] * x
    if x < 0 and isinstance(x, float) and y is not None:
        return 5
    total += (x, y, 3.0)[int(4 * x) % 3] + TABLE[int(x > 0.5)] * x
    return total + y + pair[0] + sum((x, y, 1)) * (x in (0.5, y))


def exponentials(x, y):
    total = math.exp(x) + math.exp2(x) + math.expm1(x * y) + math.sqrt(y) + math.pow(y, x) + math.ldexp(x, 3)
    return total + math.log(y) + math.log2(y) + math.log10(y) + math.log1p(y) + math.log(y, 3) + math.log(y, 3 + x)


def angles(x, y):
    total = math.sin(x) + math.cos(y) + math.tan(x) + math.asin(x) + math.acos(x * y / 2) + math.atan(y)
    total += math.sinh(x) + math.cosh(y) + math.tanh(x) + math.asinh(y) + math.acosh(1 + y) + math.atanh(x)
    return total + math.atan2(x, y) + math.hypot(x, y) + math.degrees(x) / 50 + math.radians(y)


def the_rest_of_math(x, y):
    total = math.erf(x) + math.erfc(y) + math.fabs(x) + math.copysign(y, x) + math.fmod(3 * x, y) + math.remainder(y, x)
    total += (math.floor(3 * x) + math.ceil(y) + math.trunc(y) + round(x) + round(y, 1)) * x + float(y)
    total += (math.isnan(x) + math.isinf(y) + math.isfinite(x) + any((x, y)) + all((x, 0.0)) + (not x)) * y
    return total + max(x, y - 1) + min(x, 0.2, y - 1) + max((x, -x, 0.4))


def numpy_functions(x, y):
    total = np.exp(x) + np.maximum(x, y - 1) + np.minimum(x, 0.3) + np.clip(x, -0.5, y - 1) + np.clip(y, None, 1.0)
    total += np.where(x > 0, x * y, 2.0) + np.square(x) + np.abs(x) + np.power(y, x) + np.fmod(3 * x, y)
    return total + (np.sign(x) + np.floor(x) + np.ceil(y) + np.round(y, decimals=1) + np.int32(y)) * y + np.float64(x)


def fast_functions(x, y):
    total = fast.exp(x) + fast.exp2(y) + fast.reciprocal(y) + fast.rsqrt(y) + fast.fma(x, y, x) + fast.fma(2.0, y, 1.0)
    return total + fast.sigmoid(x * y) + fast.silu(x) + fast.gelu(3 * x) + fast.gelu_tanh(y) + 1e-3 * fast.tanh(x)


class Point(NamedTuple):
    across: float
    down: float


@dataclass(frozen=True)
class Gate:
    gain: float

    def __call__(self, x, y):
        return tile.select(x > 0, self.gain * fast.silu(x) * y, 1.0)


GATE = Gate(3.0)


def records(x, y):
    def inner(t):
        return t * y

    point = Point(x, 2.0) if x > 0.5 else Point(1, y)
    return point.across * point.down + inner(x) + GATE(x, y)


def with_no_source():
    exec("def typed(x, y):\n    return x * math.exp(y) if x > 0 else y", scope := {"math": math})
    return scope["typed"]


FUNCTIONS = operators, control_flow, exponentials, angles, the_rest_of_math, numpy_functions, fast_functions, records
CASES = [
    (function, dtype) if function is control_flow and dtype == np.float64 else full(function, dtype)
    for function in (*FUNCTIONS, with_no_source())
    for dtype in (np.float64, np.float32)
]


@pytest.mark.parametrize(("function", "dtype"), CASES)
def test_slopes_agree_with_differences(device, function, dtype):
    rng = np.random.default_rng(3)
    x, y = (rng.uniform(0.2, 0.9, 48) * rng.choice([-1, 1], 48)).astype(dtype), rng.uniform(0.3, 1.8, 48).astype(dtype)
    tolerance = 1e-7 if dtype == np.float64 else 2e-5
    expected = by_differences(function, x, y)
    np.testing.assert_allclose(value_and_slopes(device, function, x, y), expected, rtol=tolerance, atol=tolerance)


def test_kinks_and_branches_that_are_not_taken(device):
    def kinks(x, y):
        rectified = x if x > 0 else 0.0
        return (
            *(max(x, y), min(x, 0.0, y), abs(x), np.maximum(x, y), np.clip(x, 0.0, 1.0), np.sign(x), x**y),
            *(math.sqrt(rectified), math.sqrt(max(x - 1, 0.0)) + y, np.where(x > 0, math.log(x), y), max(x**0.5, 1.0)),
        )

    def by_x(x, y) -> tuple[(float,) * 11]:
        return (
            *(along(0, x, y), along(1, x, y), along(2, x, y), along(3, x, y), along(4, x, y), along(5, x, y)),
            *(along(6, x, y), along(7, x, y), along(8, x, y), along(9, x, y), along(10, x, y)),
        )

    def along(place, x, y):
        return backward(place, x, y)[1]

    backward = slopes(lambda place, x, y: kinks(x, y)[place], wanted=(1,))
    got = on_device(device, by_x, np.float32([0]), np.float32([0]))
    np.testing.assert_array_equal(got[:, 0], [0.5, np.float32(1 / 3), 0, 0.5, 1, 0, 0, 0, 0, 0, 0])


@pytest.mark.full
def test_a_sigmoid_that_is_spelled_out_has_a_slope_where_its_exponential_overflows(device):
    def both(x, y):
        return x / (1 + math.exp(-x)) + fast.reciprocal(1 + fast.exp(-y))

    x = np.float32([-200, -90, 0, 200])
    np.testing.assert_allclose(value_and_slopes(device, both, x, x)[1:], [[0, 0, 0.5, 1], [0, 0, 0.25, 0]], atol=1e-6)


def test_gradients_of_several_results_add_up_and_skip_what_does_not_depend(device):
    def three(x, n, scale=None, *, y):
        return x * y * n, 0.0 if x < 0 else x, math.sqrt(abs(y))

    def backward(x, y, grad) -> tuple[float, float, float, float]:
        results, of_x, of_n, _, of_y = gradients(three)((2.0, grad, None), x, 3, None, y=y)
        return results[0], of_x, of_n, of_y

    got = on_device(device, backward, *np.float32([[-1, 2], [5, 0], [np.inf, 7]]))
    np.testing.assert_array_equal(got, [[-15, 0], [30, 7], [0, 0], [-6, 12]])


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _of_gelu_tanh(x):
    inner, rate = np.sqrt(8 / np.pi) * (x + 0.044715 * x**3), np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x**2)
    return _sigmoid(inner) * (1 + x * _sigmoid(-inner) * rate)


SLOPES = {
    "relu": lambda x: x > 0,
    "sigmoid": lambda x: _sigmoid(x) * _sigmoid(-x),
    "tanh": lambda x: 4 * _sigmoid(2 * x) * _sigmoid(-2 * x),
    "silu": lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "gelu": lambda x: np.vectorize(math.erfc)(-x / 2**0.5) / 2 + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
    "gelu_tanh": _of_gelu_tanh,
}


@pytest.mark.parametrize("dtype", [np.float32, full(np.float64)])
@pytest.mark.parametrize("name", ["gelu", *(full(name) for name in SLOPES if name != "gelu")])
def test_an_activations_slope_is_accurate_in_its_tails(device, name, dtype):
    sizes = np.concatenate([np.linspace(0, 12, 193), [20, 35, 80, 100, 800, 1e15, 1e30]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)[:, None]
    one = nbkern.to_device(np.ones((1, 1), dtype))
    result = nbkern.matmul(x, one, epilogue=through_activation(name)(grad=one))
    assert place_of(result) == device
    got, right = nbkern.to_host(result)[:-1], SLOPES[name](x[:-1].astype(float))
    assert np.isnan(nbkern.to_host(result)[-1, 0]) == (name != "relu")
    unit, is_far = np.finfo(dtype).eps, abs(x[:-1]) > 2
    np.testing.assert_allclose(got, right, rtol=0, atol=6 * unit)
    np.testing.assert_allclose(got[is_far], right[is_far], rtol=1e-12 + 200 * unit, atol=1e3 * np.finfo(dtype).tiny)


def with_lgamma(x, y):
    scaled = x * math.lgamma(y)
    return scaled + 1


def with_a_conversion(x, y):
    return tile.convert(y, tile.float32) * x


def with_a_derivative(x, y):
    return slopes(cubed)(y, 1.0)[1] * x


@pytest.mark.parametrize("function", [with_lgamma, full(with_a_conversion), full(with_a_derivative)])
def test_what_cannot_be_differentiated_is_refused_at_its_line(device, function):
    x = np.float32([1.5, 4.0])
    line = function.__code__.co_firstlineno + 1
    with pytest.raises(nbkern.Error, match=rf"(?s)py:{line} in {function.__name__}: .*cannot be differentiated"):
        value_and_slopes(device, function, x, x)
    along_x = slopes(function, wanted=(0,))
    got = on_device(device, lambda x: (along_x(x, x)[0], along_x(x, x)[1]), x)
    np.testing.assert_allclose(got[1] * x + (function is with_lgamma), got[0], rtol=1e-6)
