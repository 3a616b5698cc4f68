"""Python's operations on floats that no instruction gives. Each takes run-time values of one float type."""

from __future__ import annotations

import math

from nbkern.compiler.binder import bind
from nbkern.compiler.promotion import common_type
from nbkern.compiler.values import Scalar, Value, by_squaring, convert, libdevice, minimum, select
from nbkern.plan.dtypes import DType, float16, float32, float64, int64

_math, _convert = bind("math"), bind("convert")

_EXPONENT_BITS = 11  # at a larger exponent, every integer but 0, 1 and -1 overflows float64


def as_floats(*operands: Scalar) -> list[Value]:
    """In the float type that a kernel combines them in."""
    dtype = common_type(*(x.dtype if isinstance(x, Value) else x for x in operands), 1.0)
    return [convert(x, dtype) for x in operands]


def remainder(x: Value, y: Value) -> Value:
    """It has y's sign. LLVM's own instruction becomes x - trunc(x / y) * y, which is not exact."""
    rest = libdevice("fmod", x, y)
    return select(rest == 0, libdevice("copysign", rest, y), select((rest < 0) != (y < 0), rest + y, rest))


def floor_quotient(x: Value, y: Value) -> Value:
    """The floor of the exact quotient, which may lie below a rounded one that is a whole number."""
    quotient = x / y
    rest = select(quotient == 0, x, libdevice("fma", -quotient, y, x))
    floor = libdevice("floor", quotient)
    overshot = (floor == quotient) & (abs(floor) < math.inf) & (rest != 0) & ((rest < 0) != (y < 0))
    corrected = select(overshot, floor + minimum(libdevice("floor", rest / y), -1.0), floor)
    return select((abs(x) == math.inf) & (y != 0), math.nan, corrected)


def logarithm(x: Value, base: Scalar) -> Value:
    """A power of the base gives a whole number where Python's does, so that its floor is right."""
    if isinstance(base, Value) or base not in (2, 10):
        below = libdevice("log", convert(base, float64)) if isinstance(base, Value) else math.log(base)
        return convert(libdevice("log", convert(x, float64)) / below, x.dtype)
    if base == 10:
        return convert(libdevice("log10", convert(x, float64)), x.dtype)
    found = libdevice("log2", x)
    return found if x.dtype == float32 else select(libdevice("exp2", rounded(found)) == x, rounded(found), found)


def rounded(x: Value, digits: int = 0) -> Value:
    """Ties go to the even neighbour. The result is a float, since no integer holds a NaN, or 1e30."""
    if not digits:
        return _math.nearest_integer(x, type=x.dtype)
    unit = convert(10.0 ** abs(digits), x.dtype)
    scaled = libdevice("mul_rn", x, unit) if digits > 0 else x / unit
    lost = libdevice("fma", x, unit, -scaled) if digits > 0 else libdevice("fma", -scaled, unit, x)
    nearest = rounded(scaled)
    is_false_tie = (abs(scaled - nearest) == 0.5) & (lost != 0)
    nearest = select(is_false_tie, scaled + libdevice("copysign", convert(0.5, x.dtype), lost), nearest)
    restored = nearest / unit if digits > 0 else libdevice("mul_rn", nearest, unit)
    return select(abs(scaled) < 2.0 ** precision(x.dtype), restored, x)


def rounded_to_half(x: Value) -> Value:
    """In float32, which is how a register holds a float16."""
    source = float32 if x.dtype == float32 else float64
    return _convert.widen_half(_convert.narrow(convert(x, source), type=float16, source=source))


def power_of_integers(base: Scalar, exponent: Value) -> Value:
    """A float64, since the exponent may be negative. It is exact as far as that type can be."""
    size, most = abs(convert(exponent, int64)), 2**_EXPONENT_BITS
    size = select((size >= most) | (size < 0), most - 2 + (size & 1), size)
    result = by_squaring(convert(base, float64), size, _EXPONENT_BITS)
    return select(exponent < 0, 1 / result, result)


def precision(dtype: DType) -> int:
    """In bits. The type holds every integer up to 2 to this power."""
    return 24 if dtype == float32 else 53


def split(n: Value, dtype: DType) -> tuple[Value, Value]:
    """An integer as a float that is no larger, and what that lacks."""
    high = _math.toward_zero(n, type=dtype, source=n.dtype)
    return high, _math.toward_zero(n - convert(high, n.dtype), type=dtype, source=n.dtype)
