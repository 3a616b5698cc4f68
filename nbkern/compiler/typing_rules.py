"""Numba's type inference, with records, compile-time functions and `promotion`'s rules for numbers."""

from __future__ import annotations

import functools
import math
import operator
import types as python_types
from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import types
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.errors import TypingError
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import models, register_model
from numba.cuda.typing.templates import Signature, signature

from nbkern.compiler import functions
from nbkern.compiler.bridge import NUMBA_SCALARS, Staged, dry_run, explain_failure, shape_of, type_of
from nbkern.compiler.control import Range, start_loop
from nbkern.compiler.promotion import common_type, fits, python_float
from nbkern.compiler.quick_rules import quick_rule
from nbkern.compiler.shapes import Shape, flatten, is_record, merge
from nbkern.compiler.values import Value, convert, is_count, is_scalar, maximum, minimum, pick
from nbkern.plan.dtypes import DType, float32, float64, int32, int64


class Bridged(Signature):
    """Types an expression that compile-time Python lowers: `function`, on all of the expression's operands."""

    function: Callable[..., Any]


class Loop(types.Type):
    """The iterator of a record: a stack slot that holds its cursor."""

    def __init__(self, cursor: Staged) -> None:
        self.cursor = cursor
        super().__init__(f"loop over {cursor}")

    @property
    def key(self) -> Staged:
        return self.cursor


@register_model(Loop)
class _LoopModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Loop) -> None:
        super().__init__(manager, kind, manager.lookup(kind.cursor).get_value_type().as_pointer())


def _truth(x: Any) -> Any:
    return x != 0 if isinstance(x, Value) else bool(x)


def _negation(x: Any) -> Any:
    return x == 0 if isinstance(x, Value) else not x


def _inverse(x: Any) -> Any:
    return not x if isinstance(x, bool) else ~x  # the same whether or not the bool is known at compile time


def _integer(x: Any) -> Any:
    if not isinstance(x, Value):
        return int(x)
    return x if x.dtype.is_integer else convert(x, int64 if x.dtype.kind == "float" else int32)


def _floating(x: Any) -> Any:
    return x * 1.0 if isinstance(x, Value) else float(x)


_OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne neg pos".split()  # noqa: SIM905
_RULES: dict[Any, Callable[..., Any]] = {getattr(operator, name): getattr(operator, name) for name in _OPERATORS}
_RULES |= {getattr(operator, "i" + name.rstrip("_")): getattr(operator, name) for name in _OPERATORS[:11]}
_RULES |= {bool: _truth, operator.not_: _negation, operator.invert: _inverse, int: _integer, float: _floating}
_RULES |= {range: Range.of, min: minimum, max: maximum, abs: abs, divmod: divmod}
_FLOORING = (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod, divmod)
_POWERS = (pow, operator.pow, operator.ipow)
_ON_TWO_FLOATS = (*_FLOORING, *_POWERS, math.pow, math.copysign, math.fmod, math.remainder, math.atan2, math.hypot)

getter = functools.cache(operator.attrgetter)
advance_loop = operator.methodcaller("following")


@functools.cache
def _caller(keywords: tuple[str, ...]) -> Callable[..., Any]:
    def call(callee: Any, *arguments: Any) -> Any:
        if isinstance(callee, DType):
            callee = functools.partial(convert, dtype=callee)
        positional = len(arguments) - len(keywords)
        return callee(*arguments[:positional], **dict(zip(keywords, arguments[positional:], strict=True)))

    return call


@functools.cache
def _in_single(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The rule, with `0.5 * i`, `i / j` and a float32 beside an int64 all done in float32."""

    def apply(*operands: Any) -> Any:
        has_float = any(x.dtype.kind == "float" if isinstance(x, Value) else isinstance(x, float) for x in operands)
        if all(map(is_scalar, operands)) and (has_float or rule in (operator.truediv, _floating)):
            operands = tuple(
                convert(x, float32) if isinstance(x, Value) and x.dtype != float64 else x for x in operands
            )
        return rule(*operands)

    return apply


def _bridged(function: Callable[..., Any], kinds: Sequence[types.Type]) -> Bridged:
    typed = Bridged(type_of(dry_run(function, kinds)[0]), tuple(kinds), None)
    typed.function = function
    return typed


def _is_python_float(kind: types.Type) -> bool:
    shape = shape_of(kind)
    return shape is not None and shape.is_scalar and (shape.detail is python_float or isinstance(shape.detail, float))


def _holds_python_floats(shape: Shape | None) -> bool:
    """Whether it is a tuple of numbers, some of which are those."""
    parts = shape.parts if shape and shape.kind == "tuple" else ()
    return all(part.is_scalar for part in parts) and any(_is_python_float(type_of(part)) for part in parts)


def _item(values: tuple[Any, ...], index: Any) -> Any:
    return pick(values, index % len(values))


def _can_store(x: Any, element: DType) -> bool:
    if not isinstance(x, DType):
        return fits(x, element)
    if x.is_integer and element.is_integer:
        return x.bits <= element.bits
    return common_type(x, element) == element


class TypingRules:
    """Stands in for numba-cuda's typing context while a kernel is compiled; other kernels never see it."""

    def __init__(self, numba_context: Any, is_plain: bool = False, is_single: bool = False) -> None:
        self._numba, self._is_plain, self._is_single = numba_context, is_plain, is_single

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numba, name)

    def resolve_value_type(self, value: Any) -> types.Type:
        if isinstance(value, CUDADispatcher):
            value = value.py_func if self._is_plain else functions.device_function(value)
        if value is numba_ir.UNDEFINED:
            raise ValueError("an unknown name, which Numba reports")
        kind = value if isinstance(value, type) and issubclass(value, tuple) else type(value)  # named tuples too
        if not (is_record(value) or kind is float or issubclass(kind, tuple | list | dict | set | DType)):
            try:
                return self._numba.resolve_value_type(value)
            except ValueError:
                pass
        if self._is_plain and isinstance(value, python_types.FunctionType):
            value = functions.plain_function(value, is_single=self._is_single)
        try:
            shape = flatten(value, [])
            if shape.registers:
                raise TypeError("it holds run-time values, so it must be one of the kernel's parameters")
        except TypeError as error:
            raise explain_failure(error) from error
        return type_of(shape)

    def resolve_getattr(self, owner: types.Type, name: str) -> types.Type | None:
        if isinstance(owner, Staged):
            if name.startswith("_"):
                raise TypingError(f"{owner}.{name} is private to the record")
            return _bridged(getter(name), [owner]).return_type
        # Numba would widen a float, and reuse a dispatcher's code although what it reads has changed.
        if isinstance(owner, types.Module) and isinstance(getattr(owner.pymod, name, None), float | CUDADispatcher):
            return self.resolve_value_type(getattr(owner.pymod, name))
        try:
            found = self._numba.resolve_getattr(owner, name)
        except ValueError:
            found = None
        if found is None and isinstance(owner, types.Module) and hasattr(owner.pymod, name):
            return self.resolve_value_type(getattr(owner.pymod, name))
        return found

    def resolve_static_getitem(self, value: types.Type, index: Any) -> Signature | None:
        return None if isinstance(value, Staged) else self._numba.resolve_static_getitem(value=value, index=index)

    def resolve_setitem(self, target: types.Type, index: types.Type, value: types.Type) -> Signature | None:
        if isinstance(target, Staged):
            return _bridged(operator.setitem, [target, index, value])
        return self._numba.resolve_setitem(target, index, self._stored(target, value))

    def resolve_static_setitem(self, target: types.Type, index: Any, value: types.Type) -> Signature | None:
        if isinstance(target, Staged):
            return None
        return self._numba.resolve_static_setitem(target, index, self._stored(target, value))

    def _stored(self, array: types.Type, value: types.Type) -> types.Type:
        """Numba would cast any number to the array's type without a word."""
        element, shape = shape_of(array.dtype) if isinstance(array, types.Array) else None, shape_of(value)
        if element and shape and shape.is_scalar and not _can_store(shape.detail, element.detail):
            raise TypingError(f"an array of {element} cannot take {shape}: if that is meant, convert it")
        return self._for_numba([array, value])[1]

    def resolve_function_type(self, callee: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        kws = dict(kws)
        if isinstance(callee, Staged):
            return _bridged(_caller(tuple(kws)), [callee, *args, *kws.values()])
        if callee == "getiter" and (isinstance(args[0], Staged) or _holds_python_floats(shape_of(args[0]))):
            return signature(Loop(self._settled_cursor(args[0])), *args)
        if callee == "iternext" and isinstance(args[0], Loop):
            item = _bridged(getter("item"), [args[0].cursor]).return_type
            return signature(types.Pair(item, types.boolean), *args)
        function = (
            callee if isinstance(callee, python_types.BuiltinFunctionType) else getattr(callee, "typing_key", None)
        )
        shapes = [shape_of(kind) for kind in args]
        if args and not kws and None not in shapes:
            rule = (self._is_plain and quick_rule(function, shapes)) or self._rule_for(function, shapes)  # type: ignore[arg-type]
            if rule is not None:
                return _bridged(_in_single(rule) if self._is_single else rule, args)
            is_math = getattr(function, "__module__", None) == math.__name__ and function is not math.ldexp
            takes_floats = is_math or function in _ON_TWO_FLOATS  # in integers, Numba's 2 ** -n would be 0
            if self._is_plain and takes_floats and all(shape.is_scalar for shape in shapes):  # type: ignore[union-attr]
                args = [types.float32 if self._is_single and types.float64 not in args else types.float64] * len(args)
        for record in (it for it in shapes if it and it.kind == "record"):
            if advice := getattr(record.detail, "advice_if_number", None):
                raise TypingError(f"{getattr(function, '__name__', callee)} takes numbers, not {record}. {advice}")
        return self._numba.resolve_function_type(callee, self._for_numba(args, function), kws)

    @staticmethod
    def _rule_for(function: Any, shapes: list[Shape]) -> Callable[..., Any] | None:
        scalars, constant = all(s.is_scalar for s in shapes), not any(s.registers for s in shapes)
        if function in _POWERS and scalars and len(shapes) == 2 and (constant or is_count(shapes[1].detail)):
            return operator.pow
        if function in _FLOORING and scalars and not constant:
            return _RULES[function] if common_type(*(s.detail for s in shapes)).is_integer else None
        if function in _RULES and (scalars or function not in (min, max)):
            return _RULES[function]
        if function is operator.getitem and _holds_python_floats(shapes[0]) and shapes[1].kind == "register":
            return _item
        if function in (operator.getitem, len) and shapes[0].kind == "record":
            return function
        if function in (operator.is_, operator.is_not) and not scalars:
            return function
        foldable = getattr(function, "__module__", None) == math.__name__
        return function if foldable and scalars and constant else None

    @staticmethod
    def _for_numba(kinds: Sequence[types.Type], function: Any = None) -> list[types.Type]:
        """Python floats take the type of the floats beside them before Numba's own functions see them."""
        beside = {getattr(kind, "dtype", kind) for kind in kinds}
        single = bool(beside & {types.float32, types.complex64}) and not beside & {types.float64, types.complex128}
        floating = types.float32 if single else types.float64
        if single and function in _ON_TWO_FLOATS:
            kinds = [floating if isinstance(kind, types.IntegerLiteral) else kind for kind in kinds]
        return [floating if _is_python_float(kind) else kind for kind in kinds]

    @staticmethod
    def _settled_cursor(iterable: Staged) -> Staged:
        shape = dry_run(start_loop, [iterable])[0]
        while (merged := merge(shape, dry_run(advance_loop, [Staged(shape)])[0])) != shape:
            if merged is None:
                raise TypingError(f"the cursor of {iterable} changes its type from one item to the next")
            shape = merged
        return Staged(shape)

    def unify_pairs(self, first: types.Type, second: types.Type) -> types.Type | None:
        if first == second:
            return first
        if isinstance(first, Loop) and isinstance(second, Loop):
            cursor = self.unify_pairs(first.cursor, second.cursor)
            return None if cursor is None else Loop(cursor)
        if isinstance(first, types.Pair) and isinstance(second, types.Pair):
            item = self.unify_pairs(first.first_type, second.first_type)
            return None if item is None else types.Pair(item, first.second_type)
        a, b = shape_of(first), shape_of(second)
        if a is None or b is None:
            return self._numba.unify_pairs(*self._for_numba([first, second]))
        merged = merge(a, b)
        for record in (it for it in (a, b) if merged is None and it.kind == "record"):
            if advice := getattr(record.detail, "advice_if_mixed", None):
                raise TypingError(f"A variable must keep its type, and here a {a} meets an unlike {b}. {advice}")
        return None if merged is None else type_of(merged)

    def unify_types(self, *kinds: types.Type) -> types.Type | None:
        result: types.Type | None = kinds[0]
        for kind in sorted(kinds, key=lambda kind: kind not in NUMBA_SCALARS.values()):
            result = None if result is None else self.unify_pairs(result, kind)
        return result
