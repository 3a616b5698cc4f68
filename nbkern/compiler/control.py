"""Run-time control flow that compile-time Python can ask for, and what it can know of its caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nbkern.compiler.promotion import common_type
from nbkern.compiler.tracing import Scope, compilation, trace
from nbkern.compiler.values import Scalar, Value, convert, select, widened
from nbkern.plan.dtypes import bool_, int32


@contextmanager
def when(test: Scalar) -> Iterator[None]:
    """The code emitted inside runs only where `test` holds. Its values cannot be used afterwards."""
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
    more: Scalar

    @classmethod
    def of(cls, first: Scalar, stop: Scalar = None, step: Scalar = 1) -> Range:
        start, stop = (0, first) if stop is None else (first, stop)
        dtype = common_type(*(x.dtype if isinstance(x, Value) else x for x in (start, stop, step)))
        if not dtype.is_integer:
            raise TypeError(f"range takes integers, not {dtype}")
        if not isinstance(step, Value) and step == 0:
            raise ValueError("range's step is zero")
        start = convert(start, dtype)
        return cls(start, stop, step, select(step > 0, start < stop, start > stop))

    def cursor(self) -> Range:
        return self

    def following(self) -> Range:
        item = self.item + self.step
        if not isinstance(self.step, Value) and abs(self.step) == 1:
            more = item < self.stop if self.step > 0 else item > self.stop
        else:  # the sum may have wrapped around
            more = select(self.step > 0, (item < self.stop) & (item > self.item), (item > self.stop) & (item < self.item))
        return Range(item, self.stop, self.step, more)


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
