"""A flat list of cheap checks that some values are still as they were read."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from operator import attrgetter, call, is_
from typing import Any

import numpy as np

MISSING: Any = object()
_geometry = attrgetter("shape", "strides", "dtype")


class Guards:
    """Each guard is a call that must give the very object that it gave at first. Most run no Python."""

    def __init__(self) -> None:
        self._looks: list[Callable[[], Any]] = []
        self._seen: list[Any] = []
        self._places: dict[Hashable, int] = {}

    def hold(self) -> bool:
        try:
            return all(map(is_, map(call, self._looks), self._seen))
        except Exception:  # what could be read is gone
            return False

    def hold_but_for_growth(self) -> bool:
        """For the compiler, whose own calls fill caches with just what the guarded code gives."""
        kept = ((look, seen) for look, seen in zip(self._looks, self._seen, strict=True) if type(look) is not _Growth)
        try:
            return all(look() is seen for look, seen in kept)
        except Exception:
            return False

    def read(self, look: Callable[..., Any], holder: Any, *arguments: Any) -> Any:
        """Gives `look(holder, *arguments)`, and guards its identity."""
        key = look, id(holder), *arguments
        if key not in self._places:
            value = look(holder, *arguments)
            self._places[key] = len(self._seen)
            self._add(partial(look, holder, *arguments), value)
        return self._seen[self._places[key]]

    def read_attribute(self, holder: Any, name: str) -> Any:
        return self.read(getattr, holder, name, MISSING)

    def read_item(self, holder: Mapping[Any, Any], key: Hashable) -> Any:
        return self.read(type(holder).get, holder, key, MISSING)

    def watch_absence(self, holder: Mapping[str, Any], names: Collection[str]) -> None:
        if names:
            self._add(partial(holder.keys().isdisjoint, tuple(names)), True)

    def watch_count(self, count: Callable[[], int]) -> None:
        first = count()
        self._add(lambda: count() == first, True)

    def watch_growth(self, newest: Callable[[], Any], is_harmless: Callable[[], bool]) -> None:
        """Of a cache. `is_harmless` is asked whenever it has another newest entry."""
        self._add(_Growth(newest, is_harmless), True)

    def watch_items(self, container: Collection[Any]) -> None:
        """By identity, since 1, 1.0 and True are equal, and so are 0.0 and -0.0."""
        views = (container.keys(), container.values()) if isinstance(container, Mapping) else (container,)
        for view in views:
            self._add(partial(_has_items, view, tuple(view)), True)

    def watch_bytes(self, buffer: Any) -> None:
        """Nothing tells of a write to memory, which any view of it can make. So a copy is compared."""
        if not isinstance(buffer, np.ndarray):
            self._add(partial(bytearray(buffer).__eq__, buffer), True)
            return
        compare = _has_block if buffer.flags.c_contiguous else _has_elements
        self._add(partial(compare, buffer, _geometry(buffer), bytearray(buffer.tobytes())), True)

    def watch_numbers(self, tensor: Any) -> None:
        """Of another framework's array on the host."""
        self._add(partial(_has_numbers, tensor, marshal.dumps(tensor.tolist(), 2)), True)

    def _add(self, look: Callable[[], Any], seen: Any) -> None:
        self._looks.append(look)
        self._seen.append(seen)


class _Growth:
    def __init__(self, newest: Callable[[], Any], is_harmless: Callable[[], bool]) -> None:
        self._newest, self._is_harmless, self._last = newest, is_harmless, newest()

    def __call__(self) -> bool:
        if (newest := self._newest()) is not self._last:
            if not self._is_harmless():
                return False
            self._last = newest
        return True


def _has_items(view: Collection[Any], items: tuple[Any, ...]) -> bool:
    return len(view) == len(items) and all(map(is_, view, items))


def _has_block(array: Any, geometry: tuple[Any, ...], content: bytearray) -> bool:
    return _geometry(array) == geometry and content == array  # one memcmp


def _has_elements(array: Any, geometry: tuple[Any, ...], content: bytearray) -> bool:
    return _geometry(array) == geometry and content == array.tobytes()


def _has_numbers(tensor: Any, content: bytes) -> bool:
    return marshal.dumps(tensor.tolist(), 2) == content
