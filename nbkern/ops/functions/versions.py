"""What is made from a user's function is made again once the function, or anything that it reads, has changed."""

from __future__ import annotations

import dis
import types
import warnings
from collections.abc import Callable
from operator import is_
from typing import Any, Generic, TypeVar

from nbkern.launch.cache.reads import ATTRIBUTE_LOADS, codes_in
from nbkern.launch.cache.snapshot import Snapshot
from nbkern.plan.derivatives import Derivative, gradients, slopes
from nbkern.plan.fusion import UserFunction

Made = TypeVar("Made")
_CALL_COST = 6  # instructions of a `math` function or a division
_FAST_COSTS = {"fma": 1, "exp": 7, "rsqrt": 12, "sigmoid": 14, "silu": 14, "gelu": 17, "gelu_tanh": 17}


class Watched(Generic[Made]):
    """`current()` gives `make(snapshot)` for the value as it is now. While nothing changes, it only runs guards."""

    def __init__(self, name: str, value: Any, make: Callable[[Snapshot], Made]) -> None:
        self._name, self._value, self._make = name, value, make
        self._known: tuple[Snapshot, Made] | None = None

    def current(self) -> Made:
        known = self._known
        if known and known[0].holds():
            return known[1]
        snapshot = self._snapshot()
        made = known[1] if known and known[0].version == snapshot.version else self._make(snapshot)
        self._known = None if snapshot.unguarded else (snapshot, made)
        if snapshot.unguarded:
            warnings.warn(
                f"{self._name} reads {snapshot.unguarded}, which can change unseen, so every call compiles it "
                "again. Read it outside the function, or pass it as an argument.",
                RuntimeWarning,
                stacklevel=1,
            )
        return made

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._value)


class Fresh(Watched[Made]):
    """Of a decorated function."""

    def __init__(self, function: types.FunctionType, make: Callable[[Snapshot], Made]) -> None:
        super().__init__(function.__name__, function, make)
        self._parameters = _parameters(function)

    def _snapshot(self) -> Snapshot:
        function, parameters = self._value, _parameters(self._value)
        if parameters[0] != self._parameters[0] or not all(map(is_, parameters[1], self._parameters[1])):
            raise ValueError(f"{function.__name__}'s parameters or their defaults have changed; decorate it again.")
        return Snapshot(function, entry=function)


def user_function(function: types.FunctionType, snapshot: Snapshot, results: int) -> UserFunction:
    return UserFunction(function, snapshot.version, _cost(snapshot), results)


def _parameters(function: types.FunctionType) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Their form and their defaults, which the decorator has read."""
    code, defaults, keywords = function.__code__, function.__defaults__ or (), function.__kwdefaults__ or {}
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return (names, code.co_argcount, len(defaults), *keywords), (*defaults, *keywords.values())


def _cost(snapshot: Snapshot) -> int:
    """The package's own functions are known by name, so their code is not among the snapshot's."""
    variables = [it.function if isinstance(it, Derivative) else it for it in snapshot.variables]
    named = [it for it in variables if isinstance(it, types.FunctionType) and it.__module__ == "nbkern.fast"]
    cost = sum(map(_code_cost, snapshot.functions)) + sum(_FAST_COSTS.get(it.__name__, _CALL_COST) for it in named)
    differentiates = any(isinstance(it, Derivative) or it is slopes or it is gradients for it in snapshot.variables)
    return cost * 3 // 2 if differentiates else cost


def _code_cost(function: types.FunctionType) -> int:
    steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
    costly = sum(step.argrepr in ("/", "**") or step.opname in ATTRIBUTE_LOADS for step in steps)
    return sum(step.opname in ("BINARY_OP", "COMPARE_OP", "CALL") for step in steps) * 2 // 3 + _CALL_COST * costly
