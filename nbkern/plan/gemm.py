"""The plans of the GEMM kernels: all that follows from their dtypes, layouts, tile and stages."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, float32, sum_dtype
from nbkern.plan.fusion import EpiloguePlan, ProloguePlan
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import CHUNK, Major, Sharing, Slab, Tile, TmaAccess

_MOST_REGISTERS = 232  # for each thread of two consumer warpgroups
_SPARE_REGISTERS = 40  # for addresses and counters, beside the sums
_MOST_FUSED_REGISTERS = 128  # of sums, or of results, beside a user's function
NARROW_TILE = 32  # columns; such a tile is written straight from registers, in any layout


@dataclass(frozen=True)
class Promotion:
    """Each step's product is made on its own, and added into float32 sums times the scales of its block."""

    depth: int = 128  # terms that share a scale; a step is no deeper
    row_span: int = 0  # rows that share one: 1 or SPAN, and 0 if `a` has none that change along K
    column_span: int = 0

    SPAN = 128
    MOST_REGISTERS = 64  # for the product of one step, beside the sums

    @property
    def T(self) -> Promotion:
        return Promotion(self.depth, self.column_span, self.row_span)


@dataclass(frozen=True)
class Gemm:
    dtype: DType
    result_dtype: DType
    a_major: Major
    b_major: Major
    tiling: Tiling
    stages: int
    prologue: ProloguePlan | None = field(default=None, kw_only=True)
    epilogue: EpiloguePlan | None = field(default=None, kw_only=True)
    b_dtype: DType | None = field(default=None, kw_only=True)  # if it is another 8-bit type than `a`'s
    promotion: Promotion | None = field(default=None, kw_only=True)
    is_grouped: bool = field(default=False, kw_only=True)
    gathers: bool = field(default=False, kw_only=True)  # the rows of `a`

    def __post_init__(self) -> None:
        tiling, promotion = self.tiling, self.promotion
        if promotion and promotion.depth % tiling.depth:
            raise ValueError(f"a tile's depth must divide {promotion.depth}, since the sums are promoted that often")
        if promotion and promotion.column_span > 1 and promotion.column_span % max(self._part_columns, 1):
            raise ValueError("with scales for blocks of columns, a tile's columns must be a power of two")

    @property
    def sum_dtype(self) -> DType:
        return float32 if self.promotion else sum_dtype(self.dtype)

    @property
    def parts(self) -> int:
        """Of a tile's columns, that are multiplied and promoted in turn."""
        return 1

    @property
    def _part_columns(self) -> int:
        """Of one warp."""
        return self.tiling.columns // self.warps[1] // self.parts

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
    def is_dual(self) -> bool:
        return self.epilogue is not None and self.epilogue.is_dual

    @property
    def takes_one_tile(self) -> bool:
        """In each block, because a cluster's blocks meet to normalize their rows."""
        return self.epilogue is not None and self.epilogue.normalizes and self.tiling.cluster_columns > 1

    @property
    def result_columns(self) -> int:
        """Of a tile."""
        return self.tiling.columns // (2 if self.is_dual else 1)

    def resident_blocks(self, card: Card) -> int:
        """How many share an SM."""
        block = self.block
        return next(
            n for n in range(block.resident_blocks, 0, -1) if n == 1 or block.shared_bytes <= card.shared_for_each_of(n)
        )

    @property
    def a_tile(self) -> Tile:
        return Tile(
            self.tiling.rows,
            self.tiling.depth,
            self.prologue.source_dtype if self.prologue else self.dtype,
            self.a_major,
        )

    @property
    def b_tile(self) -> Tile:
        return Tile(self.tiling.depth, self.tiling.columns, self.b_dtype or self.dtype, self.b_major)


@dataclass(frozen=True)
class HopperGemm(Gemm):
    ping_pong: bool = False  # two warpgroups take whole tiles in turn, instead of halves of the same

    def __post_init__(self) -> None:
        tiling = self.tiling
        if tiling.rows % 64 or tiling.columns % 16 or tiling.columns > 256 or tiling.depth % 16:
            raise ValueError("a tile's rows must be a multiple of 64, its columns (up to 256) and its depth of 16")
        super().__post_init__()
        if self.promotion and self.sum_registers + self._working_registers > _MOST_REGISTERS:
            raise ValueError("its sums, a step's product and the scales need more registers than a thread has")
        if self.parts > 1 and (self.b_tile.panels > 1 or self.b_major != "column" or tiling.columns % 32):
            raise ValueError("so wide a tile is promoted in halves, each a multiple of 16 columns")
        if self.gathers and (self.a_tile.bytes < CHUNK * WARP * WARPGROUP or not _is_power_of_two(tiling.depth)):
            raise ValueError("to gather rows, a tile's depth must be a power of two")
        if self.sum_registers + _SPARE_REGISTERS > _MOST_REGISTERS:
            most = _MOST_REGISTERS - _SPARE_REGISTERS
            raise ValueError(f"its sums take {self.sum_registers} registers a thread, and {most} is the most")
        if (self.prologue or self.epilogue) and max(self.sum_registers, self._held_registers) > _MOST_FUSED_REGISTERS:
            raise ValueError(
                f"beside a function, its sums or results can take {_MOST_FUSED_REGISTERS} registers at most"
            )
        if self.prologue and tiling.depth % 32:
            raise ValueError("with a prologue, a tile's depth must be a multiple of 32")
        if self.is_dual and (self.b_tile.panels > 1 or tiling.columns % 64):
            raise ValueError("a dual product's tile must be 128 bytes deep, and a multiple of 64 columns wide")
        if self.takes_one_tile and (self.ping_pong or tiling.cluster_rows > 1):
            raise ValueError("a cluster that holds whole rows has no ping-pong, and its blocks lie side by side")

    @property
    def a(self) -> TmaAccess:
        return self._by_rows(self.a_tile, Sharing(self.tiling.cluster_columns, stride=self.tiling.cluster_rows))

    def _by_rows(self, tile: Tile, sharing: Sharing) -> TmaAccess:
        """Rows beyond the edge can be left out only if tiles start at multiples of their height."""
        return TmaAccess(tile, sharing, None if self.is_grouped else "rows")

    @property
    def b(self) -> TmaAccess:
        """In a dual product, that of each half."""
        return TmaAccess(
            replace(self.b_tile, columns=self.result_columns), Sharing(self.tiling.cluster_rows), "columns"
        )

    @property
    def parts(self) -> int:
        return 2 if self.promotion and self.sum_registers > Promotion.MOST_REGISTERS else 1

    @property
    def stages_results(self) -> bool:
        """In shared memory, from where TMA stores them, or with groups the warps do."""
        return self.tiling.columns > NARROW_TILE and all(dtype.bits <= 32 for dtype in self.stored_dtypes)

    def c(self, dtype: DType) -> TmaAccess | StridedAccess:
        if not self.stages_results:
            return StridedAccess(dtype)
        piece_columns = math.gcd(self.result_columns, 128 // dtype.itemsize)
        return TmaAccess(Tile(16, piece_columns, dtype))  # what a warp writes at a time

    @property
    def staged(self) -> dict[str, TmaAccess]:
        """The epilogue's operands that TMA loads, by the name of their tile."""
        dtypes, tiling = self.epilogue.staged if self.epilogue else {}, self.tiling
        return {name: self._by_rows(Tile(tiling.rows, tiling.columns, it), Sharing()) for name, it in dtypes.items()}

    def staging_name(self, dtype: DType) -> str:
        return "result" if dtype == self.stored_dtypes[0] else f"{dtype} result"

    @property
    def warps(self) -> tuple[int, int]:
        return WARPGROUP * self.warpgroups, 1

    @property
    def warpgroups(self) -> int:
        """That work on one tile."""
        return 2 if self.tiling.rows % 128 == 0 and not self.ping_pong else 1

    @property
    def sum_registers(self) -> int:
        return self.tiling.rows * self.tiling.columns // (WARP * WARPGROUP * self.warpgroups)

    @property
    def defers_stores(self) -> bool:
        has_room = self.sum_registers + self._held_registers + self._working_registers <= _MOST_REGISTERS
        has_room &= not self.gathers  # its producer needs the registers more
        return has_room and not self.ping_pong and not self.takes_one_tile and len(self.stored_dtypes) == 1

    @property
    def _held_registers(self) -> int:
        per_element = sum(max(dtype.itemsize, 2) for dtype in self.stored_dtypes)
        return self.sum_registers * per_element * self.result_columns // (4 * self.tiling.columns)

    @property
    def _working_registers(self) -> int:
        """Of the main loop. A prologue holds a step's `a`, and more while it makes that."""
        if self.promotion:
            by_column = 3 * self.tiling.columns // 4 * (self.promotion.column_span == 1)  # scales in three states
            return _SPARE_REGISTERS + self.sum_registers // self.parts + by_column
        return _SPARE_REGISTERS + self.sum_registers * self.tiling.depth // self.tiling.columns * bool(self.prologue)

    @property
    def block(self) -> BlockPlan:
        team, teams = WARPGROUP * self.warpgroups, 2 if self.ping_pong else 1
        resident = 2 if self.tiling.columns <= NARROW_TILE and team * teams == WARPGROUP and not self.gathers else 1
        tiles = ("a", self.a_tile), ("b", self.b_tile)
        multicast, copying = self.tiling.cluster > 1, WARPGROUP * self.gathers
        pipelines = [PipelinePlan("operands", self.stages, tiles, team, multicast, copying_warps=copying)]
        if self.ping_pong:
            pipelines.append(PipelinePlan("turns", teams, (), team))
        if self.staged:
            pipelines.append(
                PipelinePlan("epilogue", teams, tuple((n, it.tile) for n, it in self.staged.items()), team)
            )
        roles, scratch = self._roles(team * teams), self._scratch(team * teams)
        return BlockPlan(roles, tuple(pipelines), scratch, self.tiling.cluster, resident, overlaps_previous=True)

    def _roles(self, warps: int) -> tuple[RolePlan, ...]:
        if warps == WARPGROUP or self.sum_registers <= 32:
            return RolePlan("consumer", warps), RolePlan("producer", WARPGROUP if self.gathers else 1)
        # The producer gets what the consumers can spare: it spills with 24, and with 40 if it has many boxes.
        needed = self.sum_registers + self._held_registers * self.defers_stores + self._working_registers
        consumer, producer = (224, 56) if needed <= 224 else (_MOST_REGISTERS, 40)
        return RolePlan("consumer", warps, consumer), RolePlan("producer", WARPGROUP, producer)

    def _scratch(self, warps: int) -> tuple[ScratchPlan, ...]:
        # A held tile's pieces leave a step apart, and a group's at once.
        buffers = 1 if (self.staged and self.defers_stores) or self.is_grouped else 2
        accesses = {self.staging_name(dtype): self.c(dtype) for dtype in self.stored_dtypes}
        scratch = [
            ScratchPlan(name, it.tile, buffers * warps) for name, it in accesses.items() if isinstance(it, TmaAccess)
        ]
        if self.takes_one_tile:
            scratch.append(ScratchPlan("totals", Slab(2 * self.tiling.rows, float32), self.tiling.cluster))
        return tuple(scratch)


@dataclass(frozen=True)
class AmpereGemm(Gemm):
    by_runs: bool = True

    RUN = 2  # of the result

    def __post_init__(self) -> None:
        tiling = self.tiling
        if not all(_is_power_of_two(size) for size in (tiling.rows, tiling.columns, tiling.depth)):
            raise ValueError("a tile's rows, columns and depth must be powers of two")
        super().__post_init__()
        down, across = self.warps
        if tiling.rows < 16 * down or tiling.columns < 16 * across or tiling.depth * self.dtype.itemsize < 64:
            raise ValueError("a tile needs 16 rows and columns for each warp, and 64 bytes of depth")
        if self.is_dual and tiling.columns < 32 * across:
            raise ValueError("a dual product needs 32 columns for each warp")
        if down * across > 8:
            raise ValueError("its sums need more registers than a block has")
        for tile in (self.a_tile, self.b_tile):
            if not tile.bytes // tile.lines <= CHUNK * WARP * down * across <= tile.bytes:
                raise ValueError(f"its {WARP * down * across} threads cannot copy whole lines of {tile} together")

    @property
    def warps(self) -> tuple[int, int]:
        """Down and across the tile: four, or as many as keep each thread's sums within its registers."""
        most = Promotion.MOST_REGISTERS if self.promotion else 128
        rows, columns, down, across = self.tiling.rows, self.tiling.columns, 1, 1
        while down * across < 4 or rows * columns * self.sum_dtype.itemsize > 4 * most * WARP:
            if rows >= columns:
                rows, down = rows // 2, down * 2
            else:
                columns, across = columns // 2, across * 2
        return down, across

    @property
    def block(self) -> BlockPlan:
        warps = math.prod(self.warps)
        ring = PipelinePlan("operands", self.stages, (("a", self.a_tile), ("b", self.b_tile)), warps, copies="cp.async")
        return BlockPlan.uniform(WARP * warps, 8 // warps, (ring,))


@dataclass(frozen=True)
class PortableGemm(Gemm):
    by_runs: bool = True  # all three arrays; otherwise any strides will do

    RUN = 4
    SIDE = 16  # a block is a square of threads
    warps = (4, 2)

    def __post_init__(self) -> None:
        tiling, band = self.tiling, self.SIDE * self.RUN
        if tiling.rows % band or tiling.columns % band or not _is_power_of_two(tiling.depth) or tiling.depth < self.RUN:
            raise ValueError(
                f"a tile's rows and columns must be multiples of {band}, and its depth a power of two from 4"
            )
        if self.stages != 2:
            raise ValueError("this path always has 2 stages")
        if self.sum_registers > 128 or self.static_shared_bytes > 48 * 1024:
            raise ValueError("the tile needs more than 128 registers of sums a thread, or 48 KB of shared memory")

    @property
    def sum_registers(self) -> int:
        return self.tiling.rows * self.tiling.columns * self.sum_dtype.itemsize // (4 * self.SIDE**2)

    @property
    def static_shared_bytes(self) -> int:
        width = self.tiling.rows + self.tiling.columns + 2 * self.RUN
        return self.stages * self.tiling.depth * width * self.sum_dtype.itemsize

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(self.SIDE**2, 2 if self.sum_registers <= 32 else 1)


def _is_power_of_two(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0
