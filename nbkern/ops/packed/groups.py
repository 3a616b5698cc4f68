"""Which terms of a row share a scale, and where each lies once the groups are side by side."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.ops.outer_axes import MOST_REPEATS
from nbkern.plan.arithmetic import ceil_div, is_integer, is_power_of_two, round_up
from nbkern.plan.packing import SPANS
from nbkern.runtime.moving import to_host
from nbkern.runtime.operands import adopt

Table = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Grouping:
    terms: int
    count: int
    span: int
    of_spans: Table  # the group of each
    length: int | None = None  # of a group, if they follow each other. None is all terms
    g_idx: Table | None = None  # otherwise, the group of each term

    @classmethod
    def even(cls, terms: int, group: Any) -> Grouping:
        if group is not None and not (is_integer(group, 1) and (group % SPANS[-1] == 0 or group >= terms)):
            raise ValueError(f"group is {group!r}; it must be a multiple of {SPANS[-1]}, or None for a whole row.")
        length = None if group is None or group >= terms else int(group)
        span = math.gcd(length or SPANS[0], SPANS[0])
        of_spans = np.arange(0, terms, span, dtype=np.int32) // (length or terms)
        return cls(terms, ceil_div(terms, length or terms), span, of_spans, length)

    @classmethod
    def of(cls, terms: int, count: int, group: Any, g_idx: Any, name: str = "g_idx") -> Grouping:
        """For so many scales in a row. With neither `group` nor `g_idx`, that count tells the length."""
        if g_idx is None:
            is_whole = is_integer(group, -1) and group == -1  # as checkpoints say it
            return cls.even(terms, _length_for(terms, count) if group is None else None if is_whole else group)
        g_idx = _checked(small_on_host(g_idx, name, terms), terms, count, name)
        length = int(np.count_nonzero(g_idx == 0))
        is_even = length and (length % SPANS[-1] == 0 or length == terms) and count == ceil_div(terms, length)
        if is_even and np.array_equal(g_idx, np.arange(terms) // length):
            return cls.even(terms, length)
        sizes = np.bincount(g_idx, minlength=count)
        spans = {span: -(-sizes // span) for span in SPANS}  # of each group
        tightest = spans[SPANS[-1]].sum() * SPANS[-1]
        span = next(it for it in SPANS if spans[it].sum() * it < tightest + SPANS[0])
        return cls(terms, count, span, np.repeat(np.arange(count, dtype=np.int32), spans[span]), None, g_idx)

    @property
    def first_spans(self) -> Table:
        """Of each group."""
        return np.searchsorted(self.of_spans, np.arange(self.count)).astype(np.int32)

    def tables(self) -> dict[str, Table]:
        """As `Storage` describes them."""
        if self.g_idx is None:
            return {}
        order = np.argsort(self.g_idx, kind="stable").astype(np.int32)
        starts = np.searchsorted(self.g_idx[order], np.arange(self.count))
        places = np.empty_like(order)
        places[order] = np.arange(self.terms) + (self.first_spans * self.span - starts)[self.g_idx[order]]
        sources = ~order[starts[np.repeat(self.of_spans, self.span)]]
        sources[places] = np.arange(self.terms)
        return {"sources": sources, "places": places}


def small_on_host(array: Any, name: str, each: int) -> NDArray[Any]:
    """One that has about `each` elements for a matrix. A broadcast view can be too large even to check."""
    if (layout := adopt(array, name).layout).size > each * MOST_REPEATS:
        raise ValueError(f"{name} has shape {layout.shape}, but it needs only {each:,} elements.")
    return to_host(array)


def _length_for(terms: int, count: int) -> int:
    """The only one that fits. Beside one that divides the row, only a power of two is a rival."""
    if count == 1:
        return terms
    least, step = ceil_div(terms, count), SPANS[-1]
    fitting = list(range(round_up(least, step), ceil_div(terms, count - 1), step))
    if fitting and fitting[0] * count == terms:
        fitting[1:] = filter(is_power_of_two, fitting[1:])
    if len(fitting) == 1:
        return fitting[0]
    found = f"A row has {terms} weights and {count} scales"
    if fitting:
        raise ValueError(
            f"{found}, which fits groups of {fitting[0]} and of {fitting[1]}; pass the checkpoint's as group."
        )
    raise ValueError(f"{found}, and a group must be a multiple of {step} long.")


def _checked(g_idx: NDArray[Any], terms: int, count: int, name: str) -> Table:
    if g_idx.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {g_idx.dtype}; it must be an integer type.")
    if g_idx.shape[-1:] != (terms,) or not g_idx.size:
        raise ValueError(f"{name} has shape {g_idx.shape}; it must be ({terms},), with a group for each input.")
    if count > terms:
        raise ValueError(f"{name} is for {terms:,} inputs, but the scales are for {count:,} groups of them.")
    first, *others = g_idx.reshape(-1, terms)
    if any((it != first).any() for it in others):
        raise ValueError(f"{name} differs from matrix to matrix; pack each matrix on its own.")
    if (wrong := np.flatnonzero((first < 0) | (first >= count))).size:
        raise ValueError(
            f"{name}[{wrong[0]}] is {first[wrong[0]]}; there are {count} groups, so it must be 0 to {count - 1}."
        )
    return first.astype(np.int32)
