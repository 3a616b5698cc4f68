"""Floating-point instructions against rational arithmetic: every bit where the ISA defines them, a bound elsewhere."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from emulator.harness import evaluate

import nbkern

pytestmark = pytest.mark.usefixtures("device")
COUNT = 384
LAYOUTS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}  # bits of exponent and of fraction
MODES = ("rn", "rz", "rm", "rp")
TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def width(type):
    return 1 + sum(LAYOUTS[type])


def to_float(bits, type):
    if type == "bf16":
        bits, type = np.asarray(bits, np.uint32) << 16, "f32"
    with np.errstate(invalid="ignore"):
        return np.asarray(bits, f"u{width(type) // 8}").view(f"f{width(type) // 8}").astype(float)


def rounded(exact, type, mode="rn"):
    """The number of the type that a non-zero rational rounds to."""
    exponent_bits, fraction_bits = LAYOUTS[type]
    top = 2 ** (exponent_bits - 1) - 1
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, 1 - top) - fraction_bits)
    result, largest = abs(TO_WHOLE[mode](exact / unit) * unit), (2 - Fraction(1, 2**fraction_bits)) * 2**top
    if result > largest:
        result = math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else largest
    return float(result) if exact > 0 else -float(result)


def values(type, seed):
    """Special numbers, random bits, and numbers of like size with few bits set, whose sums often fall on ties."""
    (exponent_bits, fraction_bits), rng = LAYOUTS[type], np.random.default_rng(seed)
    infinity, one = 2**exponent_bits - 1 << fraction_bits, 2 ** (exponent_bits - 1) - 1 << fraction_bits
    specials = [0, 1, 2**fraction_bits - 1, 2**fraction_bits, one, infinity - 1, infinity, infinity | infinity >> 1]
    chosen = []
    for kind in rng.integers(0, 5, COUNT):
        sparse = sum({1 << int(bit) for bit in rng.integers(0, fraction_bits, 2)})
        near_one = one + (int(rng.integers(-13, 14)) << fraction_bits)
        anything = int(rng.integers(infinity))
        magnitude = [
            specials[rng.integers(8)],
            anything,
            near_one | anything % 2**fraction_bits,
            near_one | sparse,
            near_one | sparse,
        ][kind]
        chosen.append(magnitude | int(rng.integers(2)) << width(type) - 1)
    return np.array(chosen, f"u{width(type) // 8}")


def check(instruction, result_type, operand_types, reference):
    operands = [values(type, seed) for seed, type in enumerate(operand_types)]
    results = to_float(evaluate(instruction, width(result_type), *operands), result_type).tolist()
    inputs = [to_float(*pair).tolist() for pair in zip(operands, operand_types, strict=True)]
    for result, *row in zip(results, *inputs, strict=True):
        assert repr(result) == repr(reference(*row)), [x.hex() for x in row]  # repr tells -0.0 from 0.0


def exactly(function, type, mode):
    def reference(*inputs):
        with np.errstate(all="ignore"):
            if not all(map(math.isfinite, inputs)) or (function is operator.truediv and not inputs[1]):
                return float(function(*(np.sign(x) if x and math.isfinite(x) else np.float64(x) for x in inputs)))
            if exact := function(*map(Fraction, inputs)):
                return rounded(exact, type, mode)
            zero = float(function(*map(np.float64, inputs)))
        if mode == "rm" and function in (operator.add, operator.sub, multiply_add):
            *others, last = inputs
            return -float(function(-others[0], *others[1:], -last))
        return zero

    return reference


def multiply_add(a, b, c):
    return a * b + c


ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": multiply_add,
}


@pytest.mark.parametrize(
    ("name", "type", "mode"),
    [(name, type, mode) for name in ARITHMETIC for type in ("f32", "f64") for mode in MODES]
    + [(name, type, "rn") for name in ("add", "sub", "mul", "fma") for type in ("f16", "bf16")],
)
def test_arithmetic_rounds_once(name, type, mode):
    operands = "a, b, c" if name == "fma" else "a, b"
    check(
        f"{name}.{mode}.{type} x, {operands}",
        type,
        [type] * (2 + (name == "fma")),
        exactly(ARITHMETIC[name], type, mode),
    )


def test_fma_does_not_round_twice():
    # The product is 2**-24 + 2**-60, so in float64 the sum falls on a tie that the exact sum lies above.
    a, b, c = (np.full(128, x, np.float32).view(np.uint32) for x in (2**-24 * (1 + 2**-12), 1 - 2**-12 + 2**-24, 1))
    assert (evaluate("fma.rn.f32 x, a, b, c", 32, a, b, c).view(np.float32) == np.float32(1 + 2**-23)).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type", ["f32", "f64"])
def test_square_root(type, mode):
    def reference(x):
        if not 0 < x < math.inf:
            return math.nan if x < 0 else x
        square = int(Fraction(x) * 4**700)
        root = math.isqrt(square)
        return rounded(Fraction(2 * root + (root * root != square), 2**701), type, mode)

    check(f"sqrt.{mode}.{type} x, a", type, [type], reference)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("result", "source"), [("f16", "f32"), ("bf16", "f32"), ("f32", "f64"), ("f16", "f64")])
def test_narrowing(result, source, mode):
    check(
        f"cvt.{mode}.{result}.{source} x, a",
        result,
        [source],
        lambda x: rounded(Fraction(x), result, mode) if x and math.isfinite(x) else x,
    )


@pytest.mark.parametrize(("result", "source"), [("f32", "f16"), ("f32", "bf16"), ("f64", "f32")])
def test_widening(result, source):
    check(f"cvt.{result}.{source} x, a", result, [source], float)


@pytest.mark.parametrize("mode", MODES)
def test_rounding_to_a_whole_number(mode):
    check(
        f"cvt.{mode}i.f32.f32 x, a",
        "f32",
        ["f32"],
        lambda x: math.copysign(TO_WHOLE[mode](x), x) if math.isfinite(x) else x,
    )


@pytest.mark.parametrize(
    ("mode", "result", "source"),
    [
        ("rz", "s32", "f32"),
        ("rn", "u32", "f32"),
        ("rm", "s64", "f64"),
        ("rp", "u64", "f32"),
        ("rz", "s32", "f64"),
        ("rn", "s16", "f16"),
    ],
)
def test_conversion_to_an_integer_saturates(mode, result, source):
    bits, operand = int(result[1:]), values(source, 0)
    low = -(2 ** (bits - 1)) if result[0] == "s" else 0
    for got, x in zip(
        evaluate(f"cvt.{mode}i.{result}.{source} x, a", bits, operand).tolist(),
        to_float(operand, source).tolist(),
        strict=True,
    ):
        if math.isnan(x):
            assert got == (2 ** (bits - 1) if source == "f64" or bits == 64 else 0)
        else:
            assert got == max(low, min(TO_WHOLE[mode](max(-1e30, min(x, 1e30))), low + 2**bits - 1)) % 2**bits, x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("result", "source"), [("f32", "i4"), ("f32", "u8"), ("f64", "i8"), ("f16", "i4")])
def test_conversion_from_an_integer(result, source, mode):
    operand = np.random.default_rng(0).integers(0, 2**64, COUNT, np.uint64).astype(source)
    operand >>= np.arange(COUNT).astype(source) % (8 * operand.itemsize)
    instruction = f"cvt.{mode}.{result}.{'s' if source[0] == 'i' else 'u'}{8 * operand.itemsize} x, a"
    got = to_float(evaluate(instruction, width(result), operand), result).tolist()
    assert got == [rounded(Fraction(x), result, mode) if x else 0 for x in operand.tolist()]


def least(a, b):
    numbers = [x for x in (a, b) if not math.isnan(x)]
    return min(numbers, key=lambda x: (x, math.copysign(1, x)), default=math.nan)


def flushed(x):
    return math.copysign(0, x) if abs(x) < 2**-126 else x


def to_half(x):
    return rounded(Fraction(x), "f16") if x and math.isfinite(x) else x


PRODUCT, SUM = exactly(operator.mul, "f32", "rn"), exactly(operator.add, "f32", "rn")
CASES = [
    ("min.f32 x, a, b", "f32", 2, least),
    ("max.f64 x, a, b", "f64", 2, lambda a, b: -least(-a, -b)),
    ("max.bf16 x, a, b", "bf16", 2, lambda a, b: -least(-a, -b)),
    ("min.NaN.f32 x, a, b", "f32", 2, lambda a, b: math.nan if math.isnan(a) or math.isnan(b) else least(a, b)),
    ("abs.f32 r0, a; neg.f32 x, r0", "f32", 1, lambda a: -abs(a)),
    ("copysign.f64 x, a, b", "f64", 2, lambda a, b: math.copysign(b, a)),
    ("add.ftz.f32 x, a, b", "f32", 2, lambda a, b: flushed(SUM(flushed(a), flushed(b)))),
    ("mul.sat.f32 x, a, b", "f32", 2, lambda a, b: min(PRODUCT(a, b), 1.0) if PRODUCT(a, b) > 0 else 0.0),
    (
        "cvt.rn.satfinite.f16.f32 h0, a; cvt.f32.f16 x, h0",
        "f32",
        1,
        lambda a: to_half(math.copysign(65504, a) if abs(a) > 65504 else a),
    ),
    ("cvt.rn.relu.f16.f32 h0, a; cvt.f32.f16 x, h0", "f32", 1, lambda a: 0.0 if a <= 0 else to_half(a)),
    ("rcp.rn.f32 x, a", "f32", 1, lambda a: exactly(operator.truediv, "f32", "rn")(1.0, a)),
    ("setp.ltu.f32 p0, a, b; selp.f32 x, 1.0, 0f40000000, p0", "f32", 2, lambda a, b: 2.0 if a >= b else 1.0),
    ("setp.ne.f16 p0, a, b; selp.b16 x, a, b, p0", "f16", 2, lambda a, b: a if a < b or a > b else b),
    (
        "testp.finite.f64 p0, a; selp.f64 x, a, 0d3FF0000000000000, p0",
        "f64",
        1,
        lambda a: a if math.isfinite(a) else 1.0,
    ),
    (
        "mov.b32 r0, {a, b}; mov.b32 r1, {c, c}; mul.rn.f16x2 r2, r0, r1; mov.b32 {_, x}, r2",
        "f16",
        3,
        lambda a, b, c: exactly(operator.mul, "f16", "rn")(b, c),
    ),
]


@pytest.mark.parametrize(
    ("instruction", "type", "arity", "reference"), CASES, ids=[case[0].split()[0] for case in CASES]
)
def test_instruction(instruction, type, arity, reference):
    check(instruction, type, [type] * arity, reference)


def test_conversion_to_tf32_rounds_ties_away_from_zero():
    a = values("f32", 0) & 0xBFFFFFFF  # finite, and far from overflow
    assert (evaluate("cvt.rna.tf32.f32 x, a", 32, a) >> 13 == (a + 0x1000) >> 13).all()


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_a_packed_conversion_puts_its_first_operand_high(type):
    a, b = values("f32", 0), values("f32", 1)
    high, low = (evaluate(f"cvt.rn.{type}.f32 x, a", 16, operand).astype(np.uint32) for operand in (a, b))
    assert (evaluate(f"cvt.rn.{type}x2.f32 x, a, b", 32, a, b) == high << 16 | low).all()


@pytest.mark.parametrize(
    ("instruction", "bits"),
    [("add.f32 x, a, a", 32), ("fma.rn.f32 x, a, a, a", 32), ("cvt.rn.f16.f32 x, a", 16), ("cvt.rn.bf16.f32 x, a", 16)],
)
def test_a_nan_result_is_the_canonical_one(instruction, bits):
    assert (evaluate(instruction, bits, np.full(128, 0xFFC01234, np.uint32)) == 2 ** (bits - 1) - 1).all()


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("ex2", np.exp2),
        ("lg2", np.log2),
        ("sin", np.sin),
        ("cos", np.cos),
        ("tanh", np.tanh),
        ("rcp", np.reciprocal),
        ("sqrt", np.sqrt),
        ("rsqrt", lambda x: x**-0.5),
    ],
)
def test_approximations_are_within_the_bounds_of_the_isa(name, function):
    x = np.random.default_rng(0).uniform(0.1, 3, COUNT).astype(np.float32)
    got = evaluate(f"{name}.approx.f32 x, a", 32, x.view(np.uint32)).view(np.float32)
    absolute = 2**-20 if name in ("lg2", "sin", "cos") else 0
    np.testing.assert_allclose(got, function(x.astype(float)), rtol=2**-11 if name == "tanh" else 2**-21, atol=absolute)


@pytest.mark.parametrize(
    ("instruction", "function", "last_places"),
    [
        ("div.full.f32 x, a, b", np.divide, 2),
        ("div.approx.f32 x, a, b", np.divide, 2),
        ("rcp.approx.ftz.f32 x, a", lambda a, b: 1 / a, 1),
        ("ex2.approx.ftz.f32 x, a", lambda a, b: np.exp2(a), 2),
        ("sqrt.approx.f32 x, a", lambda a, b: np.sqrt(a), 2),
    ],
)
def test_the_emulators_approximations_err_by_seed(instruction, function, last_places):
    a, b = np.tile(np.random.default_rng(0).uniform(0.1, 30, (2, 128)).astype(np.float32), 2)
    exact, results = function(a.astype(float), b), []
    for seed in (0, 1, 0):
        with nbkern.options(device="emulator", seed=seed):
            results.append(got := evaluate(instruction, 32, a.view(np.uint32), b.view(np.uint32)).view(np.float32))
        assert 0.6 < np.max(abs(got - exact) / np.spacing(exact.astype(np.float32))) <= last_places
        np.testing.assert_array_equal(got[:128], got[128:])
    assert (results[0] == results[2]).all() and (results[0] != results[1]).any()
