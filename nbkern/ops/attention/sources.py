"""Where a problem's keys and values lie: the host's half of `kernels/attention/sources.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from nbkern.kernels.attention.plan import Attention, Cache, HopperAttention
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.strided import counts_argument, strided
from nbkern.plan.tiles import TmaAccess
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
    scales: tuple[View | float, View | float] | None = None  # of k and v, if they are FP8: (key heads,), in float32
    is_shared: bool = False  # v is the first columns of k

    @property
    def heads(self) -> int:
        return self.k.shape[2]

    @property
    def length(self) -> int:
        """The most keys that the sequences of one batch entry have together."""
        return self.k.shape[3]

    def typical_length(self, sequences: int) -> int:
        return ceil_div(self.length, sequences)

    @property
    def cache(self) -> Cache:
        return Cache(narrow=self.k.dtype if self.k.dtype.is_fp8 else None, is_shared=self.is_shared)

    @property
    def suits_hopper(self) -> bool:
        return True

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

    def by_rows(self) -> dict[str, Any]:
        """The launch arguments `k` and `v`, for threads that read elements."""
        return {"k": self._argument(strided(self.k)), "v": self._argument(strided(self.v))}

    def arguments(self, kernel: Attention) -> dict[str, Any]:
        """The same for that kernel's mainloop."""
        if isinstance(kernel, HopperAttention):
            return {name: self._argument(self._tiles(kernel.access(name), getattr(self, name))) for name in "kv"}
        return self.by_rows()

    def scheduler_argument(self) -> dict[str, Any]:
        """Its part of the launch argument for a `TileScheduler`."""
        offsets, lengths = counts_argument(self.offsets), counts_argument(self.lengths)
        return {"all_keys": self.length, "key_offsets": offsets, "key_lengths": lengths}

    def _argument(self, array: dict[str, Any]) -> dict[str, Any]:
        return {"array": array}

    def _tiles(self, access: TmaAccess, view: View) -> dict[str, Any]:
        return access.argument(view)
