"""The plans of the GEMM kernels: all that follows from their dtypes, layouts, tile and stages."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, float32, float64, int32, int64
from nbkern.plan.fusion import EpiloguePlan, ProloguePlan, Reduction
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import BATCH_AXES, CHUNK, Major, Sharing, Slab, Tile, TmaAccess

_MOST_REGISTERS = 232  # for each thread of two consumer warpgroups
_SPARE_REGISTERS = 40  # for addresses and counters, beside the sums
_MOST_FUSED_REGISTERS = 128  # of sums, or of results, beside a user's function
NARROW_TILE = 32  # columns; such a tile is written straight from registers, in any layout


def sum_dtype(dtype: DType) -> DType:
    """What sums of products of `dtype` are kept in. Integers wrap alike whatever their sign."""
    wide, narrow = (float64, float32) if dtype.kind == "float" else (int64, int32)
    return wide if dtype.bits == 64 else narrow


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
        return Tile(self.tiling.depth, self.tiling.columns, self.dtype, self.b_major)


@dataclass(frozen=True)
class HopperGemm(Gemm):
    ping_pong: bool = False  # two warpgroups take whole tiles in turn, instead of halves of the same

    def __post_init__(self) -> None:
        tiling = self.tiling
        if tiling.rows % 64 or tiling.columns % 16 or tiling.columns > 256 or tiling.depth % 16:
            raise ValueError("a tile's rows must be a multiple of 64, its columns (up to 256) and its depth of 16")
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
        return TmaAccess(self.a_tile, Sharing(self.tiling.cluster_columns, stride=self.tiling.cluster_rows), "rows")

    @property
    def b(self) -> TmaAccess:
        """In a dual product, that of each half."""
        return TmaAccess(
            replace(self.b_tile, columns=self.result_columns), Sharing(self.tiling.cluster_rows), "columns"
        )

    @property
    def stores_by_tma(self) -> bool:
        return self.tiling.columns > NARROW_TILE

    def c(self, dtype: DType) -> TmaAccess | StridedAccess:
        if not self.stores_by_tma:
            return StridedAccess(dtype)
        piece_columns = math.gcd(self.result_columns, 128 // dtype.itemsize)
        return TmaAccess(Tile(16, piece_columns, dtype))  # what a warp writes at a time

    @property
    def staged(self) -> dict[str, TmaAccess]:
        """The epilogue's operands that TMA loads, by the name of their tile."""
        dtypes, tiling = self.epilogue.staged if self.epilogue else {}, self.tiling
        return {name: TmaAccess(Tile(tiling.rows, tiling.columns, it), unsummed="rows") for name, it in dtypes.items()}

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
        return has_room and not self.ping_pong and not self.takes_one_tile and len(self.stored_dtypes) == 1

    @property
    def _held_registers(self) -> int:
        per_element = sum(dtype.itemsize for dtype in self.stored_dtypes)
        return self.sum_registers * per_element * self.result_columns // (4 * self.tiling.columns)

    @property
    def _working_registers(self) -> int:
        """Of the main loop. A prologue holds a step's `a`, and more while it makes that."""
        return _SPARE_REGISTERS + (
            self.sum_registers * self.tiling.depth // self.tiling.columns if self.prologue else 0
        )

    @property
    def block(self) -> BlockPlan:
        team, teams = WARPGROUP * self.warpgroups, 2 if self.ping_pong else 1
        resident = 2 if self.tiling.columns <= NARROW_TILE and team * teams == WARPGROUP else 1
        tiles = ("a", self.a_tile), ("b", self.b_tile)
        pipelines = [PipelinePlan("operands", self.stages, tiles, team, multicast=self.tiling.cluster > 1)]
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
            return RolePlan("consumer", warps), RolePlan("producer", 1)
        # The producer gets what the consumers can spare: it spills with 24, and with 40 if it has many boxes.
        needed = self.sum_registers + self._held_registers * self.defers_stores + self._working_registers
        consumer, producer = (224, 56) if needed <= 224 else (_MOST_REGISTERS, 40)
        return RolePlan("consumer", warps, consumer), RolePlan("producer", WARPGROUP, producer)

    def _scratch(self, warps: int) -> tuple[ScratchPlan, ...]:
        buffers = 1 if self.staged and self.defers_stores else 2  # a held tile's pieces leave a step apart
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
        """Down and across the tile: four, or as many as keep each thread's sums within 128 registers."""
        rows, columns, down, across = self.tiling.rows, self.tiling.columns, 1, 1
        while down * across < 4 or rows * columns * sum_dtype(self.dtype).itemsize > 4 * 128 * WARP:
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
        return self.tiling.rows * self.tiling.columns * sum_dtype(self.dtype).itemsize // (4 * self.SIDE**2)

    @property
    def static_shared_bytes(self) -> int:
        width = self.tiling.rows + self.tiling.columns + 2 * self.RUN
        return self.stages * self.tiling.depth * width * sum_dtype(self.dtype).itemsize

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(self.SIDE**2, 2 if self.sum_registers <= 32 else 1)


@dataclass(frozen=True)
class Dots:
    """Each element of the result as a dot product of its own. With no `b`, the sum of a row of `a`."""

    dtype: DType
    result_dtype: DType
    has_b: bool = True

    THREADS = 256
    IN_FLIGHT = 8  # terms that a thread asks for at a time
    AXES = 1 + BATCH_AXES + 2  # of the result: the parts of a split K, the batch, rows and columns

    def access(self, dtype: DType) -> StridedAccess:
        return StridedAccess(dtype, batch_axes=self.AXES - 2)


def _is_power_of_two(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0


@dataclass(frozen=True)
class Combine:
    """Adds up the partial sums of the tiles whose steps were shared out."""

    dtype: DType
    result_dtype: DType
    by_runs: bool
    epilogue: EpiloguePlan | None = None

    THREADS = 128
    RUN = 4  # elements a thread
    IN_FLIGHT = 8  # partial sums that a thread asks for at a time


@dataclass(frozen=True)
class Apply:
    """Runs an epilogue on elements that lie in memory."""

    source_dtype: DType
    dtype: DType  # of the arithmetic
    by_runs: bool  # the source and the results
    epilogue: EpiloguePlan

    TILING = Tiling(64, 64, 1)
    RUN = 2
    warps = (4, 1)


@dataclass(frozen=True)
class Reduce:
    """Merges groups of the parts of reductions that go along the same axis."""

    reductions: tuple[Reduction, ...]
    dtype: DType
    is_last: bool  # there is one group, so it gives the results

    THREADS = 64
    GROUP = 64
    IN_FLIGHT = 16  # fields that a thread asks for at a time
