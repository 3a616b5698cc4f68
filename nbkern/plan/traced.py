"""Numbers that remember how they were made, so that one run of a planner gives a program for many sizes.

Arithmetic on a `Traced` number is recorded. A comparison gives a plain answer, and is recorded as a guard. Any other
use, such as hashing or `int()`, pins the number: it is guarded to keep its value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_active: ContextVar[Trace | None] = ContextVar("nbkern.trace", default=None)
_names_in = re.compile(r"\bt\d+\b").findall


class Step(NamedTuple):
    source: str
    name: str | None  # None for a guard
    outcome: Any = None  # of a guard


class Trace:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._known: dict[str, Any] = {}  # by source, so that nothing is recorded twice
        self._constants: dict[str, Any] = {"record": _record, "named": tuple.__new__}
        self._constant_names: dict[int, str] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def variable(self, place: int, value: Any) -> Any:
        """`numbers[place]` of the function that `compiled` gives."""
        return self.number(f"numbers[{place}]", value)

    def number(self, source: str, value: Any) -> Any:
        if source not in self._known:
            self._known[source] = Traced(self, name := f"t{len(self.steps)}", value)
            self.steps.append(Step(source, name))
        return self._known[source]

    def guard(self, source: str, outcome: Any) -> None:
        """With the outcome in the key, a number that was tested for truth can still be pinned."""
        if self._known.setdefault(f"{source} gives {outcome!r}", len(self.steps)) == len(self.steps):
            self.steps.append(Step(source, None, outcome))

    def source(self, value: Any) -> str:
        """An expression that makes the value again, with its traced numbers as they then are."""
        return self._changing(value) or self._constant(value)

    def compiled(self, result: Any, first_guard: int = 0) -> Callable[[Sequence[Any]], Any]:
        """A function of the numbers. It gives the result or, as a plain tuple, a guard's place and other outcome."""
        lines = [f"return {self.source(result)}"]
        live = set(_names_in(lines[0]))
        for place, (source, name, outcome) in reversed(list(enumerate(self.steps))):
            if name in live:
                lines.append(f"{name} = {source}")
            elif name or place < first_guard:
                continue
            elif isinstance(outcome, bool):
                lines.append(f"if {'not ' * outcome}({source}): return {place}, {not outcome}")
            else:
                lines.append(f"if (found := {source}) != {outcome!r}: return {place}, found")
            live.update(_names_in(source))
        exec("\n    ".join(["def bind(numbers):", *reversed(lines)]), self._constants)
        self._known.clear()  # a cycle, which would bring the collector's next full pass nearer
        return cast(Any, self._constants.pop("bind"))

    def _constant(self, value: Any) -> str:
        value = _value_of(value)
        if type(value) in (int, bool):
            return f"({value})"
        name = self._constant_names.setdefault(id(value), f"k{len(self._constant_names)}")
        self._constants[name] = value
        return name

    def _changing(self, value: Any) -> str | None:
        """None if it holds no traced number. A pinned one counts, so that its holder gets a plain one instead."""
        kind = type(value)
        if kind is Traced:
            return cast(str, value.name) if value.trace is self else self._constant(value)
        if dataclasses.is_dataclass(kind):
            members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif isinstance(value, tuple | list):
            members = dict(enumerate(value))  # type: ignore[arg-type]
        else:
            return None
        found = [self._changing(member) for member in members.values()]
        if not any(found):
            return None
        sources = [it or self._constant(member) for it, member in zip(found, members.values(), strict=True)]
        if dataclasses.is_dataclass(kind):
            return f"record({self._constant(kind)}, {{{', '.join(map('{!r}: {}'.format, members, sources))}}})"
        items = f"({', '.join(sources)},)"
        return items if kind is tuple else f"[*{items}]" if kind is list else f"named({self._constant(kind)}, {items})"


def _record(kind: type, fields: dict[str, Any]) -> Any:
    """In a third of the time that a frozen dataclass's own constructor takes."""
    made: Any = object.__new__(kind)
    made.__dict__.update(fields)
    return made


def _value_of(number: Any) -> Any:
    return number.value if type(number) is Traced else number


def _recorder(*operands: Any) -> Trace | None:
    """None if they are all constants here: plain, pinned, or left over from another trace."""
    trace = _active.get()
    return trace if trace and any(type(it) is Traced and it.trace is trace for it in operands) else None


def _applied(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    try:
        return function(*map(_value_of, operands))
    except Exception:  # the planner may catch it, and what it does then is right only for these values
        for operand in operands:
            pinned(operand)
        raise


def _arithmetic(function: Callable[..., Any], form: str, neutral: int | None = None, swaps: bool = False) -> Any:
    def method(number: Traced, *others: Any) -> Any:
        if not all(isinstance(it, numbers.Real) for it in others):
            return NotImplemented
        if others and type(others[0]) is type(number.value) is int and others[0] == neutral:
            return number
        operands = (*others, number) if swaps else (number, *others)
        value, trace = _applied(function, operands), _recorder(*operands)
        return trace.number(form.format(*map(trace.source, operands)), value) if trace else value

    return method


def _comparison(function: Callable[..., Any], form: str) -> Any:
    def method(*operands: Any) -> Any:
        if not isinstance(operands[-1], numbers.Real):
            return NotImplemented
        outcome = bool(function(*map(_value_of, operands)))
        if trace := _recorder(*operands):
            trace.guard(form.format(*map(trace.source, operands)), outcome)
        return outcome

    return method


class Traced:
    """An int or a float, to `isinstance` too."""

    __slots__ = ("name", "trace", "value")
    __array_ufunc__ = None  # NumPy's scalars then leave the operator to this class

    def __init__(self, trace: Trace | None, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __class__ = property(lambda self: type(self.value))  # type: ignore[assignment]
    __bool__, __neg__ = _comparison(bool, "{}"), _arithmetic(operator.neg, "-{}")
    __abs__, bit_length = _arithmetic(abs, "abs({})"), _arithmetic(int.bit_length, "{}.bit_length()")

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __repr__(self) -> str:
        """Messages cost no guard, and a name that is made of this matches no other plan's."""
        return "<traced>"

    def __format__(self, specification: str) -> str:
        return repr(self)


for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Traced, f"__{_name}__", _comparison(getattr(operator, _name), f"{{}} {_sign} {{}}"))
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "lshift": "<<"}
for _name, _sign in (_SIGNS | {"rshift": ">>", "and": "&", "or": "|"}).items():
    _operator, _form = getattr(operator, f"__{_name}__"), f"{{}} {_sign} {{}}"
    _neutral = {"add": 0, "mul": 1}.get(_name)
    setattr(Traced, f"__{_name}__", _arithmetic(_operator, _form, 1 if _name == "floordiv" else _neutral))
    setattr(Traced, f"__r{_name}__", _arithmetic(_operator, _form, _neutral, swaps=True))


def pinned(number: Result) -> Result:
    """As a plain number. A trace then serves only calls in which it has this value."""
    value = _value_of(number)
    if trace := _recorder(number):
        is_float = isinstance(value, float)  # 0.0 equals -0.0, and NaN nothing
        trace.guard(trace.source(number) + ".hex()" * is_float, value.hex() if is_float else value)
        cast(Traced, number).trace = None
    return cast(Result, value)


def atomic(function: Function) -> Function:
    """Marks a pure function of numbers that is one step of a trace, so that its branches make no guards."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if Traced not in map(type, arguments):
            return function(*arguments)
        value, trace = _applied(function, arguments), _recorder(*arguments)
        if not trace:
            return value
        return trace.number(f"{trace.source(function)}({', '.join(map(trace.source, arguments))})", value)

    return cast(Function, call)


def decided(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, for a slow pure function with few results. A trace serves calls that get an equal one.

    Tuples and dataclasses among the arguments may hold traced numbers. The function gets plain ones.
    """
    trace = _active.get()
    if not trace:
        return function(*arguments)
    leaves = list(dict.fromkeys(_names_in(source := trace.source(arguments))))
    rebuild = eval(f"lambda {', '.join(leaves)}: {source}", trace._constants)
    operands = [trace._known[trace.steps[int(name[1:])].source] for name in leaves]
    result: Result = _applied(lambda *values: function(*rebuild(*values)), operands)
    if not leaves:
        return result
    outcomes: dict[Hashable, int] = {result: 0}
    fresh = itertools.count(1)

    @functools.lru_cache(1024)
    def outcome(*values: Any) -> int:
        return outcomes.setdefault(function(*rebuild(*values)), next(fresh))

    trace.guard(f"{trace.source(outcome)}({', '.join(leaves)})", 0)
    return result


gcd, least, most = atomic(math.gcd), atomic(min), atomic(max)
