"""The graph of any product: a task for each block of the result or, if the sum is long, for each part of it.

A task joins a few chunks along the sum, and makes one call. So a short sum has no parts at all. Parts stay on the
device, and pass through the host only if Dask adds them up on another worker.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from nbkern.ops.arrays.contractions.subscripts import Mode, Modes
from nbkern.ops.lazy.terms import Term, Terms, chunks_of
from nbkern.ops.lazy.totals import add_up
from nbkern.ops.lazy.workers import joined, task
from nbkern.plan.arithmetic import ceil_div

MOST_JOINED = 4  # chunks of an operand, which bounds a task's memory

Arrays = Mapping[str, Any]


class Product(Protocol):
    """What tasks do with their chunks, which are on the device."""

    def whole(self, arrays: Arrays) -> Any:
        """A block of the result, from the factors and the later terms."""

    def part(self, arrays: Arrays) -> Any:
        """Unrounded sums, from the factors."""

    def finish(self, arrays: Arrays) -> Any:
        """A block of the result, from the "total" of its parts and the later terms."""


def blocks_of(name: str, product: Product, factors: Terms, later: Terms, modes: Modes) -> da.Array:
    """The terms must be aligned. The result has these modes, but its blocks are whatever the product gives."""
    chunks = chunks_of(factors)
    cut = [mode for mode in chunks if mode not in modes and len(chunks[mode]) > 1]
    # The chunks of a diagonal do not join into a longer one.
    joinable = [mode for mode in cut if all(it.modes.count(mode) < 2 for it in factors.values())]
    along = max(joinable, key=lambda mode: len(chunks[mode]), default=None)
    if all(mode == along and len(chunks[mode]) <= MOST_JOINED for mode in cut):
        return _blockwise(name, product.whole, {**factors, **later}, modes, along)
    parts = _parts(f"{name}-part", product.part, factors, (*modes, *cut), along)
    total = reduced(f"{name}-sum", parts, range(len(modes), parts.ndim), add_up)
    return _blockwise(name, product.finish, {"total": Term(total, modes), **later}, modes)


def reduced(
    name: str,
    blocks: da.Array,
    axes: Sequence[int],
    merge: Callable[[list[Any]], Any],
    last: Callable[[list[Any]], Any] | None = None,
) -> da.Array:
    """By a tree of tasks, each of which merges a few neighbours in order. `last` stands for `merge` at the root."""
    combine, aggregate = (task(functools.partial(_merged, it)) for it in (merge, last or merge))
    return da.reduction(
        blocks,
        _as_it_is,
        aggregate,
        axis=tuple(axes),
        dtype=blocks.dtype,
        combine=combine,
        name=name,
        concatenate=False,
        meta=_no_meta(blocks.ndim - len(axes)),
    )


def member(blocks: da.Array, place: int, **keywords: Any) -> da.Array:
    """Of blocks that are tuples."""
    return blocks.map_blocks(operator.itemgetter(place), token="member", meta=blocks._meta, **keywords)


def _blockwise(
    name: str, function: Callable[[Arrays], Any], terms: Terms, modes: Modes, along: Mode | None = None
) -> da.Array:
    chunks = chunks_of(terms)
    return da.blockwise(
        _on_chunks(function, terms, along),
        tuple(map(repr, modes)),
        *itertools.chain.from_iterable((array, tuple(map(repr, own))) for array, own in terms.values()),
        token=name,
        align_arrays=False,
        adjust_chunks={repr(mode): chunks[mode] for mode in modes},
        meta=_no_meta(len(modes)),
    )


def _parts(name: str, function: Callable[[Arrays], Any], terms: Terms, modes: Modes, along: Mode | None) -> da.Array:
    """As `_blockwise`, but each block `along` one of the modes stands for several chunks.

    Dask's blockwise takes one chunk or all. Regrouping them first would take a task for each, whose result the
    scheduler would count and move as if it were a copy.
    """
    chunks, run = dict(chunks_of(terms)), _on_chunks(function, terms, along)
    picks = {mode: [range(at, at + 1) for at in range(len(own))] for mode, own in chunks.items()}
    if along is not None:
        count = len(chunks[along])
        groups = ceil_div(count, MOST_JOINED)
        picks[along] = [range(count * at // groups, count * (at + 1) // groups) for at in range(groups)]
        chunks[along] = (1,) * groups

    def keys_of(term: Term, block: Mapping[Mode, int]) -> list[tuple[Any, ...]]:
        axes = zip(term.modes, term.array.numblocks, strict=True)
        places = (picks[mode][block[mode]] if count > 1 else [0] for mode, count in axes)
        return [(term.array.name, *place) for place in itertools.product(*places)]

    name = f"{name}-{tokenize(run, dict(terms), modes)}"
    layer = {
        (name, *block): (run, *(keys_of(it, dict(zip(modes, block, strict=True))) for it in terms.values()))
        for block in np.ndindex(*(len(chunks[mode]) for mode in modes))
    }
    graph = HighLevelGraph.from_collections(name, layer, [it.array for it in terms.values()])
    return da.Array(graph, name, [chunks[mode] for mode in modes], meta=_no_meta(len(modes)))


def _on_chunks(function: Callable[[Arrays], Any], terms: Terms, along: Mode | None) -> Callable[..., Any]:
    axes: dict[str, int | None] = {}
    for name, (array, modes) in terms.items():
        axes[name] = modes.index(along) if along in modes and array.shape[modes.index(along)] > 1 else None
    return task(functools.partial(_call_joined, function, tuple(axes.items())))


def _call_joined(function: Callable[[Arrays], Any], axes: Sequence[tuple[str, int | None]], *chunks: Any) -> Any:
    """Dask gives lists along summed modes, in which a chunk that broadcasts is repeated."""
    pieces = ([*flatten([it])] for it in chunks)
    return function(
        {name: joined(own[: 1 if axis is None else None], axis) for (name, axis), own in zip(axes, pieces, strict=True)}
    )


def _merged(merge: Callable[[list[Any]], Any], blocks: Any) -> Any:
    return merge([*flatten([blocks])])


def _as_it_is(block: Any, **for_reductions: Any) -> Any:
    return block


def _no_meta(ndim: int) -> Any:
    return np.zeros((0,) * ndim)
