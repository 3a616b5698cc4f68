"""A table of bounded size, for what repeated calls reuse."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """When full it drops its oldest entry. Tracking use instead would cost every hit more than the rare miss saves."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Value] = {}
        self._lock = threading.RLock()
        self.get = self._entries.get
        os.register_at_fork(after_in_child=self._renew_lock)

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            if key not in self._entries and len(self._entries) >= self._capacity:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = value

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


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
