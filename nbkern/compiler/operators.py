"""What Python's operators and built-in functions do in a kernel's own statements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nbkern.compiler import floats
from nbkern.compiler.control import Range
from nbkern.compiler.functions import device_function
from nbkern.compiler.promotion import common_type, python_float
from nbkern.compiler.shapes import Shape
from nbkern.compiler.values import Scalar, Value, convert, is_count, libdevice, maximum, minimum, pick
from nbkern.plan import dtypes
from nbkern.plan.dtypes import int64, uint64

Rule = Callable[..., Any]  # compile-time Python, on an expression's operands


def _truth(x: Any) -> Any:
    return x != 0 if isinstance(x, Value) else bool(x)


def _negation(x: Any) -> Any:
    return x == 0 if isinstance(x, Value) else not x


def _inverse(x: Any) -> Any:
    return not x if isinstance(x, bool) else ~x  # the same whether or not the bool is known at compile time


def _integer(x: Any) -> Any:
    if not isinstance(x, Value):
        return int(x)
    return x if x.dtype == uint64 else convert(x, int64)


def _floating(x: Any) -> Any:
    return x * 1.0 if isinstance(x, Value) else float(x)


def _any(items: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, map(_truth, items), False)


def _all(items: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, map(_truth, items), True)


def _contains(container: Any, x: Any) -> Any:
    if isinstance(container, str):
        return x in container
    if not isinstance(container, Range):
        return _any(x == item for item in container)
    start, stop, step = container.item, container.stop, container.step
    is_between = (step > 0) & (x >= start) & (x < stop) | (step < 0) & (x <= start) & (x > stop)
    return is_between & ((x - start) % step == 0)


def on_items(function: Rule) -> Rule:
    """As `min` and `max` take them: one by one, or in a tuple."""
    return lambda *operands: function(*(operands if len(operands) > 1 else operands[0]))


def _flooring(function: Rule, on_floats: Rule) -> Rule:
    def apply(a: Scalar, b: Scalar) -> Scalar:
        kinds = [x.dtype if isinstance(x, Value) else x for x in (a, b)]
        is_floating = isinstance(a, Value) | isinstance(b, Value) and common_type(*kinds).kind == "float"
        return on_floats(*floats.as_floats(a, b)) if is_floating else function(a, b)

    return apply


_floor_divide = _flooring(operator.floordiv, floats.floor_quotient)
_remainder = _flooring(operator.mod, floats.remainder)


@device_function
def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    if exponent < 0:
        raise ValueError("integers to negative powers are refused, as in NumPy")
    result, square = convert(1, int64), convert(base, int64)
    while exponent:
        if exponent & 1:
            result *= square
        square *= square
        exponent >>= 1
    return result


def _fractional_power(base: Scalar, exponent: Scalar) -> Scalar:
    if not isinstance(base, Value) and not isinstance(exponent, Value):
        return base**exponent
    if common_type(*(x.dtype if isinstance(x, Value) else x for x in (base, exponent))).kind == "float":
        return libdevice("pow", *floats.as_floats(base, exponent))
    return convert(floats.power_of_integers(base, convert(exponent, int64)), python_float)


def inverse_power(base: Scalar, exponent: Scalar) -> Scalar:
    """`base ** -exponent`, for which integers too give a float."""
    is_unsigned = isinstance(exponent, Value) and exponent.dtype.kind == "uint"
    return _fractional_power(base, -(convert(exponent, int64) if is_unsigned else exponent))


def _item(values: tuple[Any, ...], index: Any) -> Any:
    return pick(values, index % len(values))


def _logarithm(x: Scalar, base: Scalar) -> Value:
    return floats.logarithm(floats.as_floats(x, base)[0], base)


@functools.cache
def cast(name: str) -> Rule:
    """What calling one of NumPy's scalar types does. A float16 is then a float32, as in any register."""

    def apply(x: Scalar) -> Scalar:
        if not isinstance(x, Value):
            return np.dtype(name).type(x).item()
        return floats.rounded_to_half(x) if name == "float16" else convert(x, dtypes.BY_NAME[name])

    return apply


_BINARY = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift".split()  # noqa: SIM905
IN_PLACE = {getattr(operator, "i" + name.rstrip("_")): getattr(operator, name) for name in (*_BINARY, "pow")}
_OPERATORS = [getattr(operator, name) for name in (*_BINARY, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos")]
_RULES: dict[Any, Rule] = {function: function for function in (*_OPERATORS, abs)}
_RULES |= {bool: _truth, operator.not_: _negation, operator.invert: _inverse, int: _integer, float: _floating}
_RULES |= {range: Range.of, operator.contains: _contains, any: _any, all: _all, sum: sum}
_ON_NUMBERS: dict[Any, Rule] = {min: on_items(minimum), max: on_items(maximum), inverse_power: inverse_power}
_ON_NUMBERS |= {operator.floordiv: _floor_divide, operator.mod: _remainder}
_ON_NUMBERS |= {divmod: lambda a, b: (_floor_divide(a, b), _remainder(a, b))}
_RULES |= {function: function for function in (operator.floordiv, operator.mod, divmod)}  # for records


def holds_numbers(shape: Shape | None) -> bool:
    return shape is not None and shape.kind == "tuple" and all(part.is_scalar for part in shape.parts)


def is_python_float(shape: Shape | None) -> bool:
    return shape is not None and shape.is_scalar and (shape.detail is python_float or isinstance(shape.detail, float))


def holds_python_floats(shape: Shape | None) -> bool:
    """Numba has no common type for such a tuple's items."""
    return shape is not None and holds_numbers(shape) and any(map(is_python_float, shape.parts))


def rule_for(function: Any, shapes: list[Shape]) -> Rule | None:
    """None leaves the expression to Numba."""
    function, first = IN_PLACE.get(function, function), shapes[0]
    scalars, constant = all(s.is_scalar for s in shapes), not any(s.registers for s in shapes)
    if function in (pow, operator.pow) and scalars and len(shapes) == 2:
        if constant or is_count(shapes[1].detail):
            return operator.pow
        if common_type(*(s.detail for s in shapes)).kind != "float":
            return _integer_power if shapes[1].registers else _fractional_power
    if function in _ON_NUMBERS and (scalars or (len(shapes) == 1 and holds_numbers(first))):
        return _ON_NUMBERS[function]
    if function in _RULES:
        return _RULES[function]
    if function is operator.getitem and holds_python_floats(first) and shapes[1].kind == "register":
        return _item
    if function in (operator.getitem, len) and first.kind == "record":
        return function
    if function in (operator.is_, operator.is_not) and not scalars:
        return function
    if scalars and constant:
        return function if getattr(function, "__module__", None) == math.__name__ or function is round else None
    return _logarithm if function is math.log and scalars and len(shapes) == 2 else None
