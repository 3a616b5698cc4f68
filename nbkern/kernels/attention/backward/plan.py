"""The plans of the kernels that make attention's gradients."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from nbkern.kernels.attention.plan import Attention, Scoring
from nbkern.kernels.attention.sliced_plan import with_slices
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, bool_, float32, int32
from nbkern.plan.tiles import Slab, Tile

PIECE = 64  # a warpgroup makes a square of dq with this side
WIDEST_SUMS = 128  # columns of both dk and dv that a thread has registers for
BAND = 32  # columns, of which a quad stores whole vectors
DESCRIPTOR = Slab(16, int32)
MARK_BYTES = 16  # of what is known of a whole tile of queries
COARSE_LSE = 256.0  # beyond it, the rounding of an lse could show in the weights


@dataclass(frozen=True)
class RowStatsPlan:
    """What a query's scores all need. A tile of queries has an entry, with a plane of `rows` numbers for each stat."""

    dtype: DType
    rows: int
    has_references: bool  # for queries whose lse is coarse. Under a low soft cap, none is
    may_overflow: bool  # the scores' gradient is rounded to float16

    @property
    def planes(self) -> int:
        return 3 if self.has_references else 2

    @property
    def entry(self) -> Slab:
        return Slab(self.planes * self.rows, self.dtype)


@dataclass(frozen=True)
class MaskStores:
    dtype: DType
    vec: int  # adjacent elements that one store writes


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
class Gradient(Attention):
    """A block owns a tile of one side, keys or queries, and visits the tiles of the other.

    A side has two arrays: the first is k or q, and the second is v or grad_out. Both are padded to `dim`. `value_dim`
    is how many of the gradients' columns a task makes.
    """

    owns_keys: bool
    stats: RowStatsPlan
    mask_gradient: MaskStores | None = field(default=None, kw_only=True)
    learned: tuple[int, ...] = field(default=(), kw_only=True)  # the `score_mod`'s operands whose gradients it sums

    @property
    def own(self) -> int:
        return self.keys if self.owns_keys else self.rows

    @property
    def visited(self) -> int:
        return self.rows if self.owns_keys else self.keys

    @property
    def gradients(self) -> int:
        """dk and dv, or dq."""
        return 2 if self.owns_keys else 1

    def tile(self, lines: int) -> Tile:
        return Tile(lines, self.dim, self.dtype)

    def side(self, lines: int) -> tuple[tuple[str, Tile | Slab], ...]:
        return tuple((name, self.tile(lines)) for name in ("first", "second"))


@dataclass(frozen=True)
class HopperGradient(Gradient):
    """`dim` is that of the products. In shared memory it is padded further, to whole panels."""

    adds_dq: bool  # a block that owns keys also adds their part of dq to a sum in memory

    warpgroups: ClassVar[int] = 2
    stages: ClassVar[int] = 2

    def tile(self, lines: int) -> Tile:
        return Tile(lines, round_up(self.dim, PIECE), self.dtype)

    @property
    def splits_gradients(self) -> bool:
        """Both warpgroups have the same keys: the first sums their dv and the second their dk."""
        return self.owns_keys and self.dim > WIDEST_SUMS

    @property
    def bands(self) -> int:
        return ceil_div(self.value_dim, BAND)

    @property
    def slot_bytes(self) -> int:
        """Of the partial sums of a tile."""
        return self.gradients * self.bands * BAND * self.own * float32.itemsize

    @property
    def own_stages(self) -> int:
        """With two, the next task's tiles arrive while this one's are in use."""
        return 2 if self.dim <= 64 else 1

    @property
    def consumer_registers(self) -> int:
        """With wide heads, a thread has few scores, and what it can spare keeps the producer from spilling."""
        if self.dim > WIDEST_SUMS:
            return 208 if self.scoring.mask in (None, bool_) else 224
        return 240 if self.dim == 64 else 232

    @property
    def block(self) -> BlockPlan:
        warps, registers = WARPGROUP * self.warpgroups, self.consumer_registers
        spare = 3 * 168 - self.warpgroups * registers
        roles = RolePlan("consumer", warps, registers), RolePlan("producer", WARPGROUP, spare)
        stats = (("stats", self.stats.entry),) * self.owns_keys
        pipelines = [
            PipelinePlan("tasks", 2, (), warps),
            PipelinePlan("own", self.own_stages, self.side(self.own), warps),
            PipelinePlan("visited", self.stages, self.side(self.visited) + stats, warps),
            PipelinePlan("lines to clear", 1, (), 1),
            PipelinePlan("turns", self.warpgroups, (), WARPGROUP),
        ]
        if self.adds_dq:
            pipelines.append(PipelinePlan("ds", 2, (("ds", Tile(self.keys, self.rows, self.dtype)),), warps))
        scratch = [
            ScratchPlan("task descriptors", DESCRIPTOR, 2),
            ScratchPlan("step descriptors", DESCRIPTOR, self.stages),
        ]
        if self.splits_gradients:
            scratch.append(ScratchPlan("slopes", Slab(self.keys * self.rows, float32), 1))
        return BlockPlan(roles, tuple(pipelines), tuple(scratch), overlaps_previous=True)


@dataclass(frozen=True)
class AddParts(Gradient):
    @classmethod
    def after(cls, kernel: Gradient) -> AddParts:
        """One serves all scorings, and all widths that have the same tile."""
        sizes = kernel.own, kernel.own, BAND, BAND
        return cls(kernel.dtype, Scoring(), *sizes, kernel.is_split, kernel.owns_keys, kernel.stats)

    @property
    def warps(self) -> int:
        return self.own // 16

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(WARP * self.warps, 24 // self.warps)


@dataclass(frozen=True)
class AmpereGradient(Gradient):
    @property
    def warps(self) -> int:
        return self.own // 16

    @property
    def block(self) -> BlockPlan:
        own = PipelinePlan("own", 1, self.side(self.own), self.warps, copies="cp.async")
        visited = PipelinePlan("visited", 2, self.side(self.visited), self.warps, copies="cp.async")
        return BlockPlan.uniform(WARP * self.warps, 8 // self.warps, (own, visited))


@dataclass(frozen=True)
class SlicedGradient(AmpereGradient):
    by_warpgroups: bool

    @property
    def block(self) -> BlockPlan:
        return with_slices(super().block)


@dataclass(frozen=True)
class PortableGradient(Gradient):
    """`dim` is how many terms of the scores it takes at a time."""

    warps: ClassVar[int] = 4

    @property
    def result_vec(self) -> int:
        return 1

    @property
    def block(self) -> BlockPlan:
        scratch = (
            ScratchPlan("own", Tile(self.own, self.dim, self.sum_dtype), 1),
            ScratchPlan("visited", Tile(self.visited, self.dim, self.sum_dtype), 1),
            ScratchPlan("columns", Tile(self.visited, self.value_dim, self.sum_dtype), self.gradients),
        )
        return BlockPlan((RolePlan("worker", self.warps),), (), scratch, resident_blocks=2, overlaps_previous=True)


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
    drops: bool  # the sums then take dropout's gain, which the means must not have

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
