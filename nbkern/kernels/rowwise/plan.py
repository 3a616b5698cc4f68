"""What the row kernels are compiled for. `axes` is always the number that count rows."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.block import WARP
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import Distances

THREADS = 128  # of a block, unless a row has the whole block
HEADS_PER_THREAD = 4  # of rope, which share their cosines and sines
GROUPS = 512  # the most that a row of logits is cut into; the block that draws has a thread for each
LANE_LOGITS = 8  # adjacent ones, that a lane takes at a time
WARP_LOGITS = WARP * LANE_LOGITS
KEYWORDS = "seed", "offset", "temperature", "top_k", "top_p"


@dataclass(frozen=True)
class Team:
    """The threads that hold one row: a part of a warp, or a whole block."""

    threads: int
    vectors: int  # that each of them holds
    is_outgrown: bool = False  # the row has more

    @property
    def stretch(self) -> int:
        """The vectors that it holds at a time."""
        return self.threads * self.vectors

    @property
    def block_threads(self) -> int:
        return self.threads if self.threads > WARP else THREADS

    @property
    def per_block(self) -> int:
        return self.block_threads // self.threads


@dataclass(frozen=True)
class Softmax:
    source: DType
    distances: Distances | None  # or else it holds the scores themselves
    dtype: DType
    axes: int
    vec: int
    team: Team


@dataclass(frozen=True)
class Norm:
    dtype: DType
    weight: DType | None
    bias: DType | None
    has_residual: bool
    centers: bool  # it subtracts the mean
    axes: int
    vec: int
    team: Team  # each pass reads again what it cannot hold
    prefetches: bool = False  # a later block's row


@dataclass(frozen=True)
class NormGradient:
    dtype: DType
    weight: DType | None
    has_residual: bool  # through which a further gradient reaches x
    centers: bool
    sums_weight: bool
    sums_bias: bool
    vec: int
    team: Team

    RESIDENT_THREADS = 512  # on an SM


@dataclass(frozen=True)
class Rope:
    dtype: DType
    cos: DType
    sin: DType
    positions: DType | None
    interleaved: bool
    heads_first: bool  # their axis comes before the positions'
    batch_axes: int
    vec: int

    @property
    def vectors(self) -> int:
        """Of each head, that a thread needs to hold whole pairs."""
        return 1 if self.interleaved and self.vec > 1 else 2

    @property
    def table_vec(self) -> int:
        return self.vectors * self.vec // 2


@dataclass(frozen=True)
class Sample:
    dtype: DType
    keywords: tuple[DType, ...]  # of the arrays that stand for KEYWORDS
    axes: int
    vec: int
