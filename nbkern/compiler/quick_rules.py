"""Single instructions for what a user's float32 function would otherwise spend several on."""

import functools
import math
from collections.abc import Callable
from typing import Any

from nbkern.compiler.binder import bind
from nbkern.compiler.promotion import python_float
from nbkern.compiler.shapes import Shape
from nbkern.compiler.tracing import compilation
from nbkern.compiler.values import Value, convert, select
from nbkern.plan.dtypes import float32, float64

_math = bind("math")


def quick_rule(function: Any, shapes: list[Shape]) -> Callable[..., Value] | None:
    first, *others = shapes
    if function is round and first.kind == "register" and first.detail.kind == "float":
        return _rounded if all(it.kind == "constant" and type(it.detail) is int for it in others) else None
    if (first.kind, first.detail) != ("register", float32):
        return None
    if function is math.exp2 and not others:
        return _exp2
    # Python's min and max keep a NaN that comes first, and drop one that comes later.
    is_bound = (
        len(others) == 1 and others[0].kind == "constant" and others[0].is_scalar and abs(others[0].detail) < 1e38
    )
    return (
        _bounded(function.__name__)
        if function in (min, max) and is_bound and compilation().capability >= (8, 0)
        else None
    )


def _rounded(x: Value, digits: int = 0) -> Value:
    """A float, as `math.floor` gives: no integer holds a NaN, or 1e30."""
    x = convert(x, float64) if x.dtype == python_float else x
    scaled = x * 10.0**digits if digits else x
    nearest = _math.nearest_integer(scaled, type=x.dtype)
    return select(nearest == 0, nearest, select(nearest == scaled, x, nearest / 10.0**digits)) if digits else nearest


def _exp2(x: Value) -> Value:
    """A subnormal result becomes 0."""
    return _math.exp2(x)


@functools.cache
def _bounded(extreme: str) -> Callable[[Value, float], Value]:
    return lambda x, bound: _math.extreme_or_nan(x, float(bound), extreme=extreme)
