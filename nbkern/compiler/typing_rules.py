"""Numba's type inference, with records, compile-time functions and `promotion`'s rules for numbers."""

from __future__ import annotations

import enum
import functools
import math
import operator
import types as python_types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.errors import TypingError
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import models, register_model
from numba.cuda.typing.templates import Signature, signature

from nbkern.compiler import functions, operators
from nbkern.compiler.bridge import NUMBA_SCALARS, Staged, dry_run, explain_failure, shape_of, type_of
from nbkern.compiler.control import start_loop
from nbkern.compiler.operators import Rule
from nbkern.compiler.promotion import Bounded, base_type, common_type, fits
from nbkern.compiler.shapes import Shape, flatten, is_record, merge
from nbkern.compiler.values import convert
from nbkern.plan.dtypes import DType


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


_POWERS = pow, operator.pow, operator.ipow
_ON_TWO_FLOATS = *_POWERS, math.pow, math.copysign, math.fmod, math.remainder, math.atan2, math.hypot

getter = functools.cache(operator.attrgetter)
advance_loop = operator.methodcaller("following")


@functools.cache
def caller(keywords: tuple[str, ...]) -> Callable[..., Any]:
    def call(callee: Any, *arguments: Any) -> Any:
        if isinstance(callee, DType):
            callee = functools.partial(convert, dtype=callee)
        positional = len(arguments) - len(keywords)
        return callee(*arguments[:positional], **dict(zip(keywords, arguments[positional:], strict=True)))

    return call


def python_function(callee: Any) -> Any:
    if isinstance(callee, Staged):  # of the built-in functions, Numba has no type for some
        return callee.shape.detail if isinstance(callee.shape.detail, python_types.BuiltinFunctionType) else None
    if isinstance(callee, types.NumberClass):
        return np.bool_ if callee.instance_type == types.boolean else getattr(np, str(callee.instance_type), None)
    is_python = isinstance(callee, python_types.BuiltinFunctionType | python_types.FunctionType)
    return callee if is_python else getattr(callee, "typing_key", None)


def _for_numba(kinds: Sequence[types.Type], function: Any = None) -> list[types.Type]:
    """Numbers in Numba's own types. Python floats take the type of the floats beside them."""
    beside = {getattr(kind, "dtype", kind) for kind in kinds}
    single = bool(beside & {types.float32, types.complex64}) and not beside & {types.float64, types.complex128}
    floating = types.float32 if single else types.float64

    def own(kind: types.Type) -> types.Type:
        shape = shape_of(kind)
        is_exponent = single and function in _ON_TWO_FLOATS and isinstance(kind, types.IntegerLiteral)
        if is_exponent or operators.is_python_float(shape):
            return floating
        if shape and isinstance(shape.detail, Bounded):
            return NUMBA_SCALARS[base_type(shape.detail)]
        return types.int64 if shape and isinstance(shape.detail, enum.IntEnum | enum.IntFlag) else kind

    return list(map(own, kinds))


def _can_store(x: Any, element: DType) -> bool:
    if not isinstance(x, DType):
        return fits(x, element)
    if x.is_integer and element.is_integer:
        return x.bits <= element.bits
    return common_type(x, element) == element


class TypingRules:
    """Stands in for numba-cuda's typing context while a kernel is compiled; other kernels never see it."""

    def __init__(self, numba_context: Any) -> None:
        self._numba = numba_context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numba, name)

    def constant(self, value: Any) -> Any:
        """What a global, a closure variable or a module's attribute stands for."""
        return functions.device_function(value) if isinstance(value, CUDADispatcher) else value

    def _adapted(self, rule: Rule) -> Rule:
        return rule

    def _rule_for(self, function: Any, shapes: list[Shape]) -> Rule | None:
        is_half = function is np.float16 and shapes[0].is_scalar
        return operators.cast("float16") if is_half else operators.rule_for(function, shapes)

    def _arguments_for_numba(self, function: Any, kinds: Sequence[types.Type], shapes: list[Any]) -> list[types.Type]:
        return _for_numba(kinds, function)

    def _has_own_loop(self, shape: Shape | None) -> bool:
        return operators.holds_python_floats(shape)

    def _merge(self, a: Shape, b: Shape) -> Shape | None:
        return merge(a, b)

    def _bridged(self, rule: Rule, kinds: Sequence[types.Type]) -> Bridged:
        function = self._adapted(rule)
        typed = Bridged(type_of(dry_run(function, kinds)[0]), tuple(kinds), None)
        typed.function = function
        return typed

    def resolve_value_type(self, value: Any) -> types.Type:
        if value is numba_ir.UNDEFINED:
            raise ValueError("an unknown name, which Numba reports")
        try:
            value = self.constant(value)
        except TypeError as error:
            raise explain_failure(error) from error
        kind = value if isinstance(value, type) and issubclass(value, tuple | enum.Enum) else type(value)
        if not (
            is_record(value)
            or kind is float
            or issubclass(kind, tuple | list | dict | set | frozenset | enum.Enum | DType)
        ):
            try:
                return self._numba.resolve_value_type(value)
            except ValueError:
                pass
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
            return type_of(dry_run(getter(name), [owner])[0])
        # Numba would widen a float, and reuse a dispatcher's code although what it reads has changed.
        if isinstance(owner, types.Module):
            value = getattr(owner.pymod, name, None)
            if isinstance(value, float | CUDADispatcher | enum.Enum | enum.EnumType):
                return self.resolve_value_type(value)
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
            return self._bridged(operator.setitem, [target, index, value])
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
        return _for_numba([array, value])[1]

    def resolve_function_type(self, callee: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        kws, function, shapes = dict(kws), python_function(callee), [shape_of(kind) for kind in args]
        if function and args and not kws and None not in shapes and (rule := self._rule_for(function, shapes)):  # type: ignore[arg-type]
            return self._bridged(rule, args)
        if isinstance(callee, Staged):
            return self._bridged(caller(tuple(kws)), [callee, *args, *kws.values()])
        if callee == "getiter" and (isinstance(args[0], Staged) or self._has_own_loop(shape_of(args[0]))):
            return signature(Loop(self._settled_cursor(args[0])), *args)
        if callee == "iternext" and isinstance(args[0], Loop):
            item = type_of(dry_run(getter("item"), [args[0].cursor])[0])
            return signature(types.Pair(item, types.boolean), *args)
        for record in (it for it in shapes if it and it.kind == "record"):
            if advice := getattr(record.detail, "advice_if_number", None):
                raise TypingError(f"{getattr(function, '__name__', callee)} takes numbers, not {record}. {advice}")
        return self._numba.resolve_function_type(callee, self._arguments_for_numba(function, args, shapes), kws)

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
            return self._numba.unify_pairs(*_for_numba([first, second]))
        merged = self._merge(a, b)
        for record in (it for it in (a, b) if merged is None and it.kind == "record"):
            if advice := getattr(record.detail, "advice_if_mixed", None):
                raise TypingError(f"A variable must keep its type, and here a {a} meets an unlike {b}. {advice}")
        return None if merged is None else type_of(merged)

    def unify_types(self, *kinds: types.Type) -> types.Type | None:
        result: types.Type | None = kinds[0]
        for kind in sorted(kinds, key=lambda kind: kind not in NUMBA_SCALARS.values()):
            result = None if result is None else self.unify_pairs(result, kind)
        return result
