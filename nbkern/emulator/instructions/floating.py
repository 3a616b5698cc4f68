"""Floating-point arithmetic. An approximate instruction errs, by seed, as far as the ISA lets it."""

from collections.abc import Callable

import numpy as np

from nbkern.emulator import approximation
from nbkern.emulator.floats import FORMATS, Exact, Format, exact_sum, fused_multiply_add_f64, side_of_exact
from nbkern.emulator.instructions.decoding import FLOAT_TYPES, Instruction, Step, bits_of, instruction
from nbkern.emulator.machine.crew import Crew

Function = Callable[..., np.ndarray]
_CANONICAL_NAN = np.array(FORMATS["f32"].nan, np.uint32).view(np.float32)
_NATIVE: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_APPROXIMATIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def format_of(type: str) -> Format:
    return FORMATS[type.removesuffix("x2")]


def on_elements(function: Function, type: str) -> Function:
    """Makes a function of elements' bits apply to registers, which may hold pairs."""
    if not type.endswith("x2"):
        return function
    return lambda *pairs: function(*[pair[:, None].view(np.uint16) for pair in pairs]).view(np.uint32)[:, 0]


def clamped(value: np.ndarray, saturates: bool, relu: bool) -> np.ndarray:
    if saturates:
        return np.where(value > 0, np.minimum(value, 1), 0.0)
    return np.where(value <= 0, 0.0, value) if relu else value


def _on_bits(it: Instruction, type: str, arity: int, function: Function) -> Step:
    form, flushes = format_of(type), it.flag("ftz")
    flushed = (lambda *bits: form.flush(function(*map(form.flush, bits)))) if flushes else function
    return it.compute(on_elements(flushed, type), *[bits_of(type)] * (1 + arity))


def _rounded(it: Instruction, type: str, arity: int, exact: Callable[..., Exact], mode: str = "rn") -> Step:
    form, saturates, relu = format_of(type), it.flag("sat"), it.flag("relu")

    def evaluate(*bits: np.ndarray) -> np.ndarray:
        result = form.encode(*exact(*map(form.decode, bits)), mode)
        return form.encode(clamped(form.decode(result), saturates, relu)) if saturates or relu else result

    return _on_bits(it, type, arity, evaluate)


def _approximate(it: Instruction, type: str, arity: int, exact: Function) -> Step:
    form, flushes, name = format_of(type), it.flag("ftz"), it.name
    write, readers = it.target(0, bits_of(type)), [it.source(1 + at, bits_of(type)) for at in range(arity)]

    def step(crew: Crew) -> None:
        def evaluate(*bits: np.ndarray) -> np.ndarray:
            operands = [form.decode(form.flush(it) if flushes else it) for it in np.broadcast_arrays(*bits)]
            result = form.encode(approximation.erring(name, form, exact(*operands), operands, crew.grid.seed))
            return form.flush(result) if flushes else result

        write(crew, on_elements(evaluate, type)(*[read(crew) for read in readers]))

    return step


def _mode(it: Instruction) -> str:
    return it.option("rn", "rz", "rm", "rp") or "rn"


def _with_canonical_nan(function: Function) -> Function:
    def evaluate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = function(a, b)
        result[result != result] = _CANONICAL_NAN
        return result

    return evaluate


def _quotient(a: np.ndarray, b: np.ndarray, needs_error: bool) -> Exact:
    """A float64 quotient of narrower numbers is never so near a boundary that its own error matters."""
    value = a / b
    return value, side_of_exact(value, lambda q, x, y: x / y - q, a, b) if needs_error else None


@instruction("add", "sub", "mul", "div", types=FLOAT_TYPES)
def arithmetic(it: Instruction) -> Step:
    type, mode, name = it.type(), _mode(it), it.name
    if name == "div" and it.flag("approx"):  # a * (1 / b), where 1 / b is flushed
        return _approximate(it, type, 2, lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b))
    if name == "div" and it.flag("full"):
        return _approximate(it, type, 2, np.divide)
    if type in ("f32", "f64") and mode == "rn" and not it.modifiers:
        return it.compute(_with_canonical_nan(_NATIVE[name]) if type == "f32" else _NATIVE[name], type, type, type)
    if name == "div":
        return _rounded(it, type, 2, lambda a, b: _quotient(a, b, type == "f64"), mode)
    if name == "mul":
        if type == "f64":
            return _rounded(it, type, 2, lambda a, b: fused_multiply_add_f64(a, b, np.copysign(0, a * b), mode), mode)
        return _rounded(it, type, 2, lambda a, b: (a * b, None), mode)
    sign = np.array([1.0 if name == "add" else -1.0])
    if type == "f64":
        return _rounded(it, type, 2, lambda a, b: fused_multiply_add_f64(b, sign, a, mode), mode)
    return _rounded(it, type, 2, lambda a, b: exact_sum(a, sign * b, mode), mode)


@instruction("fma", "mad", types=FLOAT_TYPES)
def fused_multiply_add(it: Instruction) -> Step:
    type, mode = it.type(), _mode(it)
    if type == "f64":
        return _rounded(it, type, 3, lambda a, b, c: fused_multiply_add_f64(a, b, c, mode), mode)
    if type == "f32" and mode == "rn" and not it.modifiers:
        return it.compute(_fused_multiply_add_f32, *[type] * 4)
    return _rounded(it, type, 3, lambda a, b, c: exact_sum(a * b, c, mode), mode)


def _fused_multiply_add_f32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Rounding first to float64 is harmless unless that lands half-way between two float32 numbers."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    result = total.astype(np.float32)
    below_last_place = total.view(np.uint64) << 36  # zero if half-way or exact, even for a subnormal result
    if np.count_nonzero((below_last_place == 0) & (total != result)) or np.count_nonzero(result != result):
        return FORMATS["f32"].encode(*exact_sum(product, c.astype(np.float64)))
    return result


@instruction(*_APPROXIMATIONS, types=FLOAT_TYPES)
def elementary_function(it: Instruction) -> Step:
    type, function = it.type(), _APPROXIMATIONS[it.name]
    if it.flag("approx"):
        if type == "f64" and "ftz" in it.modifiers:  # these read and give only the upper word
            upper = np.uint64(0xFFFFFFFF << 32)
            return _on_bits(it, type, 1, lambda bits: function((bits & upper).view(np.float64)).view(np.uint64) & upper)
        return (
            _rounded(it, type, 1, lambda x: (function(x), None))
            if type == "f64"
            else _approximate(it, type, 1, function)
        )
    if it.name not in ("rcp", "sqrt"):
        raise ValueError("it needs .approx")
    mode = _mode(it)
    needs_error = type == "f64" and mode != "rn"
    if it.name == "rcp":
        return _rounded(it, type, 1, lambda x: _quotient(np.ones(1), x, needs_error), mode)

    def root(x: np.ndarray) -> Exact:
        value = np.sqrt(x)
        return value, side_of_exact(value, lambda found, square: square - found * found, x) if needs_error else None

    return _rounded(it, type, 1, root, mode)


@instruction("abs", "neg", types=FLOAT_TYPES)
def change_sign(it: Instruction) -> Step:
    type = it.type()
    sign = format_of(type).sign
    return _on_bits(it, type, 1, (lambda bits: bits & sign - 1) if it.name == "abs" else lambda bits: bits ^ sign)


@instruction("copysign", types=("f32", "f64"))
def copy_sign(it: Instruction) -> Step:
    type = it.type()
    return it.compute(lambda sign, magnitude: np.copysign(magnitude, sign), type, type, type)


def extreme(form: Format, is_max: bool, keeps_nan: bool = False) -> Function:
    """min or max of bits. -0 is less than +0, and a NaN loses unless `keeps_nan`."""

    def choose(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        a, b = form.decode(first), form.decode(second)
        chosen = np.where((a > b if is_max else a < b) | (b != b), first, second)
        chosen = np.where(a == b, first & second if is_max else first | second, chosen)
        chosen[(a != a) | (b != b) if keeps_nan else (a != a) & (b != b)] = form.nan
        return chosen

    return choose


@instruction("min", "max", types=FLOAT_TYPES)
def minimum_or_maximum(it: Instruction) -> Step:
    type = it.type()
    return _on_bits(it, type, 2, extreme(format_of(type), it.name == "max", it.flag("NaN")))


@instruction("testp", types=("f32", "f64"))
def test_property(it: Instruction) -> Step:
    type = it.type()
    smallest = FORMATS[type].smallest_normal
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= smallest) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < smallest) & (x != 0),
    }
    return it.compute(tests[it.required(*tests)], "pred", type)
