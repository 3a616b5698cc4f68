"""A marked function, and the binding of its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbkern.launch.cache.snapshot import Snapshot
from nbkern.ops.functions.roles import Use
from nbkern.ops.functions.signature import REQUIRED, Signature
from nbkern.ops.functions.versions import Fresh, user_function
from nbkern.plan.fusion import UserFunction
from nbkern.plan.program import Program, Request
from nbkern.runtime.opaque import opaque

ARRAY = "array"  # stands for an operand that is among the call's inputs


@dataclass(frozen=True, eq=False)
class Binding:
    """One version of a function. As a call's setting it has no values: `with_operands` adds them for the planner."""

    user: UserFunction
    signature: Signature
    values: tuple[float | str | None, ...] = ()  # for each operand: a number, ARRAY or None

    @property
    def names(self) -> list[str]:
        return [operand.name for operand in self.signature.operands]

    def __repr__(self) -> str:
        return f"{self.signature.name} {self.user.version} {self.values}"


class MarkedFunction:
    """Call it with its operands, by keyword, and pass what that gives to the operation."""

    @opaque
    def __init__(self, function: Any, use: Use) -> None:
        function = getattr(function, "py_func", function)
        self._signature, self._use = Signature.of(function, use), use

        def new_version(snapshot: Snapshot) -> Binding:
            return Binding(user_function(function, snapshot, len(self._signature.results)), self._signature)

        self._versions = Fresh(function, new_version)
        functools.update_wrapper(self, function)

    @opaque
    def __call__(self, /, *positional: Any, **operands: Any) -> BoundFunction:
        return BoundFunction(self, self._signature.by_title(positional, operands))

    def __repr__(self) -> str:
        return f"<{self._use.keyword} {self._signature.name}>"


@dataclass(eq=False, repr=False, slots=True)
class BoundFunction:
    _marked: MarkedFunction
    _operands: Mapping[str, Any]  # by the names that errors give them

    def __repr__(self) -> str:
        signature = self._marked._signature
        given = (it.name for it in signature.operands if self._operands[it.title] is not it.default)
        return f"<{self._marked._use.keyword} {signature.name}({', '.join(given)})>"


def bind(given: Any, use: Use) -> tuple[Binding | None, Mapping[str, Any]]:
    """From an operation's keyword: its setting, and its operands."""
    if given is None:
        return None, {}
    marked = given._marked if isinstance(given, BoundFunction) else given
    if not isinstance(marked, MarkedFunction) or marked._use.keyword != use.keyword:
        raise TypeError(f"{use.keyword} is {given!r}; it must be a function marked with @nbkern.{use.keyword}.")
    return marked._versions.current(), (marked() if given is marked else given)._operands


def with_operands(planner: Callable[[Request], Program]) -> Callable[[Request], Program]:
    """For a planner with functions among its named settings. A built-in one never changes, so it is its own setting."""

    def plan(request: Request) -> Program:
        settings = (it._versions.current() if isinstance(it, MarkedFunction) else it for it in request.settings)
        settings = (_with_values(it, request) if isinstance(it, Binding) else it for it in settings)
        return planner(replace(request, settings=request.settings._make(settings)))

    return plan


def _with_values(binding: Binding, request: Request) -> Binding:
    values: list[float | str | None] = []
    for operand in binding.signature.operands:
        value = ARRAY if operand.title in request.names else dict(request.scalars).get(operand.title, operand.default)
        if value is REQUIRED:
            raise TypeError(f"{operand.name} is None; it must be given.")
        if isinstance(value, int) and (binding.signature.use.is_built_in or not -(2**63) <= value < 2**63):
            try:
                value = value * 1.0
            except OverflowError:
                raise ValueError(f"{operand.title} is too large for a float.") from None
        values.append(value)
    return replace(binding, values=tuple(values))


def as_returned(result: Any, epilogue: Binding | None) -> Any:
    """A tuple if the epilogue returns one, even of one result."""
    return (result,) if epilogue and epilogue.signature.returns_tuple and type(result) is not tuple else result


def version_of(marked: MarkedFunction) -> UserFunction:
    return marked._versions.current().user
