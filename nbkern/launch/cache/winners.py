"""The winners of timed contests: in memory, and on disk beside the kernels."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass, replace
from typing import Any

from nbkern.launch import cache
from nbkern.launch.memo import Memo
from nbkern.plan.card import Card
from nbkern.plan.tuning import Contest

_FOLDER = "nbkern-tuned"
_MAX_IN_MEMORY = 4096
_MAX_DISK_BYTES = 2**18  # an entry has 33

_known: Memo[int] = Memo(_MAX_IN_MEMORY)


class Untimed(ValueError):
    """As a ValueError, it also stops a trace from binding sizes of a new class."""


@dataclass(frozen=True)
class Winners:
    """A `Tuning` that raises where it has no answer yet, so that no plan is kept which a later answer would outdate."""

    card: Card

    def winner(self, contest: Contest) -> int:
        if (place := self.find(contest)) is None:
            raise Untimed("This class of sizes has not been timed.")
        return place

    def find(self, contest: Contest) -> int | None:
        if (place := _known.get((self, contest))) is None and (place := self._load(contest)) is not None:
            _known.put((self, contest), place)
        return place

    def settle(self, contest: Contest, place: int, is_lasting: bool = True) -> None:
        _known.put((self, contest), place)
        if is_lasting and (key := self._key(contest)):
            with contextlib.suppress(OSError):  # the next process times them again
                _store(_MAX_DISK_BYTES)[key] = _entry(key, place)

    def _load(self, contest: Contest) -> int | None:
        with contextlib.suppress(KeyError, OSError):
            if (key := self._key(contest)) and (entry := _store()[key]) and entry == _entry(key, entry[-1]):
                return int(entry[-1])
        return None

    def _key(self, contest: Contest) -> bytes | None:
        """Other sources, tools or candidates give another key. None if the kernel cannot be on disk either."""
        kernel = cache.lasting_key(contest.kernel, self.card.target)
        parts = replace(self.card, clusters=None), contest.sizes, contest.candidates
        return kernel and hashlib.sha256(kernel + repr(parts).encode()).digest()


def clear() -> None:
    global _known
    _known = Memo(_MAX_IN_MEMORY)
    if (cache.folder() / _FOLDER).exists():
        _store().clear()


def _store(max_bytes: int | None = None) -> Any:
    return cache.store_in(cache.folder() / _FOLDER, max_bytes)


def _entry(key: bytes, place: int) -> bytes:
    return hashlib.sha256(key + bytes([place])).digest() + bytes([place])
