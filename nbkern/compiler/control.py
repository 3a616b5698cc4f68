"""Run-time control flow that compile-time Python can ask for, and what it can know of its caller."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler.promotion import common_type, fits
from nbkern.compiler.tracing import Scope, compilation, trace
from nbkern.compiler.values import Scalar, Value, convert, pick, select, widened
from nbkern.plan.dtypes import bool_, int32


@contextmanager
def when(test: Scalar) -> Iterator[None]:
    """`with when(test):` is a run-time `if` for a plain helper, whose Python runs while the kernel is compiled.

    Values that are made inside cannot be used afterwards.
    """
    state = trace()
    outer = state.scope
    with state.builder.if_then(widened(test, bool_)):
        inner = state.scope = Scope()
        try:
            yield
        finally:
            inner.is_open, state.scope = False, outer


@dataclass(frozen=True)
class Range:
    """`range` in a kernel: it counts in its arguments' own type.

    It also shows how a record becomes iterable: `cursor()` gives a record with `more`, `item` and `following()`.
    """

    item: Scalar
    stop: Scalar
    step: Scalar
    unroll: bool = False

    @classmethod
    def of(cls, first: Scalar, stop: Scalar = None, step: Scalar = 1) -> Range:
        start, stop = (0, first) if stop is None else (first, stop)
        dtype = common_type(*(x.dtype if isinstance(x, Value) else x for x in (start, stop, step)))
        if not dtype.is_integer:
            raise TypeError(f"range takes integers, not {dtype}")
        if not isinstance(step, Value) and step == 0:
            raise ValueError("range's step is zero")
        return cls(convert(start, dtype), stop, step)

    def __iter__(self) -> Iterator[int]:
        raise TypeError("only a kernel's own `for` can loop over this; compile-time Python uses `range`")

    def cursor(self) -> Range:
        return self

    @property
    def more(self) -> Scalar:
        return select(self.step > 0, self.item < self.stop, self.item > self.stop)

    def following(self) -> Range:
        item = self.item + self.step
        if isinstance(self.step, Value):
            may_wrap = True
        else:
            known_safe = not isinstance(self.stop, Value) and fits(self.stop + self.step, item.dtype)
            may_wrap = abs(self.step) > 1 and not known_safe
        if may_wrap:
            item = select(select(self.step > 0, item > self.item, item < self.item), item, self.stop)
        return replace(self, item=item)


@dataclass(frozen=True)
class Items:
    """The cursor of a loop over a table, or over a tuple of numbers for which Numba has no common type."""

    values: Any
    index: Scalar
    unroll: bool = True

    @property
    def more(self) -> Scalar:
        return self.index < len(self.values)

    @property
    def item(self) -> Scalar:
        return pick(self.values, self.index) if isinstance(self.values, tuple) else self.values[self.index]

    def following(self) -> Items:
        return replace(self, index=self.index + 1)


def start_loop(iterable: Any) -> Any:
    return Items(iterable, convert(0, int32)) if isinstance(iterable, tuple) else iterable.cursor()


def unrolled(count: int) -> Range:
    """`range(count)` in a loop that must be unrolled, such as one over a local array that is to stay in registers."""
    return Range(convert(0, int32), operator.index(count), 1, unroll=True)


def capability() -> tuple[int, int]:
    """The compute capability that this kernel is being compiled for."""
    return compilation().capability


def debugging() -> bool:
    """Whether this kernel is being compiled for `options(debug=True)`."""
    return compilation().debug


def source_line() -> Value:
    """The number of the kernel's line that is being compiled."""
    lowering = trace().lowering
    return Value(int32, widened(0, int32).type(lowering.loc.line if lowering else 0))
