"""What a thread holds of a reduction, and how two of those become one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.arrays.plan import Reduce
from nbkern.kernels.arrays.walk import Array
from nbkern.tile import bool_, convert, float32, int32, select
from nbkern.tile.experimental import Scalar, Value, bind, capability

_math = bind("math")

Entry = tuple[Value, ...]  # a sum or an extreme and, if it is wanted, the extreme's position


@dataclass(frozen=True)
class Fold:
    plan: Reduce
    entries: tuple[Entry, ...]  # one for each of the thread's results

    @classmethod
    def start(cls, plan: Reduce) -> Fold:
        entry = convert(_identity(plan), plan.held), convert(0, plan.place_type)
        return cls(plan, (entry[: 1 + bool(plan.places)],) * plan.width)

    def add(self, vectors: Sequence[tuple[tuple[Value, ...], Sequence[Scalar], Scalar]]) -> Fold:
        """Each comes with its elements' positions, and whether it lies inside. If not, it is zeros."""
        plan, entries = self.plan, list(self.entries)
        for at, entry in enumerate(entries):
            own = slice(at, at + 1) if plan.is_across else slice(None)
            if plan.kind in ("sum", "mean"):
                addends = [value for values, _, _ in vectors for value in values[own]]
                dtype = int32 if addends[0].dtype.bits < 32 else plan.held  # one step's sum cannot overflow it
                total = _in_pairs(operator.add, [convert(it, dtype) for it in addends])
                entries[at] = (entry[0] + convert(total, plan.held),)
                continue
            for values, places, active in vectors:
                best = self._best(values[own], places[own])
                entry = _chosen(active, (self._either if plan.resumes else self._then)(entry, best), entry)
            entries[at] = entry
        return Fold(plan, tuple(entries))

    def merge(self, fetch: Callable[[Value, int, int], Value]) -> Fold:
        """With another thread's. `fetch` takes one of this one's registers, its result and its place in the entry."""
        theirs = [
            tuple(fetch(value, at, field) for field, value in enumerate(entry)) for at, entry in enumerate(self.entries)
        ]
        return Fold(self.plan, tuple(map(self._either, self.entries, theirs)))

    def store(self, values: Array | None, places: Array | None, count: Scalar, origin: Scalar) -> None:
        if values:
            found = tuple(entry[0] for entry in self.entries)
            values.store(tuple(it / convert(count, it.dtype) for it in found) if self.plan.kind == "mean" else found)
        if places:
            places.store(tuple(origin + entry[1] for entry in self.entries))

    def _best(self, values: Sequence[Value], places: Sequence[Scalar]) -> Entry:
        plan = self.plan
        if values[0].dtype == bool_ and not plan.places:  # the compiler can then test several bytes at once
            values = [_in_pairs(operator.or_ if plan.kind == "max" else operator.and_, values)]
        found = zip((convert(value, plan.held) for value in values), places, strict=False)
        return _in_pairs(self._then, [entry[: 1 + bool(plan.places)] for entry in found])

    def _then(self, earlier: Entry, later: Entry) -> Entry:
        a, b, kind = earlier[0], later[0], self.plan.kind
        if kind in ("sum", "mean"):
            return (a + b,)
        if not self.plan.places and a.dtype == float32 and capability() >= (8, 0):
            return (_math.extreme_or_nan(a, b, extreme=kind),)
        return _chosen(self._beats(b, a), later, earlier)

    def _either(self, one: Entry, other: Entry) -> Entry:
        """In whichever order they lie."""
        if not self.plan.places:
            return self._then(one, other)
        wins, loses = self._beats(other[0], one[0]), self._beats(one[0], other[0])
        return _chosen(wins | ~loses & (other[1] < one[1]), other, one)

    def _beats(self, a: Value, b: Value) -> Value:
        """A NaN beats any number."""
        return ~(a <= b if self.plan.kind == "max" else a >= b) & (b == b)


def _identity(plan: Reduce) -> Scalar:
    if plan.kind in ("sum", "mean"):
        return 0
    dtype = plan.source.seen_as
    if dtype.kind == "float":
        return -math.inf if plan.kind == "max" else math.inf
    low = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
    return low if plan.kind == "max" else 1 if dtype.kind == "bool" else low + (1 << dtype.bits) - 1


def _chosen(test: Scalar, if_true: Entry, if_false: Entry) -> Entry:
    return tuple(select(test, a, b) for a, b in zip(if_true, if_false, strict=True))


def _in_pairs(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    half = len(items) // 2
    return combine(_in_pairs(combine, items[:half]), _in_pairs(combine, items[half:])) if half else items[0]
