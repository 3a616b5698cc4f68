"""Operators and ufuncs give NumPy's values and dtypes."""

import operator

import numpy as np
import pytest
from support.arithmetic import DTYPES, FLOATS, assert_as_numpy, corner_values, drawn_values, on_host, placed
from support.arrays import LAYOUTS, Guarded
from support.checking import assert_product
from support.marks import full

import nbkern
from nbkern.ops.arrays.formulas import FORMULAS

BINARY = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le eq ne gt ge"
OPERATORS = [*(getattr(operator, name) for name in BINARY.split()), np.maximum, np.minimum, np.logical_and]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.iand]
UFUNCS = sorted(set(FORMULAS) - {np.where}, key=lambda ufunc: ufunc.__name__)
EXACT = "add subtract multiply divide sqrt square reciprocal remainder fmod maximum minimum rint ldexp frexp modf"


def draw_operand(rng, shape):
    """On the host, and as nbkern is to get it."""
    dtype, kind = DTYPES[rng.integers(len(DTYPES))], rng.choice(["device"] * 5 + ["host", "numpy", "python"])
    if kind in ("numpy", "python"):
        number = drawn_values(rng, (), dtype)[()]
        return (number,) * 2 if kind == "numpy" else (number.item(),) * 2
    own = [length if rng.random() < 0.75 else 1 for length in shape[rng.integers(2) * rng.integers(len(shape) + 1) :]]
    values = drawn_values(rng, own, dtype)
    return values, values if kind == "host" else placed(values, draw_layout(rng))


def draw_layout(rng):
    return rng.choice(["contiguous"] * 5 + list(LAYOUTS))


@pytest.mark.parametrize("seed", [*range(3), *map(full, range(3, 60))])
def test_drawn_operators_dtypes_shapes_and_strides(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        shape = (*rng.choice([1, 2, 3, 5], rng.integers(4)), rng.choice([1, 7, 16, 48, 131]))
        mine = drawn_values(rng, shape, DTYPES[rng.integers(len(DTYPES))])
        guarded, (other, given) = Guarded.holding(mine, draw_layout(rng)), draw_operand(rng, shape)
        function = rng.choice(OPERATORS + IN_PLACE)
        order = slice(None, None, 1 if function in IN_PLACE else rng.choice([1, -1]))
        note = f"{function.__name__} of {[repr(it)[-70:] for it in (guarded.array, given)[order]]}"
        try:
            expected = on_host(function, *(mine, other)[order])
        except (TypeError, OverflowError) as error:
            with pytest.raises(type(error)):
                function(*(guarded.array, given)[order])
        else:
            units = int(function is operator.floordiv)  # NumPy's own is not always the floor of a huge quotient
            assert_as_numpy(device, function(*(guarded.array, given)[order]), expected, units, note)
        np.testing.assert_array_equal(*(on_host(it.astype, np.float64) for it in (guarded.read(), mine)), note)


def usual_and_rare_ufuncs():
    usual = {(np.power, "int32"), (np.floor_divide, "int8"), (np.exp, "float16"), (np.divmod, "float32")}
    for ufunc in UFUNCS:
        for name in ("bool", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"):
            marks = [pytest.mark.full] * ((ufunc, name) not in usual)
            yield pytest.param(ufunc, np.dtype(name), id=f"{ufunc.__name__}-{name}", marks=marks)


@pytest.mark.parametrize(("ufunc", "dtype"), list(usual_and_rare_ufuncs()))
def test_each_ufunc_at_its_corners(device, ufunc, dtype):
    x = np.concatenate([corner_values(dtype), drawn_values(np.random.default_rng(0), 9, dtype, corners=0)])
    y = corner_values(np.dtype(np.int32)) if ufunc is np.ldexp else x
    if dtype.kind in "biu" and ufunc in (np.power, np.reciprocal):  # NumPy refuses the others, or leaves them to C
        x, y = x[x != 0], y[y >= 0]
    values = (x,) if ufunc.nin == 1 else (x[:, None], y)
    try:
        expected = on_host(ufunc, *values)
    except TypeError as error:
        with pytest.raises(type(error)):
            ufunc(*map(placed, values))
        return
    found = ufunc(*map(placed, values))
    units = 0 if ufunc.__name__ in EXACT.split() else 32 if "logaddexp" in ufunc.__name__ else 8  # whose sum cancels
    for pair in zip(found, expected, strict=True) if ufunc.nout > 1 else [(found, expected)]:
        assert_as_numpy(device, *pair, units)


@pytest.mark.parametrize(
    "expression",
    [
        "h * 0.1",  # the number is rounded to float16 first
        "h * np.float64(0.1)",
        "h ** 2 + abs(h) ** 0.5",
        "(u < -1) | (u == 300) | (u > 10**30)",
        "i.astype(np.uint64) > i",
        "np.where(h > 0, u, -0.5)",
        "np.add(h, h, dtype=np.float32)",
        "[1, 2, 3, 4] - i",
        full("np.where(i, h, h[::-1])"),
        full("h * 1e30"),
        full("-h + ~u + (+i)"),
        full("2 ** u"),
        full("divmod(7, i)[1]"),
        full("np.dot(h, 2.0)"),
        full("np.zeros((0, 1)) + h"),
    ],
)
def test_promotion_of_numbers_and_of_mixed_types(device, expression):
    values = {"h": np.array([0.3, -700, 5, 0], np.float16), "u": np.array([0, 44, 255, 3], np.uint8)}
    values["i"] = np.array([-1, 2**62, 0, -(2**63)])
    found = eval(expression, {"np": np}, {name: placed(it) for name, it in values.items()})
    assert_as_numpy(device, found, on_host(eval, expression, {"np": np}, values))


def test_an_out_is_rounded_as_numpy_rounds_it_and_may_be_larger(device):
    x = drawn_values(np.random.default_rng(0), 24, FLOATS[0])
    out, expected = Guarded((3, 24), np.float32, "padded"), np.empty((3, 24), np.float32)
    assert np.multiply(placed(x), 0.1, out=out.array) is out.array
    np.testing.assert_array_equal(out.read(), on_host(np.multiply, x, 0.1, out=expected))
    host = np.ones(24, np.float16)
    host += placed(x)
    np.testing.assert_array_equal(host, on_host(np.add, x, 1))


@pytest.mark.parametrize(
    ("statement", "launches"),
    [
        ("x += x", 1),
        ("x[1:] += 1", 1),
        ("x[1:] += x[1:]", 1),
        ("x[1:] += x[:-1]", 2),
        ("x += x.T", 2),
        full("x -= x[0]", 2),
    ],
)
def test_in_place_operators_overlap_as_numpys(device, statement, launches):
    values = np.random.default_rng(0).standard_normal((80, 80), np.float32)
    guarded = Guarded.holding(values)
    assert len(nbkern.explain(exec, statement, {"x": guarded.array}).launches) == launches
    for x in (guarded.array, values):
        exec(statement, {"x": x})
    np.testing.assert_array_equal(guarded.read(), values)


@pytest.mark.parametrize(
    ("left", "right"), [((5, 8), (8, 3)), full((2, 5, 8), (4, 8, 3)), full((8,), (4, 8, 3))], ids=str
)
def test_numpys_products(device, left, right):
    a, b = (np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32) for shape in (left, right))
    assert_as_numpy(device, np.dot(placed(a), b), np.dot(a, b))
    if b.ndim == 2:
        assert_product(nbkern.to_host(a @ placed(b)), a, b)
        assert_product(nbkern.to_host(np.matmul(placed(a), b)), a, b)


def test_new_sizes_and_numbers_take_the_same_kernel(device):
    calls = [(placed(np.ones(count, np.float32)), number) for count, number in ((3, 0), (4, -2.5), (1001, True))]
    assert len({nbkern.explain(operator.mul, *call).ptx for call in calls}) == 1
