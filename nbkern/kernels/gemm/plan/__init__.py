"""The plans of the GEMM kernels: all that follows from their dtypes, layouts, tile and stages."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from nbkern.plan.block import WARP, BlockPlan
from nbkern.plan.dtypes import DType, float32, sum_dtype, tfloat32
from nbkern.plan.fusion import EpiloguePlan, ProloguePlan, WholeSoftmax
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import CHUNK, Major, Tile

Side = Literal["a", "b"]
SIDES: tuple[Side, Side] = "a", "b"
K_MAJOR: dict[Side, Major] = {"a": "row", "b": "column"}  # with which K is the contiguous axis
NARROW_TILE = 32  # columns; Hopper writes such a tile straight from registers, in any layout


@dataclass(frozen=True)
class Promotion:
    """Each step's product is made on its own, and added into float32 sums times the scales of its block."""

    depth: int = 128  # terms that share a scale; a step is no deeper
    row_span: int = 0  # rows that share one: 1 or SPAN, and 0 if `a` has none that change along K
    column_span: int = 0

    SPAN = 128
    MOST_REGISTERS = 64  # for the product of one step, beside the sums

    @property
    def has_scales(self) -> bool:
        return bool(self.row_span or self.column_span)

    @property
    def T(self) -> Promotion:
        return Promotion(self.depth, self.column_span, self.row_span)


@dataclass(frozen=True)
class Load:
    """How an operand's tiles reach the tensor cores. Its kind fills this in, and the mainloops know no more of it."""

    dtype: DType  # in which the tensor cores get it
    major: Major
    kind: str = "dense"  # names its loader in `operands`
    transform: ProloguePlan | None = None
    by_threads: bool = False  # TMA cannot load it, so on Hopper a whole warpgroup copies it
    slices: int = 1  # that each element of a `b` comes in; they lie side by side in a tile, which is so much deeper
    deepest: int | None = None  # the most terms that a step can have
    registers: int = 56  # that Hopper's producer would like for it

    @property
    def source_dtype(self) -> DType:
        """In global and shared memory."""
        return self.transform.source_dtype if self.transform else self.dtype

    @property
    def making_cost(self) -> float:
        """Instructions for each element, if threads make it from what was loaded."""
        return self.transform.cost + 1 if self.transform else 0

    def tile(self, rows: int, columns: int) -> Tile:
        return Tile(rows, columns, self.source_dtype, self.major)

    def further_tiles(self, tiling: Tiling) -> dict[str, Tile]:
        """That a stage holds for an `a`, by name."""
        return {}


@dataclass(frozen=True)
class Im2colLoad(Load):
    rank: int = 2  # of an image
    widest_panel: int | None = None  # that is sure to lie within one tap, where TMA loads it

    PROLOGUE_TERMS = 32  # that pass through a prologue together, and so must lie in one tap


@dataclass(frozen=True)
class Batching:
    """How tiles are laid over the batch, and so how they are scheduled and stored. Its kind fills this in."""

    kind: str = "even"  # names its piece in `batches`
    is_static: bool = True  # the host knows the tiles, which start at multiples of their height
    staging_buffers: int = 2  # that a warp's writer can keep busy. With none, threads store from their registers
    has_even_columns: bool = True  # its tiles start at multiples of their width


@dataclass(frozen=True)
class Gemm:
    a: Load
    b: Load
    result_dtype: DType
    tiling: Tiling
    stages: int
    epilogue: EpiloguePlan | None = field(default=None, kw_only=True)
    promotion: Promotion | None = field(default=None, kw_only=True)
    batching: Batching = field(default=Batching(), kw_only=True)
    result_major: Major = field(default="row", kw_only=True)  # in which tiles are staged and stored, if they are staged

    ping_pong = False

    def __post_init__(self) -> None:
        tiling, promotion = self.tiling, self.promotion
        if self.b.transform and not self._can_rewrite_b:
            raise ValueError("a prologue on the kernel's `b` needs a narrow tile of 16 bits, with K contiguous")
        if promotion and promotion.depth % tiling.depth:
            raise ValueError(f"a tile's depth must divide {promotion.depth}, since the sums are promoted that often")
        if promotion and promotion.column_span > 1 and not self._can_span_columns:
            raise ValueError("with scales for blocks of columns, a tile's columns must be a power of two")

    def load(self, side: Side) -> Load:
        return self.a if side == "a" else self.b

    @property
    def dtype(self) -> DType:
        """That of `b` differs only if both have 8 bits, or if it comes in slices."""
        return self.a.dtype

    @property
    def sum_dtype(self) -> DType:
        return float32 if self.promotion else sum_dtype(self.dtype)

    @property
    def products(self) -> int:
        """That the tensor cores make for each term."""
        return 1

    @property
    def repairs(self) -> bool:
        """Its sums that are not finite, since its operands have less range than float32."""
        return self.dtype == tfloat32 or self.products > 1

    @property
    def parts(self) -> int:
        """Of a tile's columns, that are multiplied and promoted in turn."""
        return 1

    @property
    def promotes_late(self) -> bool:
        """Once the next step's stage has arrived."""
        return False

    @property
    def scale_warps(self) -> int:
        """That bring block scales with each stage."""
        return 0

    @property
    def part_columns(self) -> int:
        """Of one warp."""
        return self.tiling.columns // self.warps[1] // self.parts

    @property
    def _can_span_columns(self) -> bool:
        """With one scale for each part."""
        return Promotion.SPAN % max(self.part_columns, 1) == 0

    @property
    def _can_rewrite_b(self) -> bool:
        """In place, with the same chunk of some lines for each thread."""
        tile, at_once = self.b_tile, CHUNK * WARP * math.prod(self.warps)
        is_even = at_once % (tile.bytes // tile.lines) == 0 and tile.bytes % at_once == 0
        return is_even and tile.columns <= NARROW_TILE and (tile.dtype.bits, tile.major) == (16, "column")

    @property
    def block(self) -> BlockPlan:
        raise NotImplementedError

    @property
    def warps(self) -> tuple[int, int]:
        """Down and across a tile."""
        raise NotImplementedError

    @property
    def stored_dtypes(self) -> tuple[DType, ...]:
        return self.epilogue.stored_dtypes if self.epilogue else (self.result_dtype,)

    @property
    def stages_results(self) -> bool:
        """In shared memory, from where TMA or the warps store them."""
        return False

    @property
    def forks_results(self) -> bool:
        """A piece of each leaves as soon as it is made."""
        return False

    @property
    def takes_one_tile(self) -> bool:
        """In each block, because a cluster's blocks meet to normalize their rows."""
        return bool(self.epilogue and self.epilogue.normalizes == WholeSoftmax() and self.tiling.cluster_columns > 1)

    @property
    def cluster_splits(self) -> int:
        """The blocks of a cluster that share one tile's steps."""
        return 1

    @property
    def cluster(self) -> int:
        """Its blocks."""
        return self.tiling.cluster * self.cluster_splits

    @property
    def compiled(self) -> Gemm:
        """Less what its kernel learns at each launch."""
        return self

    @property
    def fewest_stages(self) -> int:
        return 1

    @property
    def result_columns(self) -> int:
        """Of a tile."""
        return self.tiling.columns // (self.epilogue.sums if self.epilogue else 1)

    @property
    def can_split(self) -> bool:
        """K, among blocks. The kernel that adds the parts needs a list of the tiles, and makes one sum at a time."""
        return self.batching.is_static and self.result_columns == self.tiling.columns

    @property
    def a_tile(self) -> Tile:
        return self.a.tile(self.tiling.rows, self.tiling.depth)

    @property
    def b_tile(self) -> Tile:
        return self.b.tile(self.tiling.depth * self.b.slices, self.tiling.columns)

    @property
    def stage_tiles(self) -> tuple[tuple[str, Tile], ...]:
        return ("a", self.a_tile), ("b", self.b_tile), *self.a.further_tiles(self.tiling).items()
