"""A marked function, and the binding of its operands."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkern.launch.memo import Memo
from nbkern.ops.functions.roles import Use
from nbkern.ops.functions.signature import Signature
from nbkern.ops.functions.versions import Versions
from nbkern.plan.fusion import UserFunction
from nbkern.runtime.opaque import opaque

ARRAY = "array"  # stands for an operand that is among the call's inputs
_INTEGERS = int, np.integer, np.bool_
_NUMBERS = float, *_INTEGERS, numbers.Real


@dataclass(frozen=True, eq=False)
class Binding:
    """What a planner needs of a function and its operands. It holds no array.

    `bind` gives the same object for the same values, so that a repeated call compares nothing but identities.
    """

    user: UserFunction
    signature: Signature
    values: tuple[float | str | None, ...]  # for each operand: a number, ARRAY or None

    @property
    def names(self) -> list[str]:
        return [operand.name for operand in self.signature.operands]

    def __repr__(self) -> str:
        return f"{self.signature.name} {self.user.version} {self.values}"


_bindings: Memo[Binding] = Memo(1024)


class MarkedFunction:
    """Call it with its operands, by keyword, and pass what that gives to the operation."""

    @opaque
    def __init__(self, function: Any, use: Use) -> None:
        function = getattr(function, "py_func", function)
        self._signature, self._use = Signature.of(function, use), use
        self._versions = Versions(function, len(self._signature.results))
        functools.update_wrapper(self, function)

    @opaque
    def __call__(self, /, *positional: Any, **operands: Any) -> BoundFunction:
        self._signature.check(positional, operands)
        return BoundFunction(self, operands)

    def __repr__(self) -> str:
        return f"<{self._use.keyword} {self._signature.name}>"


@dataclass(eq=False, repr=False, slots=True)
class BoundFunction:
    _marked: MarkedFunction
    _operands: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"<{self._marked._use.keyword} {self._marked._signature.name}({', '.join(self._operands)})>"


def bind(given: Any, use: Use) -> tuple[Binding | None, dict[str, Any]]:
    """From an operation's keyword: its setting, and its arrays by the names that errors give them."""
    if given is None:
        return None, {}
    marked = given._marked if isinstance(given, BoundFunction) else given
    if not isinstance(marked, MarkedFunction) or marked._use.keyword != use.keyword:
        raise TypeError(f"{use.keyword} is {given!r}; it must be a function marked with @nbkern.{use.keyword}.")
    signature, operands = marked._signature, (marked() if given is marked else given)._operands
    values: list[float | str | None] = []
    user, arrays = marked._versions.current(), {}
    key: list[Any] = [signature, user.version]
    for operand in signature.operands:
        value = operands.get(operand.name, operand.default)
        if value is None:
            values.append(None)
            key.append(None)
        elif is_number(value):
            values.append(number := _as_number(value, operand.title, keeps_integers=not marked._use.is_built_in))
            key.append(number.hex() if type(number) is float else str(number))  # 0.0 equals -0.0, and 1 equals True
        else:
            values.append(ARRAY)
            key.append(ARRAY)
            arrays[operand.title] = value
    binding = _bindings.get(tuple(key))
    if binding is None:
        _bindings.put(tuple(key), binding := Binding(user, signature, tuple(values)))
    return binding, arrays


def _as_number(number: Any, title: str, keeps_integers: bool) -> float:
    """An integer beyond int64 becomes a float."""
    if keeps_integers and isinstance(number, _INTEGERS) and -(2**63) <= int(number) < 2**63:
        return bool(number) if isinstance(number, bool | np.bool_) else int(number)
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{title} is too large for a float.") from None


def version_of(marked: MarkedFunction) -> UserFunction:
    return marked._versions.current()


def returns_tuple(given: MarkedFunction | BoundFunction | None) -> bool:
    marked = given._marked if isinstance(given, BoundFunction) else given
    return marked is not None and marked._signature.returns_tuple


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)
