"""NumPy's elementwise functions, as plain functions of numbers.

Each gets its arguments in the types of NumPy's loop, and its result is wrapped or rounded to the loop's.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[..., Any]


def _unary(function: Function) -> Function:
    return lambda x: function(x)


def _binary(function: Function) -> Function:
    return lambda x, y: function(x, y)


def of_mixed_signs(compare: Function) -> Function:
    """For int64 and uint64, which no one type holds."""
    return lambda x, y: compare(x >= 0, y >= 0) if (x < 0) | (y < 0) else compare(np.uint64(x), np.uint64(y))


def complex_product(a: float, b: float, c: float, d: float) -> tuple[float, float]:
    """Of a + bi and c + di."""
    return a * c - b * d, a * d + b * c


def _integer_power(base: Any, exponent: Any) -> Any:
    if exponent < 0:  # NumPy raises, which a kernel cannot; this is the integer part
        return (base if exponent & 1 else 1) if abs(base) == 1 else 0
    result, square, left = np.int64(1), np.int64(base), np.uint64(exponent)
    while left:
        result = np.int64(result * square) if left & 1 else result
        square, left = np.int64(square * square), np.uint64(left >> 1)
    return result


def _integer_fmod(x: int, y: int) -> int:
    rest = x % y
    return rest - y if (rest != 0) & ((x < 0) != (y < 0)) else rest


def _gcd(x: Any, y: Any) -> Any:
    a, b = np.uint64(abs(x)), np.uint64(abs(y))
    while b:
        a, b = b, np.uint64(a % b)
    return a


def _bit_count(x: Any) -> int:
    left, count = np.uint64(abs(x)), 0
    while left:
        left, count = np.uint64(left & left - 1), count + 1
    return count


def _cube_root(x: float) -> float:
    root = math.copysign(abs(x) ** (1 / 3), x)
    return root + (x / root / root - root) / 3 if 0 < abs(x) < math.inf else x  # 1 / 3 was rounded


def _hypotenuse(x: float, y: float) -> float:
    """CUDA's may round up to infinity beside the largest number, even where the other side adds nothing."""
    a, b = abs(x), abs(y)
    return a if b * 2.0**30 < a else b if a * 2.0**30 < b else math.hypot(a, b)


def _log_of_sum(x: float, y: float) -> float:
    return x + math.log(2) if x == y else max(x, y) + math.log1p(math.exp(-abs(x - y)))


def _log2_of_sum(x: float, y: float) -> float:
    return x + 1 if x == y else max(x, y) + math.log1p(2 ** -abs(x - y)) * math.log2(math.e)


def _fraction_and_whole(x: float) -> tuple[float, float]:
    return math.copysign(0.0 if math.isinf(x) else x - math.trunc(x), x), math.trunc(x)


def _mantissa_and_exponent(x: float) -> tuple[float, int]:
    return math.frexp(x)


_KNOWN_TO_THE_COMPILER = """absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh ceil copysign cos cosh exp
    exp2 expm1 fabs floor isfinite isinf isnan log log10 log1p log2 maximum minimum power rint sign sin sinh sqrt
    square tan tanh trunc"""
COMPARISONS: dict[Any, Function] = {np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq}
COMPARISONS |= {np.greater: operator.gt, np.greater_equal: operator.ge, np.not_equal: operator.ne}
_NAMED: dict[Any, Function] = {
    **{getattr(np, name): getattr(np, name) for name in _KNOWN_TO_THE_COMPILER.split()},
    **COMPARISONS,
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv},
    **{np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.divmod: divmod, np.fmod: math.fmod},
    **{np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor},
    **{np.left_shift: operator.lshift, np.right_shift: operator.rshift, np.invert: operator.invert},
    **{np.negative: operator.neg, np.positive: operator.pos, np.conjugate: operator.pos},
    **{np.logical_not: operator.not_, np.float_power: pow, np.ldexp: math.ldexp},
}

FORMULAS: dict[Any, Function] = {
    **{ufunc: (_unary if ufunc.nin == 1 else _binary)(function) for ufunc, function in _NAMED.items()},
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    np.logical_and: lambda x, y: (x != 0) & (y != 0),
    np.logical_or: lambda x, y: (x != 0) | (y != 0),
    np.logical_xor: lambda x, y: (x != 0) != (y != 0),
    np.fmax: lambda x, y: x if (x > y) | (y != y) else y,
    np.fmin: lambda x, y: x if (x < y) | (y != y) else y,
    np.reciprocal: lambda x: 1 / x,
    np.signbit: lambda x: math.copysign(1.0, x) < 0,
    np.heaviside: lambda x, at_zero: 1.0 if x > 0 else 0.0 if x < 0 else at_zero if x == 0 else x,
    np.hypot: _hypotenuse,
    np.cbrt: _cube_root,
    np.logaddexp: _log_of_sum,
    np.logaddexp2: _log2_of_sum,
    np.modf: _fraction_and_whole,
    np.frexp: _mantissa_and_exponent,
    np.gcd: _gcd,
    np.lcm: lambda x, y: np.uint64(abs(x)) // _gcd(x, y) * np.uint64(abs(y)),
    np.bitwise_count: _bit_count,
    np.where: lambda test, x, y: x if test else y,
}
ON_INTEGERS: dict[Any, Function] = {
    np.power: _integer_power,
    np.fmod: _integer_fmod,
    np.reciprocal: lambda x: x if abs(x) == 1 else 0,
}
