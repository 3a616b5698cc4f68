"""A table of bounded size, for what repeated calls reuse."""

from __future__ import annotations

import os
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

# An OrderedDict breaks if another thread changes it while a key's own `__hash__` or `__eq__` runs. `get` is safe.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Memo(Generic[Value]):
    """When full it drops its oldest entry. Tracking use instead would cost every hit more than the rare miss saves."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self.get = self._entries.get

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        with _lock:
            return iter(list(self._entries))

    def put(self, key: Hashable, value: Value) -> None:
        with _lock:
            self._entries[key] = value
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)


class Sightings:
    """Tells what is worth a place in a `Memo`. To keep what never returns costs as much as to make it."""

    def __init__(self, capacity: int) -> None:
        self._hashes = array("q", bytes(8 * capacity))

    def sees_again(self, key: Hashable) -> bool:
        """It may err either way."""
        mark, hashes = hash(key), self._hashes
        place = mark % len(hashes)
        before, hashes[place] = hashes[place], mark
        return before == mark


def recall(
    memo: Memo[tuple[tuple[Any, ...], Value]], key: Hashable, settings: tuple[Any, ...], make: Callable[[], Value]
) -> Value:
    """The value for a key that contains the settings, made if it is not known."""
    try:
        known, is_hashable = memo.get(key), True
    except TypeError:  # the planner names the setting at fault, or accepts it
        known, is_hashable = None, False
    if known is None or not same_settings(known[0], settings):
        known = settings, make()
        if is_hashable:
            memo.put(key, known)
    return known[1]


def same_settings(known: tuple[Any, ...], given: tuple[Any, ...]) -> bool:
    """Whether settings that compare equal mean the same: 1, 1.0 and True do not, nor 0.0 and -0.0, at any depth."""
    return all(old is new or repr(old) == repr(new) for old, new in zip(known, given, strict=True))
