"""An attention call, checked and brought to the form that its kernels take."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.ops.attention.dropout import Dropout
from nbkern.ops.attention.sources import KeySource
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.view import View


@dataclass(frozen=True)
class ScoreMod:
    """With `offsets`, the batch axes of its arrays are (1, sequences)."""

    plan: FunctionPlan
    operands: tuple[View | float | None, ...]  # an array is (batch, batch, heads, distances), and plain


@dataclass(frozen=True)
class Problem:
    """Every array has the same two batch axes, with a stride of 0 where it is broadcast. No size is 0 but the keys'.

    With `offsets`, both batch axes have length 1, and the sequences lie one after another along L and S.
    """

    q: View  # (batch, batch, heads, L, dim)
    keys: KeySource
    out: View  # (batch, batch, heads, L, value dim); it overlaps no input
    lse: View | None  # (batch, batch, heads, L)
    mask: View | None  # (batch, batch, heads, L, S)
    offsets: View | None  # int32 or int64, of the queries: (sequences + 1,)
    scale: float
    softcap: float | None
    score_mod: ScoreMod | None
    window: tuple[int | None, int | None]  # inclusive, around the diagonal; causal is a right bound of 0
    bottom_right: bool  # the diagonal ends at the last key, instead of starting at the first
    sinks: View | None = None  # (heads,), and plain
    dropout: Dropout | None = None
    entries: View | None = None  # beside a `score_mod` or dropout: (batch, batch), or (1, sequences) with `offsets`

    @property
    def gain(self) -> float:
        """Of the weights that dropout keeps."""
        return self.dropout.gain if self.dropout else 1.0

    @property
    def sequences(self) -> int:
        """In each entry of the batch; one at least."""
        return self.offsets.shape[0] - 1 if self.offsets else 1

    @property
    def typical_queries(self) -> int:
        """Of a sequence."""
        return ceil_div(self.q.shape[3], self.sequences)

    @property
    def typical_keys(self) -> int:
        return self.keys.typical_length(self.sequences)

    @property
    def widest(self) -> int:
        """Of the two dims."""
        return max(self.q.shape[-1], self.keys.value_dim)

    @property
    def is_triangular(self) -> bool:
        """Later queries see more keys, and the host knows how many tiles there are."""
        return self.window[0] is None and self.window[1] is not None and not self.offsets

    def with_queries(self, start: int, count: int) -> Problem:
        """Only some, which then count from 0. So nothing may depend on their places."""
        q, out = (view.along(3, start, count) for view in (self.q, self.out))
        return replace(self, q=q, out=out, lse=self.lse and self.lse.along(3, start, count))

    def with_sides_swapped(self) -> Problem:
        """Only to cut the keys into tiles."""
        queries = KeySource(self.q, self.q, offsets=self.offsets)
        return replace(self, q=self.keys.k, offsets=self.keys.offsets, keys=queries, bottom_right=False)

    def tiles(self, per_tile: int) -> int:
        """Of one head. With `offsets`, enough whatever their values, and some are then empty."""
        length = self.q.shape[3]
        return length // per_tile + self.sequences + 1 if self.offsets else ceil_div(length, per_tile)
