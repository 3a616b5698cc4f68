"""What `swap_layers` did."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    name: str  # in `named_modules`
    kind: str  # the module's class
    what: str  # such as "linear" or "attention"
    reason: str | None  # for leaving it


@dataclass(frozen=True, repr=False)
class SwapReport:
    swapped: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __repr__(self) -> str:
        return "\n".join([*_lines("swapped", self.swapped), *_lines("left", self.left)]) or "There is nothing to swap."


def _lines(verb: str, entries: tuple[Entry, ...]) -> list[str]:
    names = defaultdict(list)
    for entry in entries:
        names[entry[1:]].append(entry.name)
    return [
        f"{verb:<8}{what:<22}{len(its):>4} {kind}"
        + (f", such as {its[0] or 'the model'}: it {reason}" if reason else "")
        for (kind, what, reason), its in names.items()
    ]
