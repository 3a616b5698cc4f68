"""The typing of a user's function of numbers, which means what it means in Python.

Its products are `mul.rn`, which ptxas never fuses with a sum.
"""

from __future__ import annotations

import functools
import math
import operator
import types as python_types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core.errors import TypingError
from numba.cuda.typing.templates import Signature

from nbkern import sources
from nbkern.compiler import floats, functions, integers, numpy_names, operators
from nbkern.compiler.binder import bind
from nbkern.compiler.bridge import NUMBA_SCALARS, Staged, shape_of
from nbkern.compiler.duals import Dual, WithSlopes, differentiate, is_dual, without_slopes
from nbkern.compiler.operators import Rule
from nbkern.compiler.partials import PARTIALS
from nbkern.compiler.python_numbers import Arithmetic, as_python, is_float, rounded, whole
from nbkern.compiler.shapes import Shape, merge
from nbkern.compiler.tables import Table, place_in
from nbkern.compiler.tracing import compilation
from nbkern.compiler.typing_rules import TypingRules, caller, python_function
from nbkern.compiler.values import Scalar, Value, convert, libdevice, maximum, minimum, pick, select
from nbkern.plan.derivatives import Derivative
from nbkern.plan.dtypes import DType, bool_, float32, int32, int64

_math = bind("math")

_MOST_SELECTED = 8  # a longer tuple of constants is looked up in memory


def _extreme(function: Any, arithmetic: Arithmetic, *operands: Scalar) -> Scalar:
    if not any(map(is_float, operands)):
        return integers.extreme(function, *operands)
    values, bound = arithmetic.floats(*operands), operands[-1]
    is_bound = len(operands) == 2 and not isinstance(bound, Value) and math.isfinite(bound)
    if is_bound and values[0].dtype == float32 and compilation().capability >= (8, 0):
        return _math.extreme_or_nan(*values, extreme=function.__name__)  # Python too keeps a NaN that comes first
    return (minimum if function is min else maximum)(*values)


def _round(arithmetic: Arithmetic, x: Scalar, digits: Any = None) -> Scalar:
    return _as_integer(rounded(x)) if digits is None else rounded(x, digits)


def _whole(name: str, arithmetic: Arithmetic, x: Value) -> Value:
    return _as_integer(whole(name, x))


def _as_integer(x: Value) -> Value:
    """A float that stands for one of Python's integers, which have no -0."""
    return x + 0.0 if is_float(x) else x


def _periodic(name: str, arithmetic: Arithmetic, *operands: Scalar) -> Value:
    return arithmetic.exactly(functools.partial(libdevice, name), *operands)


def _logarithm(arithmetic: Arithmetic, x: Scalar, base: Scalar = None) -> Value:
    x = arithmetic.floats(x, base)[0] if isinstance(base, Value) else arithmetic.floats(x)[0]
    return libdevice("log", x) if base is None else floats.logarithm(x, base)


def _float_power(arithmetic: Arithmetic, x: Scalar, y: Scalar) -> Value:
    return libdevice("pow", *arithmetic.floats(x, y)) if is_float(y) else arithmetic.float_power(x, y)


def _times_power_of_two(arithmetic: Arithmetic, x: Scalar, n: Scalar) -> Value:
    if is_float(n):
        raise TypeError("ldexp's exponent must be an integer")
    limited = integers.extreme(min, integers.extreme(max, n, -(2**30)), 2**30) if isinstance(n, Value) else n
    return libdevice("ldexp", arithmetic.floats(x)[0], convert(limited, int32))


def _item(arithmetic: Arithmetic, values: tuple[Any, ...], index: Value) -> Any:
    numbers = np.array(values, object).ravel()
    if not any(isinstance(x, Value) for x in numbers) and numbers.size > min(len(values), _MOST_SELECTED):
        return Table.of(np.array(values), arithmetic.dtype)[index]
    dtype = arithmetic.merged_type(*(x.dtype if isinstance(x, Value) else x for x in values), False)
    place, is_inside = place_in(len(values), index)
    return convert(select(is_inside, pick(tuple(convert(x, dtype) for x in values), place), False), dtype)


_RULES: dict[Any, Rule] = {
    **{function: functools.partial(_extreme, function) for function in (min, max)},
    **{it: functools.partial(_whole, it.__name__) for it in (math.floor, math.ceil, math.trunc)},
    **{it: functools.partial(_periodic, it.__name__) for it in (math.sin, math.cos, math.tan)},
    **{it: functools.partial(_periodic, it.__name__) for it in (math.fmod, math.remainder)},
    math.log: _logarithm,
    math.log2: functools.partial(_logarithm, base=2),
    math.log10: functools.partial(_logarithm, base=10),
    math.pow: _float_power,
    math.ldexp: _times_power_of_two,
    round: _round,
    int: lambda arithmetic, x: convert(x, int64) if is_float(x) else x + 0,
    float: lambda arithmetic, x: arithmetic.floats(x)[0],
}
_ON_TUPLES = min, max, any, all, operator.contains
_MATH_BY_OPERATORS: dict[Any, Rule] = {  # for which libdevice has no function of floats
    math.isnan: lambda x: x != x,
    math.isinf: lambda x: abs(x) == math.inf,
    math.isfinite: lambda x: abs(x) < math.inf,
    math.degrees: lambda x: x * math.degrees(1),
    math.radians: lambda x: x * math.radians(1),
}


@functools.cache
def _with(arithmetic: Arithmetic, function: Any) -> Rule:
    rule = functools.partial(_item if function is operator.getitem else _RULES[function], arithmetic)
    return operators.on_items(rule) if function in (min, max) else rule


@functools.cache
def _instance_test(classes: tuple[Any, ...]) -> Rule:
    def test(x: Scalar, _: Any) -> bool:
        kind = (bool if x.dtype == bool_ else float if is_float(x) else int) if isinstance(x, Value) else type(x)
        return issubclass(float if kind is Dual else kind, classes)

    return test


@functools.cache
def _on_python_numbers(rule: Rule, arithmetic: Arithmetic) -> Rule:
    return lambda *operands: as_python(rule(*as_python(operands, arithmetic)), arithmetic)


def _item_with_slopes(values: tuple[Any, ...], index: Value) -> Dual:
    place, is_inside = place_in(len(values), index)
    first = next(x for x in values if isinstance(x, Dual))
    return select(is_inside, pick(tuple(map(first.standing_for, values)), place), 0.0)


@functools.cache
def _with_slopes(arithmetic: Arithmetic, function: Any, rule: Rule | None) -> Rule:
    """With no rule it is one of `math`'s, which Numba would have compiled."""
    own = _MATH_BY_OPERATORS.get(function) or (lambda *xs: libdevice(function.__name__, *arithmetic.floats(*xs)))
    rule = WithSlopes(function, rule or own)
    return operators.on_items(rule) if function in (min, max) else rule


@functools.cache
def _caller_with_slopes(keywords: tuple[str, ...]) -> Rule:
    def call(callee: Any, *arguments: Any) -> Any:
        function = callee.function if isinstance(callee, functions.DeviceFunction) else callee
        is_known = isinstance(function, python_types.FunctionType) and function in PARTIALS
        return caller(keywords)(WithSlopes(function, callee) if is_known else callee, *arguments)

    return call


@functools.cache
def _derivative(arithmetic: Arithmetic, keywords: tuple[str, ...]) -> Rule:
    def call(derivative: Derivative, *arguments: Any) -> tuple[Any, ...]:
        upstream, *given = arguments if derivative.takes_upstream else (1.0, *arguments)
        function = functools.partial(_caller_with_slopes(keywords), _callable(derivative.function, arithmetic.dtype))
        wanted = range(len(given)) if derivative.wanted is None else derivative.wanted
        return differentiate(function, given, wanted, upstream, arithmetic)

    return call


def _callable(value: Any, dtype: DType) -> Any:
    """What a plain function calls in place of a Python function. Any other value stays."""
    value = value.function if isinstance(value, functions.DeviceFunction) else value
    if not isinstance(value, python_types.FunctionType):
        return value
    return value if _runs_at_compile_time(value) else functions.plain_function(value, dtype)


def _runs_at_compile_time(function: Any) -> bool:
    """The package's own do, such as `fast.exp2` and `tile.select`, but for its stand-ins for NumPy's."""
    return sources.covers(function.__module__ or "") and function.__module__ != numpy_names.__name__


class PlainRules(TypingRules):
    """The functions that it calls are typed like it."""

    def __init__(self, numba_context: Any, dtype: DType) -> None:
        super().__init__(numba_context)
        self._arithmetic = Arithmetic(dtype)

    def constant(self, value: Any) -> Any:
        value, dtype = super().constant(value), self._arithmetic.dtype
        return Table.of(value, dtype) if isinstance(value, np.ndarray) else _callable(value, dtype)

    def resolve_function_type(self, callee: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        """Numba would answer with its own types, to which no number is a Python one."""
        function = python_function(callee)
        if function is type:
            raise TypingError("type() cannot be used here: use isinstance(x, float), int or bool")
        if function is isinstance and len(args) == 2 and (it := shape_of(args[0])) and without_slopes(it).is_scalar:
            classes = args[1] if isinstance(args[1], types.BaseTuple) else (args[1],)
            return self._bridged(_instance_test(tuple(map(python_function, classes))), args)
        if isinstance(callee, Staged) and not function:
            keywords, operands = tuple(dict(kws)), [callee, *args, *dict(kws).values()]
            if callee.shape.detail is Derivative:
                return self._bridged(_derivative(self._arithmetic, keywords), operands)
            if any(is_dual(shape_of(kind)) for kind in operands):
                return self._bridged(_caller_with_slopes(keywords), operands)
        return super().resolve_function_type(callee, args, kws)

    def _adapted(self, rule: Rule) -> Rule:
        return _on_python_numbers(rule, self._arithmetic)

    def _rule_for(self, function: Any, shapes: list[Shape]) -> Rule | None:
        function, first = operators.IN_PLACE.get(function, function), shapes[0]
        if (numbers := list(map(without_slopes, shapes))) != shapes:
            return self._rule_with_slopes(function, shapes, numbers)
        scalars = all(shape.is_scalar for shape in shapes)
        if isinstance(function, type) and issubclass(function, np.generic) and scalars:
            return operators.cast(np.dtype(function).name)
        if not any(shape.registers for shape in shapes):
            return operators.rule_for(function, shapes)
        if scalars and function in (operator.floordiv, operator.mod, divmod, operator.pow, pow):
            return function
        if function in _RULES and (scalars or (function in (min, max) and operators.holds_numbers(first))):
            return _with(self._arithmetic, function)
        if function is operator.getitem and first.kind == "tuple" and shapes[1].kind == "register":
            return _with(self._arithmetic, function) if operators.holds_numbers(first) or not first.registers else None
        return operators.rule_for(function, shapes)

    def _rule_with_slopes(self, function: Any, shapes: list[Shape], numbers: list[Shape]) -> Rule | None:
        if function is operator.getitem and operators.holds_numbers(numbers[0]) and shapes[1].kind == "register":
            return _item_with_slopes
        if function in PARTIALS and (any(map(is_dual, shapes)) or function in _ON_TUPLES):
            rule = self._rule_for(function, numbers)
            is_known = rule or function.__module__ == math.__name__
            return _with_slopes(self._arithmetic, function, rule) if is_known else None
        return operators.rule_for(function, shapes)

    def _arguments_for_numba(self, function: Any, kinds: Sequence[types.Type], shapes: list[Any]) -> list[types.Type]:
        if any(map(is_dual, shapes)):
            raise TypingError(f"{getattr(function, '__name__', 'This')} cannot be differentiated.")
        takes_floats = getattr(function, "__module__", None) == math.__name__
        if takes_floats and all(shape and shape.is_scalar for shape in shapes):
            floating = NUMBA_SCALARS[self._arithmetic.float_type(*(shape.detail for shape in shapes))]
            kinds = [floating] * len(kinds)
        return super()._arguments_for_numba(function, kinds, shapes)

    def _has_own_loop(self, shape: Shape | None) -> bool:
        return operators.holds_numbers(shape and without_slopes(shape))

    def _merge(self, a: Shape, b: Shape) -> Shape | None:
        return merge(a, b, self._arithmetic.merged_type)
