"""Known inputs on which a function's arithmetic must be Python's, through the public calls."""

import enum
import math
from dataclasses import dataclass

import numpy as np
import pytest
from support.arrays import place_of
from support.attention import on_every_path_if_full, random_qkv
from support.kernels import computes_in_float64
from support.marks import full

import nbkern
from nbkern import PerColumn, Scalar, fast, tile
from nbkern.launch import cache


class Level(enum.IntEnum):
    LOW = 2
    HIGH = 5


LOW = Level.LOW


def applied(device, function, dtype=np.float32, **operands):
    """Each result as a row, beside a sum of no terms, which takes one small kernel."""
    columns = max(np.size(it) for it in operands.values())
    a, b = (nbkern.to_device(np.ones(shape, dtype)) for shape in ((1, 0), (0, columns)))
    marked = nbkern.epilogue(function) if not hasattr(function, "__wrapped__") else function
    results = nbkern.matmul(a, b, epilogue=marked(**operands))
    assert {*map(place_of, results)} == {device}
    return np.concatenate([nbkern.to_host(it) for it in results])


def in_python(function, dtype=np.float32, **operands):
    columns = zip(*(it.tolist() for it in np.broadcast_arrays(*operands.values())), strict=True)
    return np.array([function(0.0, **dict(zip(operands, it, strict=True))) for it in columns], dtype).T


def assert_as_python(device, function, dtype=np.float32, **operands):
    expected = in_python(function, dtype, **operands)
    np.testing.assert_array_equal(applied(device, function, dtype, **operands), expected, strict=True)


def dividing(x, y):
    return math.floor(x / 33), x % y, x // y, math.sqrt(x), math.log(y * y, 2) if y == 8 else 0


def spelled(x):
    return x in (0.5, 1.0), max((x, 0.75, -x)), Level.HIGH * (x > LOW), float(np.float16(x / 3)), sum((x, x, 1))


DIVIDENDS, DIVISORS = np.float32([33, 66, 1e9, 100, 0.5, 1, 7]), np.float32([3, -7, 7, 0.1, 8, -1e-3, 2])


@pytest.mark.parametrize("dtype", [np.float32, full(np.float64)])
def test_floats_in_a_function(device, dtype):
    def function(acc, x: PerColumn, y: PerColumn) -> tuple[(float,) * 10]:
        return dividing(x, y) + spelled(x)

    got = applied(device, function, dtype, x=DIVIDENDS, y=DIVISORS)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got, in_python(function, dtype, x=DIVIDENDS, y=DIVISORS))
    assert (got[0, 0], got[0, 1], got[1, 2], got[2, 3]) == (1, 2, 6, 999)


def test_a_kernel_divides_and_widens_alike(device):
    on_floats, on_one = tile.device_function(dividing), tile.device_function(spelled)
    floats, integers = tile.Input(tile.float32, ndim=1), tile.Input(tile.int32, ndim=1)

    @nbkern.kernel(tile.Block(warps=1))
    def arithmetic(x: floats, y: floats, n: integers, out: tile.Output(tile.float32)):
        i = tile.thread_index()
        out[0, i], out[1, i], out[2, i], out[3, i], out[4, i] = on_floats(x[i], y[i])
        out[5, i], out[6, i], out[7, i], out[8, i], out[9, i] = on_one(x[i])
        k = n[i] % 5
        out[10, i], out[11, i], out[12, i], out[13, i] = int(n[i]) * int(n[i]), n[i] * n[i], 2**-k, 3**k
        out[14, i] = 2 ** -tile.uint32(k)

    def python(acc, x, y, n):
        k = n % 5
        return *dividing(x, y), *spelled(x), n * n, (n * n + 2**31) % 2**32 - 2**31, 2**-k, 3**k, 2**-k

    n, out = np.int32([50_000, 3, -1, 7, 0, 46_341, 11]), np.full((15, 7), np.nan, np.float32)
    arithmetic[1](DIVIDENDS, DIVISORS, n, out)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, in_python(python, x=DIVIDENDS, y=DIVISORS, n=n))


def test_a_kernels_integer_to_a_negative_power_stops_it():
    @nbkern.kernel(tile.Block(warps=1))
    def power(n: tile.int32, out: tile.Output(tile.int64, ndim=1)):
        out[0] = 2**n

    with nbkern.options(device="emulator"):  # a trap would end the GPU's context
        power[1](62, out := np.zeros(1, np.int64))
        assert out[0] == 2**62
        with pytest.raises(nbkern.Error) as caught:
            power[1](-3, out)
    assert caught.value.kind == "trap"


def test_integers_neither_wrap_nor_round(device, monkeypatch):
    def function(acc, ids: PerColumn, n: PerColumn, t: Scalar):
        return 1.5 if ids == t else 0.0, int(n) * int(n), n * n // 7 % 1000, ids - 2e7, ids % 2.0, ids / n, ids - t

    marked = nbkern.epilogue(function)
    arrays = {"ids": np.int64([20_000_000, 20_000_001, 2**40 + 1]), "n": np.int32([50_000, -3, 2**31 - 1])}
    for t in (20_000_001, 3, np.int64(2**40 + 1), -1):
        np.testing.assert_array_equal(applied(device, marked, **arrays, t=t), in_python(function, **arrays, t=t))
        monkeypatch.setattr(cache, "_load", lambda *_: pytest.fail("a new integer needed another kernel"))


@pytest.mark.full
def test_equal_numbers_of_two_types_do_not_share_a_kernel(device):
    @nbkern.epilogue
    def shifted(acc, t: Scalar):
        return acc + ((t + 2**24 + 1) - 2**24)

    a = nbkern.to_device(np.zeros((64, 64), np.float16))
    for t, expected in ((0, 1), (0.0, 0), (0, 1), (1.0, 0), (1, 2)):
        assert (nbkern.to_host(nbkern.matmul(a, a, epilogue=shifted(t=t))) == expected).all()


@pytest.mark.full
def test_where_python_raises(device):
    def function(acc, x: PerColumn, n: PerColumn):
        return 1 / x, 1 // x, 1 % x, math.sqrt(x - 1), math.log(x), n / n, 7 // n, 7 % n, 0.0 ** (n - 1)

    got = applied(device, function, x=np.float32([0]), n=np.int32([0]))
    np.testing.assert_array_equal(got[:, 0], [np.inf, np.inf, np.nan, np.nan, -np.inf, np.nan, 0, 0, np.inf])


@pytest.mark.full
def test_powers_roundings_and_angles_of_integers(device):
    def function(acc, n: PerColumn, k: PerColumn, x: PerColumn):
        return 2**-k, 3**k % 10, (-1) ** n, (-1.0) ** n, math.sin(n), math.log10(10.0**k), round(x, 2), 1 / 2**k

    n, k, x = np.int64([20_000_001, 2**40, -7]), np.int32([3, 30, 0]), np.float32([2.675, 0.125, -1.005])
    assert_as_python(device, function, n=n, k=k, x=x)


@pytest.mark.full
def test_types_bools_and_functions_that_could_round_an_integer(device):
    square = tile.device_function(lambda n: n * n)

    def function(acc, n: PerColumn, x: PerColumn, flag: Scalar):
        kinds = isinstance(x, float) + 2 * isinstance(n, int) + 4 * isinstance(n, (float, bool))
        by_flag = (flag is True) + 2 * ~flag
        return kinds, by_flag, square(n % 60_000), math.pow(-1, n), np.fmod(n, 2), math.ldexp(x, -n), x**1000

    n, x = np.int64([2**53 + 1, 50_000]), np.float32([1.001, 0.999])
    for flag in (True, np.False_):
        *exact, powers = applied(device, function, n=n, x=x, flag=flag)
        expected = [3, 3], [1 if flag else 2] * 2, (n % 60_000) ** 2, [-1, 1], [1, 0], [0, 0]
        np.testing.assert_array_equal(exact, np.float32(expected))
        np.testing.assert_array_max_ulp(powers, np.float32(x.astype(float) ** 1000), 4)


@pytest.mark.full
def test_a_product_is_rounded_before_it_is_added(device):
    def function(acc, x: PerColumn, y: PerColumn):
        return x * x - y * y, fast.fma(x, x, -(y * y))

    x = np.random.default_rng(0).uniform(1, 2, 64).astype(np.float32)
    rounded, fused = applied(device, function, x=x, y=x.copy())
    assert not rounded.any()
    np.testing.assert_array_equal(fused, x.astype(float) ** 2 - x * x)


LEVELS, GRID = np.linspace(-1, 1, 16), np.arange(12, dtype=np.int16).reshape(3, 4)
STEPS, PAIRS = tuple(range(100, 140, 2)), ((0.5, 1), (2, 3))


def test_tables_index_as_in_python_and_read_zero_beyond_their_ends(device):
    def function(acc, i: PerColumn):
        total = 0
        for level in LEVELS:
            total += level > LEVELS[i]
        return LEVELS[i], GRID[i, 1] + GRID[i][-1], STEPS[i], (7, 8.5, 9)[i], PAIRS[i // 2][1], total + len(GRID)

    inside, marked = np.int64([0, 2, -1, -3]), nbkern.epilogue(function)
    np.testing.assert_array_equal(applied(device, marked, i=inside), in_python(function, i=inside))
    assert not applied(device, marked, i=np.int64([20, -21, 2**32, -(2**63)]))[:5].any()


@dataclass(frozen=True)
class Squarer:
    shift: int

    def of(self, n):
        return n * n + self.shift


@pytest.mark.full
def test_a_method_computes_like_its_caller(device):
    squarer = Squarer(1)

    def function(acc, n: PerColumn):
        return squarer.of(n) % 1000, squarer.of(n)

    assert_as_python(device, function, n=np.int32([50_001, -7]))


FAST = {
    fast.exp2: (np.exp2, 3e-7),
    fast.exp: (np.exp, 2e-6),
    fast.reciprocal: (np.reciprocal, 2e-7),
    fast.rsqrt: (lambda x: x**-0.5, 3e-7),
    fast.tanh: (np.tanh, 2**-11),
    fast.sigmoid: (lambda x: 1 / (1 + np.exp(-x)), 2e-6),
    fast.silu: (lambda x: x / (1 + np.exp(-x)), 2e-6),
    fast.gelu_tanh: (lambda x: x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))), 2e-5),
}


@pytest.mark.parametrize("dtype", [np.float32, full(np.float64)])
def test_the_fast_functions_in_a_function_in_a_kernel_and_on_the_host(device, dtype):
    def every(x):
        first = fast.exp2(x), fast.exp(x), fast.reciprocal(x), fast.rsqrt(x)
        return first + (fast.tanh(x), fast.sigmoid(x), fast.silu(x), fast.gelu_tanh(x))  # noqa: RUF005

    def function(acc, x: PerColumn) -> tuple[(float,) * 8]:
        return every(x)

    element = getattr(tile, dtype.__name__)

    @nbkern.kernel(tile.Block(warps=1))
    def in_kernel(x: tile.Input(element, ndim=1), out: tile.Output(element)):
        i = tile.thread_index()
        out[0, i], out[1, i], out[2, i], out[3, i], out[4, i], out[5, i], out[6, i], out[7, i] = every(x[i])

    x, out = np.random.default_rng(0).uniform(-6, 6, 32).astype(dtype), np.full((8, 32), np.inf, dtype)
    in_kernel[1](x, out)
    assert computes_in_float64(nbkern.explain(in_kernel[1], x, out).ptx) == (dtype == np.float64)
    for results in (applied(device, function, dtype, x=x), out, every(x.astype(float))):
        for got, (formula, tolerance) in zip(results, FAST.values(), strict=True):
            with np.errstate(invalid="ignore"):
                expected = formula(x.astype(float))
            np.testing.assert_allclose(got, expected, rtol=tolerance if got.dtype == np.float32 else 1e-13)


@nbkern.score_mod
def in_blocks(score, batch, head, i, j):
    return score if math.floor(i / 33) == math.floor(j / 33) else -math.inf


@on_every_path_if_full
def test_a_block_mask_made_by_division(device, path):
    q, k, v = random_qkv(1, 1, 70, 70)
    with nbkern.options(arch=path):
        out = nbkern.attention(q * 0, k, v, score_mod=in_blocks)
        report = nbkern.explain(nbkern.attention, q, k, v, score_mod=in_blocks)
    assert (report.device, report.path) == (device, path) and not computes_in_float64(report.ptx)
    means = [v[0, 0, i // 33 * 33 :][:33].mean(0, float) for i in range(70)]
    np.testing.assert_allclose(out[0, 0], means, atol=2e-3)


@nbkern.score_mod
def gaussian(score, batch, head, i, j):
    return score - (i - j) ** 2 / 2e6


@pytest.mark.parametrize("keys", [full(50_000), pytest.param(2**22 + 5000, marks=[pytest.mark.gpu])])
def test_a_squared_distance_does_not_wrap(device, keys):
    q, k = np.zeros((1, 16), np.float16), np.zeros((keys, 16), np.float16)
    v = np.zeros_like(k)
    v[-5000:] = 1
    with nbkern.options(time_limit=math.inf):
        out = nbkern.attention(q, k, v, causal_align="bottom_right", score_mod=gaussian)
    np.testing.assert_allclose(out, 1, atol=2e-3)


@pytest.mark.gpu
def test_long_positions_are_exact(device):
    @nbkern.score_mod
    def last_odd(score, batch, head, i, j, t: Scalar):
        return score if j % 2.0 == 1 and j - 0.5 > 2.0**24 and j + 1 != t else -math.inf

    keys = 2**24 + 8
    q, k = np.zeros((1, 16), np.float16), np.zeros((keys, 16), np.float16)
    mod = last_odd(t=2**24 + 6)
    _, lse = nbkern.attention(q, k, k, causal_align="bottom_right", score_mod=mod, return_lse=True)
    kept = [j for j in range(2**24 - 9, keys, 2) if np.float32(j - 0.5) > 2**24 and j + 1 != 2**24 + 6]
    assert kept == [2**24 + 3, 2**24 + 7] and np.exp(lse) == pytest.approx(len(kept))


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 3e-7), full(np.float64, 1e-15)])
def test_gelu_keeps_its_bound_at_every_size(device, dtype, bound):
    def function(acc, x: PerColumn):
        return fast.gelu(x)

    sizes = np.concatenate([np.linspace(0, 8, 480), np.geomspace(1e-30, 1e38, 30)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    right = np.array([it / 2 * math.erfc(-it / 2**0.5) for it in x.tolist()])
    got = applied(device, function, dtype, x=np.append(x, dtype([np.inf, -np.inf, np.nan, -20])))
    assert (abs(got[:-4] - right) <= bound * abs(x)).all()
    np.testing.assert_allclose(got[-4:], [np.inf, 0, np.nan, 0], atol=1e-80)
    np.testing.assert_allclose(fast.gelu(x.astype(float)), right, rtol=1e-12)
