"""Guards on what a `functools` cache comes to hold after a snapshot.

A new entry follows from code that the snapshot has, so it needs no guard unless it can be changed in place.
"""

from __future__ import annotations

import dataclasses
import enum
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbkern import sources
from nbkern.launch.cache.guards import MISSING, Guards
from nbkern.launch.cache.trusted import trusted_name

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.number, np.bool_, np.dtype)


def is_constant(value: Any) -> bool:
    """Whether nothing in it can change."""
    kind: Any = type(value)
    if isinstance(value, _CONSTANTS):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if parameters := getattr(kind, "__dataclass_params__", None):
        parts = (getattr(value, it.name) for it in dataclasses.fields(kind))
        return parameters.frozen and all(map(is_constant, parts))
    return sources.covers(kind.__module__) or (callable(value) and trusted_name(value) is not None)


def table_of(cached: Any) -> dict[Any, Any]:
    """Only the collector's view of a cached function shows its entries."""
    return next(held for held in gc.get_referents(cached) if type(held) is dict and held is not vars(cached))


def contents_of(cached: Any) -> Iterator[Any]:
    """Its results. A bounded one's come with their keys."""
    table = table_of(cached)
    if cached.cache_info().maxsize is None:
        return iter(list(table.values()))
    own = table, vars(cached), cached.__wrapped__, type(cached.cache_info())
    others = (held for held in gc.get_referents(cached) if type(held) not in (object, type))
    return (held for held in others if not any(held is it for it in own))


def watch_function(guards: Guards, cached: Any) -> None:
    table, known = table_of(cached), {id(held): held for held in contents_of(cached)}
    guards.watch_growth(
        lambda: next(reversed(table), MISSING),
        lambda: all(id(held) in known or is_constant(held) for held in contents_of(cached)),
    )


def watch_property(guards: Guards, namespace: Mapping[str, Any], name: str) -> None:
    guards.watch_growth(lambda: namespace.get(name), lambda: is_constant(namespace.get(name)))
