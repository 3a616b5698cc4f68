"""The plans of the kernels that run before and after those which make the gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nbkern.kernels.attention.backward.plan import PIECE, RowStatsPlan
from nbkern.kernels.attention.plan import Attention
from nbkern.kernels.attention.sliced_plan import with_slices
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.tiles import Slab, Tile


@dataclass(frozen=True)
class ExactSums:
    """Sums of floats as integers, which no order of additions changes. Bin b counts units of `2 ** (8 * b + least)`.

    A float adds each 24 bits of its significand to the bin for its exponent, so a bin holds 2³² terms. The last bin
    counts the terms that are not finite.
    """

    dtype: DType  # of the terms

    bin_bits: ClassVar[int] = 8
    piece_bits: ClassVar[int] = 24

    @property
    def fraction_bits(self) -> int:
        return 23 if self.dtype == float32 else 52

    @property
    def exponents(self) -> int:
        return 1 << self.dtype.bits - 1 - self.fraction_bits

    @property
    def least(self) -> int:
        return 1 - self.exponents // 2 - self.fraction_bits

    @property
    def bins(self) -> int:
        return (self.exponents + self.fraction_bits) // self.bin_bits + 1


@dataclass(frozen=True)
class RoundSums:
    sums: ExactSums
    dtype: DType  # of the result

    threads: ClassVar[int] = 128


@dataclass(frozen=True)
class SumsPlan:
    """The float32 sums of dq: for each tile of queries, two pieces in the order in which threads hold them."""

    dtype: DType  # of dq
    vec: int  # adjacent elements that one store writes
    rows: int
    may_overflow: bool

    warps: ClassVar[int] = 2 * WARPGROUP
    entry_bytes: ClassVar[int] = 2 * PIECE * PIECE * float32.itemsize


@dataclass(frozen=True)
class Totals(Attention):
    """Its tile is that of the kernel which owns keys, so one summary of the mask serves both.

    `dim` is how many terms of the scores it takes at a time.
    """

    on_tensor_cores: bool

    by_warpgroups: ClassVar[bool] = False
    keys_at_once: ClassVar[int] = 64  # few, so that it needs no more registers than the rest of its kernel

    @property
    def warps(self) -> int:
        return self.rows // 16

    @property
    def terms(self) -> tuple[tuple[str, Tile], ...]:
        dtype = self.dtype if self.on_tensor_cores else self.sum_dtype
        return ("q", Tile(self.rows, self.dim, dtype)), ("k", Tile(self.keys_at_once, self.dim, dtype))


@dataclass(frozen=True)
class Prepare:
    dtype: DType
    vec: int  # adjacent elements that one access can load
    stats: RowStatsPlan
    clears_sums: bool
    totals: Totals | None
    has_dropout: bool  # the sums then take dropout's gain, which the means must not have

    @property
    def warps(self) -> int:
        """A thread has a share of two queries, or of four. Either way, an SM has as many loads in flight."""
        return self.totals.warps if self.totals else self.stats.rows // 8

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def block(self) -> BlockPlan:
        rings, scratch, resident = [], [ScratchPlan("maxima", Slab(WARP, float32), 2)], 32 // self.warps
        if self.totals and self.totals.on_tensor_cores:
            for name, tile in self.totals.terms:
                rings.append(PipelinePlan(name, 1, (("terms", tile),), self.warps, copies="cp.async"))
            resident = min(16 // self.warps, 8)
        elif self.totals:
            scratch += [ScratchPlan(*tile, 1) for tile in self.totals.terms]
            resident = 4
        roles = (RolePlan("worker", self.warps),)
        block = BlockPlan(roles, tuple(rings), tuple(scratch), resident_blocks=resident, overlaps_previous=True)
        return with_slices(block) if rings and self.dtype == float32 else block


@dataclass(frozen=True)
class Screen(Attention):
    """A thread has one of its `rows` lines."""

    stats: RowStatsPlan | None = None  # which that of the queries changes

    @property
    def block(self) -> BlockPlan:
        return BlockPlan(
            (RolePlan("worker", ceil_div(self.rows, WARP)),), (), (), resident_blocks=4, overlaps_previous=True
        )


@dataclass(frozen=True)
class Shrink:
    stats: RowStatsPlan
    clears_sums: bool

    threads: ClassVar[int] = 256


@dataclass(frozen=True)
class SinkGradient:
    stats: RowStatsPlan  # with references
    sinks: DType
    gradient: DType
