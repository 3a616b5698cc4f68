"""Integers that do not wrap within int64. Each carries its range, so that most arithmetic stays in 32 bits."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from nbkern.compiler.promotion import Bounded, bounds_of, fits
from nbkern.compiler.values import Operator, Scalar, Value, by_squaring, convert, maximum, minimum, select
from nbkern.plan.dtypes import DType, bool_, int32, int64, uint64

Bounds = tuple[int, int]

# A variable that holds several integers takes the first of these widths that suits, so that a loop's types settle.
_MERGED_BITS = 8, 24, 31, 63


def bounds(x: Scalar) -> Bounds:
    return bounds_of(x.dtype if isinstance(x, Value) else x)


def bounded(x: Value, low: int, high: int) -> Value:
    """The caller vouches for the range."""
    return convert(x, _bounded_type(low, high))


def _holder(*ranges: Bounds) -> DType:
    """Beyond 64 bits they wrap, which keeps the low ones right."""
    ends = [end for pair in ranges for end in pair]
    widest = int64 if min(ends) < 0 else uint64
    return next((dtype for dtype in (int32, int64) if all(fits(end, dtype) for end in ends)), widest)


def _bounded_type(low: int, high: int) -> DType:
    dtype = _holder((low, high))
    return Bounded(**vars(dtype), low=low, high=high) if fits(low, dtype) and fits(high, dtype) else dtype


def merged_type(*ranges: Bounds) -> DType:
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    bits = next((bits for bits in _MERGED_BITS if -(1 << bits) <= low and high < 1 << bits), 64)
    return _bounded_type(-(1 << bits) if low < 0 else 0, (1 << bits) - 1)


def _within(result: Bounds, function: Callable[..., Value], *operands: Scalar) -> Value:
    dtype = _holder(result, *map(bounds, operands))
    return bounded(function(*(convert(x, dtype) if isinstance(x, Value) else x for x in operands)), *result)


def _extremes(function: Operator, a: Iterable[int], b: Iterable[int]) -> Bounds:
    """Of a function that is monotonic in each argument."""
    corners = list(itertools.starmap(function, itertools.product(a, b)))
    return min(corners), max(corners)


def arithmetic(function: Operator, a: Scalar, b: Scalar) -> Value:
    """`+`, `-` or `*`."""
    return _within(_extremes(function, bounds(a), bounds(b)), function, a, b)


def comparison(function: Operator, a: Scalar, b: Scalar) -> Value:
    dtype = _holder(bounds(a), bounds(b))
    return function(convert(a, dtype), convert(b, dtype))


def extreme(function: Callable[..., Any], *operands: Scalar) -> Value:
    """`min` or `max`."""
    lows, highs = zip(*map(bounds, operands), strict=True)
    return _within((function(lows), function(highs)), minimum if function is min else maximum, *operands)


def magnitude(x: Value) -> Value:
    low, high = bounds(x)
    return _within((max(low, -high, 0), max(-low, high)), abs, x)


def division(function: Operator, a: Scalar, b: Scalar) -> Value:
    """`//` or `%`. Division by zero, which padding may bring about, gives 0 as in NumPy."""
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    divisors = [it for it in (b_low, -1, 1, b_high) if it and b_low <= it <= b_high]
    if not divisors:
        raise ZeroDivisionError("integer division by zero")
    may_be_zero = b_low <= 0 <= b_high
    quotients = _extremes(operator.floordiv, (a_low, a_high, 0 if may_be_zero else a_low), divisors)

    def divide(x: Scalar, y: Scalar) -> Value:
        dtype = _holder(quotients, bounds(a), bounds(b))
        x = convert(x, dtype.unsigned if min(a_low, b_low) >= 0 else dtype)  # unsigned needs no correction
        y = convert(y, x.dtype) if isinstance(y, Value) else y
        return select(y == 0, 0, function(x, select(y == 0, 1, y))) if may_be_zero else function(x, y)

    rests = min(b_low + 1, 0), max(b_high - 1, 0)
    return _within(quotients if function is operator.floordiv else rests, divide, a, b)


def bitwise(function: Operator, a: Scalar, b: Scalar) -> Value:
    if all(x.dtype == bool_ if isinstance(x, Value) else isinstance(x, bool) for x in (a, b)):
        return function(convert(a, bool_), convert(b, bool_))
    ranges = bounds(a), bounds(b)
    masks = [high for low, high in ranges if low >= 0]
    if function is operator.and_ and masks:
        return _within((0, min(masks)), function, a, b)
    size = 1 << max(max(end, ~end).bit_length() for pair in ranges for end in pair)
    return _within((0 if len(masks) == 2 else -size, size - 1), function, a, b)


def shift(function: Operator, a: Scalar, count: Scalar) -> Value:
    if not isinstance(count, Value) and function is operator.rshift:
        count = min(count, _holder(bounds(a)).bits - 1)
    counts = [min(max(end, 0), 64) for end in bounds(count)]
    if not isinstance(count, Value) and function is operator.lshift:
        return arithmetic(operator.mul, a, 1 << count)
    return _within(_extremes(function, bounds(a), counts), function, a, count)


def small_power(base: Scalar, exponent: Value) -> Value | None:
    """If the ranges show that it is an integer within int64."""
    (low, high), largest = bounds(exponent), max(map(abs, bounds(base)))
    if low < 0 or high > 63 or not fits(size := max(largest, 1) ** high, int64):
        return None
    result = by_squaring(convert(base, _holder((-size, size), bounds(base))), exponent, high.bit_length())
    return bounded(result, -size if bounds(base)[0] < 0 else 0, size)
