"""The numbers of a user's function: Python's, with each float step rounded to one type."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkern.compiler import floats, integers
from nbkern.compiler.binder import bind
from nbkern.compiler.promotion import Number, bounds_of, python_float
from nbkern.compiler.values import Operator, Scalar, Value, convert, is_count, is_scalar, libdevice, select
from nbkern.plan.dtypes import DType, bool_, float64, uint64

_math = bind("math")

_FLOORING = {operator.floordiv: floats.floor_quotient, operator.mod: floats.remainder}
_MOST_FACTORS = 4  # of a float's power that is multiplied out; the roundings of more would add up


def _kind(x: Scalar | DType) -> DType | Number:
    return x.dtype if isinstance(x, Value) else x


def is_float(x: Scalar | DType) -> bool:
    kind = _kind(x)
    return kind.kind == "float" if isinstance(kind, DType) else isinstance(kind, float)


@dataclass(frozen=True)
class Arithmetic:
    """Its operations take numbers of which one at least is known only at run time."""

    dtype: DType  # of its floats

    def float_type(self, *operands: Scalar | DType) -> DType:
        """A float64 that the author asked for stays one."""
        return float64 if any(_kind(x) is float64 for x in operands) else self.dtype

    def merged_type(self, *kinds: DType | Number) -> DType:
        """Of a variable that holds any of them."""
        if any(map(is_float, kinds)):
            return self.float_type(*kinds)
        if all(kind is bool_ or isinstance(kind, bool) for kind in kinds):
            return bool_
        return integers.merged_type(*map(bounds_of, kinds))

    def floats(self, *operands: Scalar) -> list[Value]:
        return [convert(x, self.float_type(*operands)) for x in operands]

    def exactly(self, function: Callable[..., Value], *operands: Scalar) -> Value:
        """For a function of floats that would magnify an integer's rounding."""
        dtype = self.float_type(*operands)
        if all(is_float(x) or _is_held(x, dtype) for x in operands):
            return function(*self.floats(*operands))
        return convert(function(*(convert(convert(x, dtype) if is_float(x) else x, float64) for x in operands)), dtype)

    def add_or_subtract(self, function: Operator, a: Scalar, b: Scalar) -> Value:
        if not (is_float(a) or is_float(b)):
            return integers.arithmetic(function, a, b)
        (a_high, a_low), (b_high, b_low) = self._parts(a, b)
        total = function(a_high, b_high)
        return total + a_low if a_low is not None else total if b_low is None else function(total, b_low)

    def multiply(self, function: Operator, a: Scalar, b: Scalar) -> Value:
        if is_float(a) or is_float(b):
            return libdevice("mul_rn", *self.floats(a, b))  # which ptxas never fuses with an addition
        return integers.arithmetic(function, a, b)

    def divide(self, function: Operator, a: Scalar, b: Scalar) -> Value:
        if is_float(a) or is_float(b):
            return function(*self.floats(a, b))
        if _is_held(a, float64) and _is_held(b, float64):
            return self.exactly(function, a, b)
        sizes = (convert(integers.magnitude(x) if isinstance(x, Value) else abs(x), uint64) for x in (a, b))
        return convert(_math.divide_integers(convert(a, float64) / convert(b, float64), *sizes), self.dtype)

    def floor_divide(self, function: Operator, a: Scalar, b: Scalar) -> Value:
        if is_float(a) or is_float(b):
            return self.exactly(_FLOORING[function], a, b)
        return integers.division(function, a, b)

    def compare(self, function: Operator, a: Scalar, b: Scalar) -> Value:
        if not (is_float(a) or is_float(b)):
            return integers.comparison(function, a, b)
        (a_high, a_low), (b_high, b_low) = self._parts(a, b)
        if a_low is not None:  # the difference is exact wherever it is small enough to matter
            return function(a_low, b_high - a_high)
        return function(a_high, b_high) if b_low is None else function(a_high - b_high, b_low)

    def on_bits(self, function: Operator, a: Scalar, b: Scalar) -> Value:
        if is_float(a) or is_float(b):
            raise TypeError("this operator takes integers, not floats")
        return (integers.shift if function in (operator.lshift, operator.rshift) else integers.bitwise)(function, a, b)

    def power(self, function: Operator, base: Scalar, exponent: Scalar) -> Scalar:
        if is_count(exponent) and not (is_float(base) and exponent > _MOST_FACTORS):
            return Value.__pow__(as_python(base, self), exponent) if exponent else 1.0 if is_float(base) else 1
        if not isinstance(base, Value) and base == 2 and (is_float(base) or is_float(exponent)):
            return libdevice("exp2", *self.floats(exponent))  # which is quicker, and exact at whole numbers
        if is_float(exponent):
            return libdevice("pow", *self.floats(base, exponent))
        if not isinstance(exponent, Value):
            return self.divide(operator.truediv, 1, base) if exponent == -1 else self.float_power(base, exponent)
        if is_float(base):
            return self.float_power(base, exponent)
        exponent = integers.arithmetic(operator.add, exponent, 0)  # it may be a bool
        if (small := integers.small_power(base, exponent)) is not None:
            return small
        wide = floats.power_of_integers(base, exponent)
        return convert(wide, self.dtype) if integers.bounds(exponent)[1] <= 0 else wide

    def float_power(self, base: Scalar, exponent: Scalar) -> Value:
        """For an integer exponent, whose last bit a float may lose."""
        x, n = self.floats(base, exponent)
        size = libdevice("pow", abs(x), n)
        return select(exponent & 1 != 0, libdevice("copysign", size, x), size)

    def _parts(self, *operands: Scalar) -> list[tuple[Value, Value | None]]:
        """Each as a float and, for an integer that this may not hold, what it lacks."""
        dtype = self.float_type(*operands)

        def parts(x: Scalar) -> tuple[Value, Value | None]:
            if is_float(x) or _is_held(x, dtype):
                return convert(x, dtype), None
            if isinstance(x, Value):
                return floats.split(x, dtype)
            dropped = abs(x).bit_length() - floats.precision(dtype)
            high = x >> dropped << dropped
            return convert(high, dtype), convert(x - high, dtype) if x != high else None

        return list(map(parts, operands))


def _is_held(integer: Scalar, dtype: DType) -> bool:
    return max(map(abs, integers.bounds(integer))) <= 1 << floats.precision(dtype)


def _operator(method: Callable[..., Scalar], function: Operator) -> tuple[Operator, Operator]:
    def apply(self: PythonNumber, a: Any, b: Any) -> Any:
        if not (is_scalar(a) and is_scalar(b)):
            return NotImplemented
        return as_python(method(self.arithmetic, function, *map(_as_plain_value, (a, b))), self.arithmetic)

    return lambda self, other: apply(self, self, other), lambda self, other: apply(self, other, self)


def _comparison(function: Operator) -> Operator:
    return _operator(Arithmetic.compare, function)[0]


class PythonNumber(Value):
    """A run-time value whose operators follow an `Arithmetic`, and not a kernel's rules."""

    __slots__ = ("arithmetic",)
    arithmetic: Arithmetic

    __add__, __radd__ = _operator(Arithmetic.add_or_subtract, operator.add)
    __sub__, __rsub__ = _operator(Arithmetic.add_or_subtract, operator.sub)
    __mul__, __rmul__ = _operator(Arithmetic.multiply, operator.mul)
    __truediv__, __rtruediv__ = _operator(Arithmetic.divide, operator.truediv)
    __floordiv__, __rfloordiv__ = _operator(Arithmetic.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _operator(Arithmetic.floor_divide, operator.mod)
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda b, a: (a // b, a % b))
    __pow__, __rpow__ = _operator(Arithmetic.power, operator.pow)  # type: ignore[assignment]
    __and__, __rand__ = _operator(Arithmetic.on_bits, operator.and_)
    __or__, __ror__ = _operator(Arithmetic.on_bits, operator.or_)
    __xor__, __rxor__ = _operator(Arithmetic.on_bits, operator.xor)
    __lshift__, __rlshift__ = _operator(Arithmetic.on_bits, operator.lshift)
    __rshift__, __rrshift__ = _operator(Arithmetic.on_bits, operator.rshift)
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))  # type: ignore[assignment]
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))  # type: ignore[assignment]

    def __abs__(self) -> Value:
        plain = _as_plain_value(self)
        return as_python(abs(plain) if is_float(self) else integers.magnitude(plain), self.arithmetic)

    def __invert__(self) -> Value:
        """Of a bool, it is `not`, as in NumPy."""
        return self ^ (True if self.dtype == bool_ else -1)


def whole(name: str, x: Scalar) -> Scalar:
    """NumPy's `floor`, `ceil` or `trunc`, under which a zero keeps its sign."""
    if not is_float(x):
        return x + 0
    return libdevice(name, x) if isinstance(x, Value) else float(getattr(np, name)(x))


def rounded(x: Scalar, decimals: Any = 0) -> Scalar:
    """Python's `round` to so many digits, under which a zero keeps its sign."""
    if not isinstance(decimals, int):
        raise TypeError("round's number of digits must be a constant integer")
    if not isinstance(x, Value):
        return round(x, decimals)
    if is_float(x):
        return floats.rounded(_as_plain_value(x), decimals)
    quotient, rest = divmod(x, unit := 10 ** max(-decimals, 0))
    return (quotient + (2 * rest + (quotient & 1) > unit)) * unit


def floor(x: Scalar) -> Scalar:
    return whole("floor", x)


def ceil(x: Scalar) -> Scalar:
    return whole("ceil", x)


def trunc(x: Scalar) -> Scalar:
    return whole("trunc", x)


def _as_plain_value(x: Scalar) -> Scalar:
    return Value(x.dtype, x.llvm) if isinstance(x, Value) else x


def as_python(x: Any, arithmetic: Arithmetic) -> Any:
    """The same object, with a `PythonNumber` for a run-time value, in a tuple too."""
    if isinstance(x, tuple):
        return tuple.__new__(type(x), [as_python(item, arithmetic) for item in x])
    if not isinstance(x, Value):
        return x
    if x.dtype.is_integer:
        x = integers.bounded(x, *integers.bounds(x))
    elif x.dtype == python_float:
        x = convert(x, arithmetic.dtype)
    number = PythonNumber(x.dtype, x.llvm)
    number.arithmetic = arithmetic
    return number
