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
from dask.task_spec import GraphNode, List, Task, TaskRef

from nbkern.ops.arrays.contractions.subscripts import Mode, Modes
from nbkern.ops.lazy.sources import MOST_HELD, PREFIX, recipes_of
from nbkern.ops.lazy.terms import Term, Terms, chunks_of
from nbkern.ops.lazy.totals import add_up
from nbkern.ops.lazy.workers import joined, on_device, parked, task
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
    parts = _blockwise(f"{name}-part", functools.partial(_part, product), factors, (*modes, *cut), along)
    total = reduced(f"{name}-sum", parts, range(len(modes), parts.ndim), _sum)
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
        name=PREFIX + name,
        concatenate=False,
        meta=_no_meta(blocks.ndim - len(axes)),
    )


def member(blocks: da.Array, place: int, **keywords: Any) -> da.Array:
    """Of blocks that are tuples."""
    return blocks.map_blocks(operator.itemgetter(place), token="member", meta=blocks._meta, **keywords)


def _blockwise(
    name: str, function: Callable[[Arrays], Any], terms: Terms, modes: Modes, along: Mode | None = None
) -> da.Array:
    """A task for each block of these modes. It joins the chunks `along` a mode: a few if that is among them, or all."""
    chunks, run = chunks_of(terms), _on_chunks(function, terms, along)
    name = f"{PREFIX}{name}-{tokenize(run, dict(terms), modes)}"
    recipes = {key: recipe for it in terms.values() for key, recipe in recipes_of(it.array).items()}
    if recipes or along in modes:
        return _in_groups(name, run, terms, modes, along, recipes)
    return da.blockwise(
        run,
        tuple(map(repr, modes)),
        *itertools.chain.from_iterable((array, tuple(map(repr, own))) for array, own in terms.values()),
        name=name,
        align_arrays=False,
        adjust_chunks={repr(mode): chunks[mode] for mode in modes},
        meta=_no_meta(len(modes)),
    )


def _in_groups(
    name: str, run: Callable[..., Any], terms: Terms, modes: Modes, along: Mode | None, recipes: Mapping[Any, GraphNode]
) -> da.Array:
    """A blockwise layer, spelt out, since Dask's gives a task one chunk along an axis or all.

    Regrouping the chunks first would take a task for each, whose result the scheduler would count and move as a copy.
    """
    chunks = dict(chunks_of(terms))
    picks = {mode: [range(at, at + 1) for at in range(len(own))] for mode, own in chunks.items()}
    if along is not None:
        count = len(chunks[along])
        groups = ceil_div(count, MOST_JOINED)
        picks[along] = [range(count * at // groups, count * (at + 1) // groups) for at in range(groups)]
        chunks[along] = (1,) * groups

    def keys_of(term: Term, block: Mapping[Mode, int]) -> list[tuple[Any, ...]]:
        axes = zip(term.modes, term.array.numblocks, strict=True)
        places = (picks[mode][block.get(mode, 0)] if count > 1 else [0] for mode, count in axes)
        return [(term.array.name, *place) for place in itertools.product(*places)]

    # Or the first part of every block could be made, and held, before any second part is ready.
    few = [it.array for it in terms.values() if recipes and along in modes and it.array.npartitions <= MOST_HELD]
    layer, after = {}, List(*(TaskRef(key) for it in few for key in flatten(it.__dask_keys__())))
    for block in np.ndindex(*(len(chunks[mode]) for mode in modes)):
        keys = [keys_of(it, dict(zip(modes, block, strict=True))) for it in terms.values()]
        own = {key: recipes[key] for key in itertools.chain(*keys) if key in recipes}
        # The scheduler holds back the tasks that load data until a worker is free, so they cannot run ahead.
        call = Task(
            (name, *block), run, *(List(*map(TaskRef, it)) for it in keys), after=after, _data_producer=bool(own)
        )
        layer[call.key] = Task.fuse(call, *own.values())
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


def _part(product: Product, arrays: Arrays) -> Any:
    return parked(product.part(arrays))


def _sum(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else parked(add_up([*map(on_device, parts)]))


def _merged(merge: Callable[[list[Any]], Any], blocks: Any) -> Any:
    return merge([*flatten([blocks])])


def _as_it_is(block: Any, **for_reductions: Any) -> Any:
    return block


def _no_meta(ndim: int) -> Any:
    return np.zeros((0,) * ndim)
