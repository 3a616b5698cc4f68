"""A marked function, and the binding of its operands."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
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
_by_key: weakref.WeakValueDictionary[str, MarkedFunction] = weakref.WeakValueDictionary()
_namesakes: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True, eq=False)
class Binding:
    """One version of a function. As a call's setting it has no values: `with_operands` adds them for the planner."""

    user: UserFunction
    signature: Signature
    values: tuple[float | str | None, ...] = ()  # for each operand: a number, ARRAY or None

    @property
    def function(self) -> Callable[..., Any]:
        return self.user.function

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
        self.signature, self._use = Signature.of(function, use), use
        self._watch(function)

    def _watch(self, function: Any) -> None:
        def new_version(snapshot: Snapshot) -> Binding:
            return Binding(user_function(function, snapshot, len(self.signature.results)), self.signature)

        self._versions = Fresh(function, new_version)
        functools.update_wrapper(self, function)
        self.function, self.key = function, _new_key(function, self.signature)
        _by_key[self.key] = self

    def __deepcopy__(self, memo: Any) -> MarkedFunction:
        return self  # as a function is its own copy

    def __copy__(self) -> MarkedFunction:
        return self

    def __reduce__(self) -> Any:
        """By name where another process can import it, as a function is."""
        module, name = self.function.__module__, self.function.__qualname__
        is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is self
        return name if is_importable else (object.__new__, (type(self),), self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        """For cloudpickle. The signature goes along, since the names in its annotations may not."""
        return {name: it for name, it in vars(self).items() if name != "_versions"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch(self.function)

    def __call__(self, /, *positional: Any, **operands: Any) -> BoundFunction:
        return BoundFunction(self, self.signature.by_title(positional, operands))

    def __repr__(self) -> str:
        return f"<{self._use.keyword} {self.signature.name}>"


@dataclass(eq=False, repr=False, slots=True)
class BoundFunction:
    _marked: MarkedFunction
    _operands: Mapping[str, Any]  # by the names that errors give them

    def __repr__(self) -> str:
        signature = self._marked.signature
        given = (it.name for it in signature.operands if self._operands[it.title] is not it.default)
        return f"<{self._marked._use.keyword} {signature.name}({', '.join(given)})>"


def _new_key(function: Any, signature: Signature) -> str:
    """What stands for it in a graph. It tells all that shapes the graph, which another process may find in a cache."""
    results = (f"{'row' if it.by_row else 'column'} {it.kind}" if it else "element" for it in signature.results)
    name = f"{function.__module__}.{function.__qualname__}: {', '.join(results)}"
    return f"{name} #{next(_namesakes[name])}"


def with_key(key: str) -> MarkedFunction:
    try:
        return _by_key[key]
    except KeyError:
        raise ValueError(f"The graph calls the function {key}, which this process has not marked.") from None


def parts_of(given: Any, use: Use) -> tuple[MarkedFunction, Mapping[str, Any]]:
    """From an operation's keyword: the function, and its operands."""
    marked = given._marked if isinstance(given, BoundFunction) else given
    if not isinstance(marked, MarkedFunction) or marked._use.keyword != use.keyword:
        raise TypeError(f"{use.keyword} is {given!r}; it must be a function marked with @nbkern.{use.keyword}.")
    return marked, (marked() if given is marked else given)._operands


def bind(given: Any, use: Use) -> tuple[Binding | None, Mapping[str, Any]]:
    """From an operation's keyword: its setting, and its operands."""
    if given is None:
        return None, {}
    marked, operands = parts_of(given, use)
    return marked._versions.current(), operands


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
