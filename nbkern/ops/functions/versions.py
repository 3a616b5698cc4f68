"""Notices, at each call, whether a function or anything that it reads has changed."""

from __future__ import annotations

import dis
import functools
import types
import uuid
from collections.abc import Callable, Iterator
from operator import call, is_
from typing import Any

import numpy as np

from nbkern.launch.fingerprint import fingerprint
from nbkern.launch.known import is_known, is_outside_world
from nbkern.plan.fusion import UserFunction

Look = Callable[[], Any]
_UNCHANGING = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_, np.ufunc, types.CodeType)
_ATTRIBUTE_STEPS = "LOAD_ATTR", "LOAD_METHOD"
# By their types' names, so that Numba need not be imported.
_WRAPPED = {
    "DeviceFunction": "function",
    "CUDADispatcher": "py_func",
    "_lru_cache_wrapper": "__wrapped__",
    "staticmethod": "__func__",
    "classmethod": "__func__",
}
_CALL_COST = 6  # instructions of a `math` function or a division


class Watch:
    """Notices when a name that a function reads, or that one of its helpers reads, is bound to another object."""

    def __init__(self, function: types.FunctionType) -> None:
        self.functions, self.seen, self._looks = list[types.FunctionType](), list[Any](), list[Look]()
        self._holders = list[Any]()  # a user's modules and classes
        self._follow(function)
        watched: set[tuple[Any, str]] = set()
        while self._holders and (attributes := [it for it in self._mentioned_attributes() if it not in watched]):
            watched.update(attributes)
            for holder, name in attributes:
                self._watch(functools.partial(vars(holder).get, name))

    def _watch(self, look: Look) -> None:
        self._looks.append(look)
        self.seen.append(value := look())
        self._follow(value)

    def _follow(self, value: Any) -> None:
        if not isinstance(value, types.FunctionType | types.ModuleType | type):
            for inner in _within(value):
                self._follow(inner)
        elif value in self.functions or value in self._holders:
            return
        elif isinstance(value, types.FunctionType):
            self.functions.append(value)
            for look in _looks(value):
                self._watch(look)
        elif _is_users(value):
            self._holders.append(value)

    def _mentioned_attributes(self) -> list[tuple[Any, str]]:
        """A module can be handed from function to function, so any of them may read its attributes."""
        names = {
            step.argval for it in self.functions for step in _steps(it.__code__) if step.opname in _ATTRIBUTE_STEPS
        }
        return [(holder, name) for holder in self._holders for name in names & vars(holder).keys()]

    def has_changed(self) -> bool:
        return not all(map(is_, map(call, self._looks), self.seen))


class Versions:
    """A fingerprint takes a millisecond. So while all that the function reads is immutable, identities are compared."""

    def __init__(self, function: types.FunctionType, results: int) -> None:
        self._function, self._results = function, results
        self._known: tuple[Watch, UserFunction] | None = None

    def current(self) -> UserFunction:
        known = self._known
        if known and not known[0].has_changed():
            return known[1]
        watch = Watch(self._function)
        digest = fingerprint(self._function) or uuid.uuid4().hex
        version = UserFunction(self._function, digest, sum(map(_cost, watch.functions)), self._results)
        is_watched = all(isinstance(value, types.FunctionType) or _is_unchanging(value) for value in watch.seen)
        self._known = (watch, version) if is_watched else None
        return version


def _within(value: Any) -> tuple[Any, ...]:
    """A tuple's items, or what a wrapper of a function holds."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    attribute = _WRAPPED.get(type(value).__name__)
    return (getattr(value, attribute, None),) if attribute else ()


def _is_users(holder: types.ModuleType | type) -> bool:
    module = holder.__module__ if isinstance(holder, type) else holder.__name__
    return not (is_known(module) or is_outside_world(module) or module.partition(".")[0] == "nbkern")


def _looks(function: types.FunctionType) -> Iterator[Look]:
    """For each thing outside the function that it can read, a way to get what that is now."""
    for attribute in ("__code__", "__defaults__"):
        yield functools.partial(getattr, function, attribute)
    code = function.__code__
    for name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
        yield functools.partial(_keyword_default, function, name)
    for cell in function.__closure__ or ():
        yield functools.partial(_contents, cell)
    for name in {step.argval for step in _steps(code) if step.opname == "LOAD_GLOBAL"}:
        yield functools.partial(function.__globals__.get, name)


def _keyword_default(function: types.FunctionType, name: str) -> Any:
    return (function.__kwdefaults__ or {}).get(name)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not yet filled
        return None


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps(constant)


def _is_unchanging(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_unchanging, value))
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType) and _is_unchanging(value.__self__)
    return is_known(value.__name__) if isinstance(value, types.ModuleType) else isinstance(value, _UNCHANGING)


def _cost(function: types.FunctionType) -> int:
    steps = list(_steps(function.__code__))
    costly = sum(step.argrepr in ("/", "**") or step.opname in _ATTRIBUTE_STEPS for step in steps)
    return sum(step.opname in ("BINARY_OP", "COMPARE_OP", "CALL") for step in steps) * 2 // 3 + _CALL_COST * costly
