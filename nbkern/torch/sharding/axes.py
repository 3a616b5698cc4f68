"""What a sharding rule is written in: a letter for each axis, as in einsum."""

from collections.abc import Mapping
from dataclasses import dataclass

NEVER_SPLIT, BATCH = "_", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


@dataclass(frozen=True)
class Axes:
    letters: str  # a leading "..." stands for any number of batch axes, which broadcast
    broadcasts: bool = False  # along its other axes too, and may lack leading ones
    is_added: bool = False  # to the result, and so to just one of its partial sums
    is_table: bool = False  # it may be an ordinary tensor, which all processes hold whole
    is_grouped: bool = False  # an entry serves a group of the other operands' entries, as a key head does
    is_seed: bool = False

    def spelled(self, shape: tuple[int, ...]) -> str | None:
        """A letter for each axis, or None if it cannot have so many."""
        own = self.letters.removeprefix("...")
        letters = self.letters.replace("...", BATCH)
        if len(shape) > len(letters) or (len(shape) < len(own) and not self.broadcasts):
            return None
        stretches = self.broadcasts or self.is_grouped
        pairs = zip(letters[len(letters) - len(shape) :], shape, strict=True)
        return "".join([NEVER_SPLIT if size == 1 and (stretches or it in BATCH) else it for it, size in pairs])


@dataclass(frozen=True)
class Rule:
    """Work may be split along the `splits`, of which the first that an operand is sharded along wins.

    A result that lacks that letter is a partial sum. The last of `results` also serves any further ones.
    """

    operands: Mapping[str, Axes]
    results: tuple[str, ...]
    splits: str
