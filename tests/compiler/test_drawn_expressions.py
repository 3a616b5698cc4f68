"""Random expressions give on the device what Python gives, with each float step rounded."""

import math
import random

import numpy as np
import pytest
from support.kernels import evaluate
from support.marks import full

from nbkern.compiler import bounded, plain_function
from nbkern.plan.dtypes import BY_NAME

COUNT, EXPRESSIONS = 256, 30
COMPARISONS = [f"{{}} {it} {{}}" for it in ("<", "<=", "==", "!=", ">", ">=")]
ARITHMETIC = [f"{{}} {it} {{}}" for it in ("+", "-", "*", "//", "%")] + ["min({}, {})", "max(({}, {}))"]
UNARY = ["-{}", "abs({})", "{} ** 2"]
# By the kinds of the operands and of the result: bool, integer or float.
FORMS = {
    "ffb": [*COMPARISONS, "{} in (0.5, 1.0, {})"],
    "ifb": COMPARISONS,
    "fib": COMPARISONS,
    "iib": [*COMPARISONS, "{} in (3, {})", "{} in range(-5, {}, 3)"],
    "bbb": ["{} and {}", "{} or {}", "{} ^ {}", "any(({}, {}))", "all(({}, {}))"],
    "iii": [*ARITHMETIC, *(f"{{}} {it} {{}}" for it in "&|^"), "{} >> ({} % 70)", "{} << ({} % 40)"],
    "ii": [*UNARY, "~{}", "3 ** ({} % 39)", "round({}, -1)", "math.floor({})", "(5, -7, 2**40)[{} % 5 - 2]"],
    "ib": ["{} not in {{1, 33}}"],
    "bii": ["{} + {}", "{} * {}"],
    "ibii": ["{} if {} else {}"],
    "fi": ["int({})"],
    "fff": [*ARITHMETIC, "{} / {}", "math.fmod({}, {})", "math.copysign({}, {})", "divmod({}, {})[1]"],
    "ffff": ["{} * {} + {}"],
    "iff": [*ARITHMETIC, "{} / {}"],
    "fif": [*ARITHMETIC, "{} / {}"],
    "iif": ["{} / {}"],
    "ff": [*UNARY, "math.sqrt({})", "math.floor({})", "math.ceil({})", "math.trunc({})", "round({})", "np.float16({})"],
    "if": ["float({})", "(0.1, 2, -3.5)[{} % 3]"],
    "fbff": ["{} if {} else {}"],
    "ibff": ["{} if {} else {}"],
}
NAMES = {"f": ["x", "y", "z"], "i": ["short", "byte", "word", "unsigned", "long"], "b": ["flag"]}
CONSTANTS = {"f": [0.1, 33.0, -7.0, 2e6, 0.5], "i": [1, 2, 7, 33, -3, 50_000, 20_000_001, 2**40 + 1], "b": [True]}
SHORT = 2**22


class Undefined(Exception):
    """Python raises, the manual allows a unit of the last place, or a NaN's sign or identity decides."""


def drawn(rng, kind, depth):
    """A leaf, or (form, kinds, operands). Only a second operand can be constant, so that no step is folded."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(NAMES[kind])
    kinds, form = rng.choice([(kinds, form) for kinds in FORMS if kinds[-1] == kind for form in FORMS[kinds]])
    operands = [drawn(rng, it, depth - 1) for it in kinds[:-1]]
    if len(operands) == 2 and rng.random() < 0.3:
        operands[1] = rng.choice(CONSTANTS[kinds[1]])
    return form, kinds, operands


def source_of(tree):
    return f"({tree[0].format(*map(source_of, tree[2]))})" if isinstance(tree, tuple) else f"({tree})"


def on_host(tree, variables, dtype):
    if not isinstance(tree, tuple):
        return variables[tree] if isinstance(tree, str) else float(dtype(tree)) if isinstance(tree, float) else tree
    form, kinds, values = *tree[:2], [on_host(it, variables, dtype) for it in tree[2]]
    if kinds == "ffff":
        form, values = "{} + {}", [float(dtype(values[0] * values[1])), values[2]]
    if (form, kinds) == ("{} ** 2", "ff"):  # the host's pow is not always correctly rounded
        form, values = "{} * {}", values * 2
    is_mixed_step = kinds in ("iff", "fif") and form[3:5] in ("+ ", "- ", "* ", "/ ")
    if is_mixed_step and any(isinstance(it, int) and float(dtype(it)) != it for it in values):
        raise Undefined
    if "copysign" in form and math.isnan(values[1]):
        raise Undefined
    if kinds == "ffb" and " in " in form and all(map(math.isnan, values)):  # Python asks for identity first
        raise Undefined
    try:
        result = eval(form.format("a", "b", "c"), {"math": math, "np": np}, dict(zip("abc", values, strict=False)))
    except (ArithmeticError, ValueError):
        raise Undefined from None
    if kinds[-1] == "f":
        if "//" in form and abs(result) > 2**51:  # Python's own is then not correctly rounded
            raise Undefined
        return float(dtype(result))
    if not -(2**63) <= result < 2**63:
        raise Undefined
    return result


def columns(seed, dtype):
    rng = np.random.default_rng(seed)

    def floats():
        special = [0, np.inf, -np.inf, np.nan, 1e-40, 1e9, 0.1, 0.5, 1, 100, 2e7, 2**31, 3e38]
        whole = rng.integers(-4, 5, COUNT) * rng.choice([1, 7, 33], COUNT)
        spread = rng.standard_normal(COUNT) * 10 ** rng.uniform(-3, 10, COUNT)
        return np.choose(rng.choice(3, COUNT, p=[0.15, 0.35, 0.5]), [rng.choice(special, COUNT), whole, spread])

    def integers(low, high, name):
        special = np.clip([low, high, 0, 1, -1, 33, 66, 50_000, 20_000_000, 20_000_001, 2**31], low, high)
        spread = rng.integers(low, high, COUNT) >> rng.integers(0, high.bit_length(), COUNT)
        return np.where(rng.random(COUNT) < 0.3, rng.choice(special, COUNT), spread).astype(name)

    made = {name: floats().astype(dtype) for name in NAMES["f"]} | {"short": integers(-SHORT, SHORT, "int32")}
    for name, kind in zip(NAMES["i"][1:], ("int8", "int32", "uint32", "int64"), strict=True):
        made[name] = integers(np.iinfo(kind).min, np.iinfo(kind).max, kind)
    return made | {"flag": rng.random(COUNT) < 0.5}


CASES = [(0, np.float32), *(full(seed, np.float32) for seed in range(1, 24))]


@pytest.mark.parametrize(("seed", "dtype"), [*CASES, *(full(seed, np.float64) for seed in range(24, 32))])
def test_a_drawn_expression_gives_what_python_gives(device, seed, dtype):
    rng, inputs = random.Random(seed), columns(seed, dtype)
    trees = [drawn(rng, rng.choice("ffiib"), rng.choice([1, 1, 2, 3])) for _ in range(EXPRESSIONS)]
    function = eval(f"lambda {', '.join(inputs)}: ({', '.join(map(source_of, trees))})", {"math": math, "np": np})
    compiled = plain_function(function, BY_NAME[dtype.__name__])

    def call(x, y, z, short, *others):
        return compiled(x, y, z, bounded(short, -SHORT, SHORT), *others)

    compared = 0
    for tree, results in zip(trees, evaluate(device, call, *inputs.values()), strict=True):
        for got, *values in zip(results.tolist(), *(it.tolist() for it in inputs.values()), strict=True):
            variables = dict(zip(inputs, values, strict=True))
            try:
                with np.errstate(all="ignore"):
                    expected = on_host(tree, variables, dtype)
            except Undefined:
                continue
            compared += 1
            assert got == expected or (got != got and expected != expected), f"{source_of(tree)} at {variables}"
    assert compared > 0.7 * COUNT * EXPRESSIONS


def compiled_results(device, function, dtype, *inputs):
    compiled = plain_function(function, BY_NAME[dtype.__name__])
    return evaluate(device, lambda x, y: compiled(x, y), *inputs)


@pytest.mark.parametrize("dtype", [np.float32, full(np.float64)])
def test_rounding_to_zero_gives_the_sign_that_python_or_numpy_gives(device, dtype):
    def function(x, n):
        pythons = math.floor(x), math.ceil(x), math.trunc(x), round(x), round(x, 0), round(x, 1)
        numpys = np.floor(x), np.ceil(x), np.trunc(x), np.rint(x), np.round(x), np.round(x, 1)
        return pythons + numpys + (np.ceil(-0.5) * abs(x), np.floor(n) % 7, np.round(n, -1) % 7)

    x, n = dtype([-0.0, 0.0, -0.01, 0.01, -0.5, -1.5]), np.arange(6, dtype=np.int32) + 2**30
    expected = np.array(list(map(function, x.tolist(), n.tolist())), dtype).T
    got = np.array(compiled_results(device, function, dtype, x, n), dtype)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(expected))


@pytest.mark.parametrize("dtype", [full(np.float32), np.float64])
def test_a_quotient_of_long_integers_is_correctly_rounded(device, dtype):
    def function(m, n):
        return m / n, abs(m) / 20_000_001, -(2**63 - 1) / n, (m > 0) / n

    rng = np.random.default_rng(0)
    m, n = rng.integers(-(2**63), 2**63, (2, COUNT)) >> rng.integers(0, 40, (2, COUNT))
    m[:3], n[:3] = [-(2**63), 0, 3 * (2**60 + 2**36) + 387], [-3, -(2**60), 3]
    expected = np.array(list(map(function, m.tolist(), n.tolist())), dtype).T
    got = compiled_results(device, function, dtype, m, n)
    np.testing.assert_array_equal(got, expected)
