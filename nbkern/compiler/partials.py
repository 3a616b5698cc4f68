"""The partial derivatives of each function that has no Python to differentiate. At a kink they are PyTorch's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkern import fast
from nbkern.compiler import floats, numpy_names, python_numbers
from nbkern.compiler.values import Scalar, Value, convert, libdevice, pick, select
from nbkern.plan.dtypes import bool_, float32

_LN_2, _LN_10 = math.log(2), math.log(10)
_NORMAL_PEAK = (2 * math.pi) ** -0.5
_MOST_FACTORS = 4  # of a power that is multiplied out
_SATURATED = 1e4  # a square beyond which gelu_tanh is straight, even in float64
# The normal distribution's tail beyond d is exp(-d * d / 2) * t * P(t), with t = 1 / (1 + _TAIL_RATE * d). P starts at
# its highest power. It is fitted for gelu's slope, which it leaves within 5e-8, and far out within 2e-6 of itself.
_TAIL_RATE = 0.29
_TAIL = -0.0896110286, 0.287747403, -0.097193983, 0.182208239, 0.0998841583, 0.116965164


@dataclass(frozen=True)
class Slope:
    """Where it is not live it is exactly 0, whatever `size` holds. So an infinite factor cannot make it NaN."""

    size: Scalar = 0.0
    is_live: Scalar = False


# From an operand's place, the result and all the operands, a number or a Slope. All that vary are floats of one type.
Partial = Callable[..., Any]


def _each(*partials: Partial) -> Partial:
    return lambda place, *numbers: partials[place](*numbers)


def _in_libdevice(name: str, result: Scalar, *operands: Scalar) -> Scalar:
    return libdevice(name, *(convert(x, result.dtype) for x in operands))


def _inverse(x: Scalar, result: Scalar) -> Scalar:
    return 1 / convert(x, result.dtype)  # the constant 0 gives an infinity, as it does in the function


def _along_divisor(result: Scalar, x: Scalar, y: Scalar) -> Slope:
    """A divisor that has overflowed, as in 1 / (1 + exp(-x)), has an infinite slope, and leaves the quotient none."""
    return Slope(-result * _inverse(y, result), abs(y) != math.inf)


def _along_base(result: Scalar, x: Scalar, exponent: Scalar) -> Scalar:
    if not isinstance(exponent, Value) and exponent in range(1, _MOST_FACTORS + 2):
        return exponent * x ** (int(exponent) - 1)
    return Slope(exponent * _in_libdevice("pow", result, x, exponent - 1), exponent != 0)


def _along_exponent(result: Scalar, base: Scalar, y: Scalar) -> Scalar:
    if not isinstance(base, Value) and base > 0:
        return result * math.log(base)
    return Slope(result * _in_libdevice("log", result, base), (base != 0) | (y < 0))


def _of_logarithm(place: int, result: Scalar, x: Scalar, base: Scalar = math.e) -> Scalar:
    scale = libdevice("log", base) if isinstance(base, Value) else math.log(base)
    return -result / (base * scale) if place else 1 / (x * scale)


def _of_extreme(beats: Callable[[Any, Any], Any], place: int, result: Scalar, *operands: Scalar) -> Slope:
    """Those that tie share it evenly."""
    own, others = operands[place], operands[:place] + operands[place + 1 :]
    shares = tuple(convert(1 / (ties + 1), result.dtype) for ties in range(len(operands)))
    is_beaten = functools.reduce(operator.or_, (beats(other, own) for other in others), convert(False, bool_))
    return Slope(pick(shares, sum(own == other for other in others)), ~is_beaten)


def _of_clip(place: int, result: Scalar, x: Scalar, low: Scalar, high: Scalar) -> Slope:
    """As `torch.clamp`: at a bound, all of it goes to x."""
    ends = -math.inf if low is None else low, math.inf if high is None else high
    x, low, high = (convert(it, result.dtype) for it in (x, *ends))
    return Slope(1.0, ((x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low))[place])


def _of_copysign(result: Scalar, x: Scalar, y: Scalar) -> Slope:
    return Slope(select(result == x, convert(1.0, result.dtype), -1.0), abs(x) > 0)


def _quotient(result: Scalar, x: Scalar, y: Scalar) -> Scalar:
    """The whole number of times that a remainder took y off x."""
    return floats.rounded((x - result) / y)


def _of_atan2(place: int, result: Scalar, y: Scalar, x: Scalar) -> Slope:
    distance = _in_libdevice("hypot", result, y, x)
    return Slope((-y if place else x) / distance / distance, distance != 0)


def _of_tanh(result: Scalar, x: Scalar) -> Scalar:
    """Not 1 - tanh(x) ** 2, which cancels."""
    small = fast.exp2(abs(x) * (-2 / _LN_2))
    share = fast.reciprocal(fast.fma(small, 0.5, 0.5))
    return small * share * share


def _sigmoid_and_rest(decay: Scalar) -> tuple[Scalar, Scalar]:
    """1 / (1 + decay), and 1 less that, which must not cancel. `fmin` drops the NaN that an infinite decay leaves."""
    share = fast.reciprocal(1 + decay)
    return share, _in_libdevice("fmin", share, decay * share, 1.0)


def _of_sigmoid(result: Scalar, x: Scalar) -> Scalar:
    return result * _sigmoid_and_rest(fast.sigmoid_decay(x))[1]


def _of_silu(result: Scalar, x: Scalar) -> Scalar:
    share, rest = _sigmoid_and_rest(fast.sigmoid_decay(x))
    return fast.fma(result, rest, share)


def _of_gelu_tanh(result: Scalar, x: Scalar) -> Scalar:
    share, rest = _sigmoid_and_rest(fast.gelu_tanh_decay(x))
    rate = fast.GELU_RATE * _LN_2
    square = _in_libdevice("fmin", result, x * x, _SATURATED)
    return fast.fma(result * rest, fast.fma(square, 3 * fast.GELU_CUBE * rate, rate), share)


def _of_gelu(result: Scalar, x: Scalar) -> Scalar:
    """From the slope at -abs(x), whose terms do not cancel far out."""
    distance, bell = _in_libdevice("fmin", result, abs(x), _SATURATED), fast.exp2(x * x * (-0.5 / _LN_2))
    if result.dtype == float32:
        t = fast.reciprocal(fast.fma(distance, _TAIL_RATE, 1.0))
        polynomial = functools.reduce(lambda total, coefficient: fast.fma(total, t, coefficient), _TAIL)
        left = bell * fast.fma(polynomial, t, distance * -_NORMAL_PEAK)
    else:
        left = 0.5 * libdevice("erfc", distance * 0.5**0.5) - distance * _NORMAL_PEAK * bell
    return select(x < 0, left, 1 - left)


def _bell(x: Scalar) -> Scalar:
    return libdevice("exp", -x * x) * (2 / math.sqrt(math.pi))


def _one(result: Scalar, *operands: Scalar) -> float:
    return 1.0


def _none(*_: Any) -> Slope:
    return Slope()


_ON_ONE: dict[Any, Partial] = {
    **dict.fromkeys((operator.pos, float, np.float16, np.float32, np.float64), lambda r, x: 1.0),
    **dict.fromkeys((abs, math.fabs), lambda r, x: Slope(_in_libdevice("copysign", r, 1.0, x), r > 0)),
    operator.neg: lambda r, x: -1.0,
    math.degrees: lambda r, x: math.degrees(1),
    math.radians: lambda r, x: math.radians(1),
    math.sqrt: lambda r, x: 0.5 / r,
    math.exp: lambda r, x: r,
    math.exp2: lambda r, x: r * _LN_2,
    math.expm1: lambda r, x: libdevice("exp", x),
    math.log2: lambda r, x: 1 / _LN_2 / x,
    math.log10: lambda r, x: 1 / _LN_10 / x,
    math.log1p: lambda r, x: 1 / (1 + x),
    math.sin: lambda r, x: libdevice("cos", x),
    math.cos: lambda r, x: -libdevice("sin", x),
    math.tan: lambda r, x: fast.fma(r, r, 1.0),
    math.asin: lambda r, x: fast.rsqrt((1 - x) * (1 + x)),
    math.acos: lambda r, x: -fast.rsqrt((1 - x) * (1 + x)),
    math.atan: lambda r, x: 1 / fast.fma(x, x, 1.0),
    math.sinh: lambda r, x: libdevice("cosh", x),
    math.cosh: lambda r, x: libdevice("sinh", x),
    math.tanh: _of_tanh,
    math.asinh: lambda r, x: _in_libdevice("rhypot", r, x, 1.0),
    math.acosh: lambda r, x: fast.rsqrt(x - 1) * fast.rsqrt(x + 1),
    math.atanh: lambda r, x: 1 / ((1 - x) * (1 + x)),
    math.erf: lambda r, x: _bell(x),
    math.erfc: lambda r, x: -_bell(x),
    fast.exp2: lambda r, x: r * _LN_2,
    fast.reciprocal: lambda r, x: Slope(-r * r, r != 0),
    fast.rsqrt: lambda r, x: -0.5 * r * r * r,
    fast.tanh: _of_tanh,
    fast.sigmoid: _of_sigmoid,
    fast.silu: _of_silu,
    fast.gelu: _of_gelu,
    fast.gelu_tanh: _of_gelu_tanh,
}
_STEPS = (
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, operator.not_, operator.contains),
    *(bool, any, all, int, round, operator.floordiv, math.floor, math.ceil, math.trunc),
    *(math.isnan, math.isinf, math.isfinite, numpy_names.sign),
    *(python_numbers.floor, python_numbers.ceil, python_numbers.trunc, python_numbers.rounded),
    *(np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
)
PARTIALS: dict[Any, Partial] = {
    **{function: _each(partial) for function, partial in _ON_ONE.items()},
    **dict.fromkeys(_STEPS, _none),
    **dict.fromkeys((max, numpy_names.maximum), functools.partial(_of_extreme, operator.gt)),
    **dict.fromkeys((min, numpy_names.minimum), functools.partial(_of_extreme, operator.lt)),
    **dict.fromkeys((pow, operator.pow, math.pow), _each(_along_base, _along_exponent)),
    **dict.fromkeys(
        (operator.mod, math.fmod, math.remainder, numpy_names.fmod), _each(_one, lambda r, x, y: -_quotient(r, x, y))
    ),
    operator.add: _each(_one, _one),
    operator.sub: _each(_one, lambda r, x, y: -1.0),
    operator.mul: _each(lambda r, x, y: y, lambda r, x, y: x),
    operator.truediv: _each(lambda r, x, y: _inverse(y, r), _along_divisor),
    fast.fma: _each(lambda r, x, y, z: y, lambda r, x, y, z: x, _one),
    numpy_names.clip: _of_clip,
    math.log: _of_logarithm,
    math.copysign: _each(_of_copysign, _none),
    math.atan2: _of_atan2,
    math.hypot: lambda place, r, *sides: Slope(sides[place] / r, r != 0),
    math.ldexp: _each(lambda r, x, n: _in_libdevice("exp2", r, n)),
}
