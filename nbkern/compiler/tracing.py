"""The state of one compilation, and of one run of compile-time Python within it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir


@dataclass
class Compilation:
    capability: tuple[int, int]
    debug: bool
    dry_runs: dict[Any, Any] = field(default_factory=dict)
    device_functions: dict[Any, Any] = field(default_factory=dict)
    serial_numbers: Iterator[int] = field(default_factory=itertools.count)  # for the names of device functions
    invariants: dict[Any, Any] = field(default_factory=dict)  # the functions that fill cells on entry
    cells: dict[Any, int] = field(default_factory=dict)
    plain_mistakes: list[Exception] = field(default_factory=list)  # innermost first


@dataclass
class Scope:
    """A stretch of code whose values are usable until it closes."""

    is_open: bool = True


@dataclass
class Trace:
    """Compile-time Python runs twice: dry, to type a call, and then to emit it."""

    builder: ir.IRBuilder
    lowering: Any = None  # Numba's, or None in a dry run
    log: list[str] = field(default_factory=list)  # what it used; both runs must agree
    scope: Scope = field(default_factory=Scope)


_compilation: ContextVar[Compilation] = ContextVar("compilation")
_trace: ContextVar[Trace] = ContextVar("trace")


def compilation() -> Compilation:
    return _compilation.get()


def trace() -> Trace:
    try:
        return _trace.get()
    except LookupError:
        raise TypeError("this emits GPU code, so it can only be called from a kernel") from None


def builder() -> ir.IRBuilder:
    return trace().builder


@contextmanager
def compiling(state: Compilation) -> Iterator[None]:
    token = _compilation.set(state)
    try:
        yield
    finally:
        _compilation.reset(token)


@contextmanager
def tracing(lowering: Any = None) -> Iterator[Trace]:
    if lowering is None:
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "dry_run")
        state = Trace(ir.IRBuilder(scratch.append_basic_block()))
    else:
        state = Trace(lowering.builder, lowering)
    token, scope = _trace.set(state), state.scope
    try:
        yield state
    finally:
        scope.is_open = False
        _trace.reset(token)
