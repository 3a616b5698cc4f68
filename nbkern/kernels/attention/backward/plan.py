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
