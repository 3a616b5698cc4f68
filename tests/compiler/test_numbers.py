"""Numbers in a kernel behave as in Python and NumPy 2, and none is narrowed silently."""

import itertools
import math
import operator

import numpy as np
import pytest
from support.kernels import assert_as_python, computes_in_float64, evaluate, function_kernel, ptx_of

from nbkern.compiler import convert, device_function, maximum, minimum, reinterpret, select
from nbkern.compiler.promotion import common_type, python_float
from nbkern.plan.dtypes import BY_NAME, float32, float64, int8, int32, uint32

TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ON_ALL = [operator.add, operator.sub, operator.mul, operator.truediv, *COMPARISONS]
BITWISE = [operator.and_, operator.or_, operator.xor]
ON_INTEGERS = [operator.floordiv, operator.mod, operator.lshift, operator.rshift, *BITWISE]
COUNT = 64


def samples(name, seed):
    rng = np.random.default_rng(seed)
    if name == "bool":
        return rng.random(COUNT) < 0.5
    if name.startswith("float"):
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1, -1, 2, 7]
        return rng.permutation(np.array([*special, *rng.standard_normal(COUNT - len(special)) * 50], name))
    info = np.iinfo(name)
    small = rng.integers(max(info.min, -9), 10, 30, name)
    edges = np.array([info.min, info.max, info.max - 1, 0, 1, 31, 32, 33, 63, 64], name)
    return rng.permutation(np.concatenate([small, edges, rng.integers(info.min, info.max, COUNT - 40, name)]))


def promoted(left, right):
    """NumPy's rule, but float32 absorbs 32-bit integers, and there is no float for a pair of integers."""
    if "float32" in (left, right) and {left, right} & {"int32", "uint32"}:
        return np.dtype("float32")
    result = np.promote_types(left, right)
    return None if result.kind == "f" and "float" not in left + right else result


def test_every_pair_of_types_meets_in_numpys_type():
    for left, right in itertools.product(TYPES, repeat=2):
        if promoted(left, right) is None:
            with pytest.raises(TypeError, match="no integer type holds both"):
                common_type(BY_NAME[left], BY_NAME[right])
        else:
            assert common_type(BY_NAME[left], BY_NAME[right]).name == promoted(left, right).name


@pytest.mark.parametrize("dtype", [float32, float64])
def test_a_python_float_yields_from_either_side(dtype):
    assert common_type(python_float, dtype) == common_type(dtype, python_float) == dtype


@pytest.mark.parametrize("left", TYPES)
def test_every_operator_on_every_pair_of_types(device, left):
    cases = [
        (function, place)
        for place, right in enumerate(TYPES)
        if promoted(left, right) is not None
        for function in ON_ALL + ON_INTEGERS * (promoted(left, right).kind != "f")
    ]
    a, others = samples(left, 0), [samples(name, 1) for name in TYPES]
    results = evaluate(device, lambda x, *ys: [f(x, ys[place]) for f, place in cases], a, *others, most=len(cases))
    for (function, place), got in zip(cases, results, strict=True):
        dtype = promoted(left, TYPES[place])
        if function is operator.truediv and dtype.kind != "f":
            dtype = np.dtype("float64")
        elif dtype.kind == "b" and function not in BITWISE:
            dtype = np.dtype("int32")
        x, y = a.astype(dtype), others[place].astype(dtype)
        defined = np.ones(COUNT, bool)
        if function in (operator.floordiv, operator.mod):
            defined = (y != 0) & ((y != -1) | (x != np.iinfo(dtype).min))
        with np.errstate(all="ignore"):
            expected = function(x, y)
        label = f"{function.__name__} of {left} and {TYPES[place]}"
        np.testing.assert_array_equal(got[defined], expected[defined], label, strict=True)


def test_unary_operators_and_constants_keep_the_type(device):
    def cases(x):
        common = [-x, +x, abs(x), x**0, x**2, 3 - x, x * 3, x > 2, 5 == x]  # noqa: SIM300
        if x.dtype.kind in ("f", "float"):
            return [*common, x * 0.1, 0.1 / x, x < 0.1]
        return [*common, ~x, x**5, x // 4, x % 4, x // 7, x % 7, *divmod(x, 3), x >> 3, x << 3, x & 15, x * 0.5]

    columns = [samples(name, 2) for name in TYPES[1:]]
    results = evaluate(device, lambda *xs: [y for x in xs for y in cases(x)], *columns, most=256)
    with np.errstate(all="ignore"):
        expected = [y for x in columns for y in cases(x)]
    for place, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_array_equal(got, wanted, f"result {place}", strict=True)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


def test_a_kernels_own_statements_follow_python(device):
    @device_function
    def statements(a, b, u):
        c = a
        c //= b
        c -= 3
        c <<= 2
        quotient, rest = divmod(a, b)
        flag = a > b
        return (
            c, quotient, rest, a // -4, a % -4, a >> 1, ~a, a**3, abs(a), int(a / b),
            (a - u) // 8, (a - u) % 8, u > a,
            flag + flag, -flag, not a, bool(a), a and b, a or b, -3 < a <= b, min(a, b, 2), max(a, 0),
            2**40 if flag else a, -1 if flag else u, 2**63 if flag else 1, a if flag else True, 0.1 if flag else a,
        )  # fmt: skip

    rng = np.random.default_rng(3)
    a, b = rng.integers(-20, 20, COUNT, np.int32), rng.choice(np.int32([-7, -2, -1, 1, 3, 8]), COUNT)
    assert_as_python(device, statements, a, b, rng.integers(0, 50, COUNT, np.uint32))


def test_a_bool_is_inverted_alike_at_compile_time_and_at_run_time(device):
    known = True

    @device_function
    def invert(flag):
        return ~flag, ~known, 1 if ~known else 2

    flags = samples("bool", 4)
    at_run_time, at_compile_time, branch = evaluate(device, invert, flags)
    np.testing.assert_array_equal(at_run_time, ~flags, strict=True)
    assert not at_compile_time.any()
    assert (branch == 2).all()


@device_function
def activations(x):
    slope = 0.1 if x > 0 else 0.2
    total = 0.0
    for _ in range(3):
        total += x
    return (
        x * 0.01, max(x, 0), min(0.5, x), x if x > 0 else 0.0, x if x > 0 else 0, slope * x, x * slope, total,
        x + (1.0 if x > 0 else 0.0), x * select(x > 1, 0.3, 0.7),
        x**2, abs(x) ** 0.5, 2**x, (abs(x) + 1) ** -1, abs(x), x // 2, x % 2, float(x), math.hypot(x, 1),
        1 / (1 + math.exp(-x)), math.erf(x / math.sqrt(2)), math.tanh(math.sqrt(2 / math.pi) * x), math.sqrt(abs(x)),
        -math.inf if x < 0 else x, math.copysign(1, x), math.log(1 + x * x),
    )  # fmt: skip


@pytest.mark.parametrize(("name", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
def test_python_floats_take_the_type_of_the_value(device, name, tolerance):
    x = np.random.default_rng(5).uniform(-4, 4, COUNT).astype(name)
    expected = np.array([activations.function(value) for value in x.tolist()]).T
    for place, (got, wanted) in enumerate(zip(evaluate(device, activations, x), expected, strict=True)):
        assert got.dtype == name, f"result {place}"
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"result {place}")


def test_float32_code_has_no_float64_instruction():
    as_bits = function_kernel(lambda x: [reinterpret(y, int32) for y in activations(x)], ["float32"])
    assert not computes_in_float64(ptx_of(as_bits))


def test_a_float64_stays_one_after_meeting_a_python_float(device):
    @device_function
    def mixed(wide, narrow):
        weak = 0.1 if narrow > 0 else 0.3
        return weak * wide * narrow, (weak if narrow > 1 else wide) + narrow, int(narrow * 2.0**36)

    rng = np.random.default_rng(6)
    columns = rng.standard_normal(COUNT), rng.standard_normal(COUNT, np.float32)
    assert_as_python(device, mixed, *columns)


def test_conversions_and_choices(device):
    def cases(x, i):
        return (
            convert(x, int32), convert(i, int8), convert(i, uint32), convert(i, float32), reinterpret(x, uint32),
            select(i > 0, x, 0), minimum(x, 1), maximum(x / x, 0),
        )  # fmt: skip

    x, i = np.linspace(-8, 7.75, COUNT, dtype=np.float32), samples("int64", 7)
    with np.errstate(invalid="ignore"):
        expected = (
            x.astype("i4"), i.astype("i1"), i.astype("u4"), i.astype("f4"), x.view("u4"),
            np.where(i > 0, x, 0), np.minimum(x, 1), np.maximum(x / x, 0),
        )  # fmt: skip
    for got, wanted in zip(evaluate(device, cases, x, i), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
