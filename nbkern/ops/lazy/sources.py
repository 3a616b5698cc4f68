"""The chunks that each task makes again for itself.

Dask keeps a chunk until its last use, so a product would come to hold one operand whole. Its own `matmul` escapes
that where the tasks that load the chunks fuse into those that multiply them. They never fuse into a task that takes
several, so that is done here.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.core import flatten
from dask.task_spec import DataNode, GraphNode, Task

MOST_HELD = 16  # chunks. An array of no more is made once
PREFIX = "nbkern-"  # of the layers that compute, which must never run again
_PURE_PACKAGES = "dask", "numpy", "nbkern", "builtins", "_operator"


def recipes_of(array: da.Array) -> dict[Any, GraphNode]:
    """By key, for the chunks that a chain of tasks of their own reads or generates. A recipe is that chain, fused."""
    layers = array.dask.layers.items()
    # An annotation, such as the workers that can read a file, would be lost.
    if array.npartitions <= MOST_HELD or any(str(name).startswith(PREFIX) or it.annotations for name, it in layers):
        return {}
    keys = [*flatten(array.__dask_keys__())]
    graph = convert_legacy_graph(array.dask.cull(set(keys)).to_dict())
    uses = Counter(key for node in graph.values() for key in node.dependencies)
    recipes = {key: _fused(key, graph, uses) for key in keys}
    return {key: it for key, it in recipes.items() if it is not None}


def _fused(key: Any, graph: Mapping[Any, GraphNode], uses: Mapping[Any, int]) -> GraphNode | None:
    """None for what is in memory anyway, shares work with another chunk, or might come out otherwise next time."""
    chain: list[tuple[Any, GraphNode]] = []
    while (node := graph.get(key)) is not None and not isinstance(node, DataNode) and _repeats(key, node):
        chain.append((key, node))
        # Data that many chunks share is an open file, or the like.
        needs = [it for it in node.dependencies if not (uses[it] > 1 and isinstance(graph.get(it), DataNode))]
        if not needs:
            return GraphNode.fuse(*(it.substitute({}, key=own) for own, it in chain))
        if len(needs) > 1 or uses[key := needs[0]] > 1:
            break
    return None


def _repeats(key: Any, node: GraphNode) -> bool:
    """A delayed call is pure if a token names it. Dask gives one to every `map_blocks`, so there it says nothing."""
    return bool(re.search("-[0-9a-f]{32}$", key)) if isinstance(key, str) else _is_pure(node)


def _is_pure(part: Any) -> bool:
    """Whether a task calls only the libraries' own functions, and holds no generator's state, as `choice`'s does."""
    if isinstance(part, Task | functools.partial):
        return _is_pure([part.func, part.args, part.kwargs if isinstance(part, Task) else part.keywords])
    if isinstance(part, dict | list | tuple):
        return all(map(_is_pure, part.values() if isinstance(part, dict) else part))
    if isinstance(part, GraphNode):
        return _is_pure(part.value) if isinstance(part, DataNode) else True
    if not callable(part):
        return not isinstance(part, np.random.BitGenerator)
    if isinstance(part, np.ufunc):
        return getattr(np, part.__name__, None) is part
    if not (inspect.isroutine(part) or isinstance(part, type | type(np.sum))):  # an object may wrap a user's function
        return False
    module = getattr(part, "__module__", None) or ""
    is_draw = module.startswith("numpy.random") and not isinstance(part, type)
    return module.partition(".")[0] in _PURE_PACKAGES and not is_draw
