"""Where a problem's keys and values lie: the host's half of `kernels/attention/sources.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from nbkern.plan.strided import counts_argument
from nbkern.plan.view import View


@dataclass(frozen=True)
class KeySource:
    """A sequence is one range of rows: of its own matrix if dense, or with `offsets` of one that all share.

    The forward planner knows no more of the keys than this class tells, so another kind overrides what differs.
    """

    k: View  # (batch, batch, key heads, S, dim)
    v: View  # (batch, batch, key heads, S, value dim)
    lengths: View | None = None  # int32 or int64: (batch, batch), or (1, sequences) with the queries' offsets
    offsets: View | None = None  # int32 or int64: (sequences + 1,)

    @property
    def heads(self) -> int:
        return self.k.shape[2]

    @property
    def length(self) -> int:
        """The most keys that the sequences of one batch entry have together."""
        return self.k.shape[3]

    @property
    def value_dim(self) -> int:
        return self.v.shape[-1]

    def map_arrays(self, change: Callable[[View, str], View]) -> Self:
        """`change` gets each with its name."""
        return replace(self, k=change(self.k, "k"), v=change(self.v, "v"))

    def map_counts(self, change: Callable[[View], View]) -> Self:
        return replace(
            self, offsets=self.offsets and change(self.offsets), lengths=self.lengths and change(self.lengths)
        )

    def arguments(self, describe: Callable[[View, str], dict[str, Any]]) -> dict[str, Any]:
        """The launch arguments `k` and `v`, given how the kernel reaches an array."""
        return {"k": {"array": describe(self.k, "k")}, "v": {"array": describe(self.v, "v")}}

    def scheduler_argument(self) -> dict[str, Any]:
        """Its part of the launch argument for a `TileScheduler`."""
        offsets, lengths = counts_argument(self.offsets), counts_argument(self.lengths)
        return {"all_keys": self.length, "key_offsets": offsets, "key_lengths": lengths}
