"""The plan of the Hopper GEMM: its roles, registers, pipelines and staging."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nbkern.kernels.gemm.plan import NARROW_TILE, Gemm, Load, Promotion, Side
from nbkern.kernels.gemm.plan.packed import PackedLoad
from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import Sharing, Slab, Tile, TmaAccess, store_piece

_MOST_REGISTERS = 232  # for each thread of two consumer warpgroups
_ALL_REGISTERS = 504  # of a thread from each of those, and one of the producer
_SPARE_REGISTERS = 40  # for addresses and counters, beside the sums
_HIDES_STORES = 8  # instructions of an epilogue for each element, which take as long as its store
_SHORT = 24  # instructions of an epilogue
_HALF_SHARED = 113 * 1024  # bytes for each of two blocks on an SM
_MOST_FUSED_REGISTERS = 128  # of sums, or of results, beside a user's function
_PIECE = 32  # of a thread's elements, at most
_MOST_BUFFERS = 3  # of a warp, for pieces that leave together
_WARP_ROWS = 16  # of a strip
_WIDEST_PART = 96  # registers for the product of a step that is promoted late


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
        if self.parts > 1 and (self.b_tile.panels > 1 or self.b.major != "column" or tiling.columns % 32):
            raise ValueError("so wide a tile is promoted in halves, each a multiple of 16 columns")
        if self.sum_registers + _SPARE_REGISTERS > _MOST_REGISTERS:
            most = _MOST_REGISTERS - _SPARE_REGISTERS
            raise ValueError(f"its sums take {self.sum_registers} registers a thread, and {most} is the most")
        holds_function = self.a.making_cost or (self.epilogue and not self._needs_few_registers)
        if holds_function and max(self.sum_registers, self._held_registers) > _MOST_FUSED_REGISTERS:
            raise ValueError(
                f"beside a function, its sums or results can take {_MOST_FUSED_REGISTERS} registers at most"
            )
        if self.a.transform and tiling.depth % 32:
            raise ValueError("with a prologue, a tile's depth must be a multiple of 32")
        if self.b.transform and self.ping_pong:
            raise ValueError("with a prologue on the kernel's `b`, there is no ping-pong")
        if self.takes_one_tile and (self.ping_pong or tiling.cluster_rows > 1):
            raise ValueError("a cluster that holds whole rows has no ping-pong, and its blocks lie side by side")

    def access(self, side: Side, parts: int = 1) -> TmaAccess:
        """How TMA loads an operand's tiles, or each of the `parts` that lie side by side in `b`'s."""
        tiling = self.tiling
        if side == "a":
            return self._by_rows(self.a_tile, Sharing(tiling.cluster_columns, stride=tiling.cluster_rows))
        tile = replace(self.b_tile, columns=tiling.columns // parts)
        return TmaAccess(tile, Sharing(tiling.cluster_rows), "columns" if self.batching.has_even_columns else None)

    def _by_rows(self, tile: Tile, sharing: Sharing) -> TmaAccess:
        """Rows beyond the edge can be left out only if tiles start at multiples of their height."""
        return TmaAccess(tile, sharing, "rows" if self.batching.is_static else None)

    @property
    def copying_warps(self) -> int:
        """Of the producer. With none, one thread starts every load."""
        return WARPGROUP if self.a.by_threads or self.b.by_threads else 0

    @property
    def parts(self) -> int:
        most = _WIDEST_PART if self.promotes_late else Promotion.MOST_REGISTERS
        return 2 if self.promotion and self.sum_registers > most else 1

    @property
    def promotes_late(self) -> bool:
        """Any scales then come with the stage, by the producer's idle warps.

        Only FP8's product can be scaled in its own registers. With no scales, only the widest tiles gain.
        """
        if not self.promotion or not self.dtype.is_fp8 or self.a.further_tiles(self.tiling):
            return False
        return not self.copying_warps if self.promotion.has_scales else self.sum_registers > _WIDEST_PART

    @property
    def scale_warps(self) -> int:
        """Of the producer, after its first. Each brings the scales of one warpgroup."""
        return self.warpgroups if self.promotes_late and self.promotion and self.promotion.has_scales else 0

    @property
    def column_scales(self) -> int:
        """That a thread needs in a step."""
        span, columns = self.promotion.column_span if self.promotion else 0, self.tiling.columns
        return columns // (4 if span == 1 else math.gcd(self.part_columns, span)) if span else 0

    @property
    def staged_scales(self) -> tuple[int, int, int]:
        """Of a warpgroup and a step: its rows' scales; and the number and length of the runs with its columns' ones.

        A run ends with a flag. There is one for each lane of a quad, if their scales differ.
        """
        assert self.promotion is not None
        rows = self.tiling.rows // self.warpgroups * bool(self.promotion.row_span)
        return rows, 4 if self.promotion.column_span == 1 else 1, round_up(self.column_scales + 1, 4)

    @property
    def _can_span_columns(self) -> bool:
        return self.promotes_late or super()._can_span_columns

    @property
    def stages_results(self) -> bool:
        is_wide, fewest = self.tiling.columns > NARROW_TILE, 8 if self.result_major == "row" else 16
        return (
            is_wide and self.batching.staging_buffers > 0 and all(fewest <= it.bits <= 32 for it in self.stored_dtypes)
        )

    def c(self, dtype: DType) -> TmaAccess | StridedAccess:
        if not self.stages_results:
            return StridedAccess(dtype)
        piece = store_piece(self.result_columns, dtype, self.result_major)
        by_warpgroup = self.result_major == "column" and isinstance(self.a, PackedLoad)
        return TmaAccess(replace(piece, rows=piece.rows * WARPGROUP) if by_warpgroup else piece)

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
        has_room &= not self.copying_warps  # its producer needs the registers more
        if self._streams_epilogue and (it := self.epilogue) and (it.cost >= _HIDES_STORES or it.streamed is not None):
            return False
        return has_room and not self.ping_pong and not self.takes_one_tile and len(self.stored_dtypes) == 1

    @property
    def _streams_epilogue(self) -> bool:
        """Unless it defers its stores, each piece of the result leaves as soon as it is made."""
        return bool(self.epilogue and self.epilogue.is_light and self.stages_results)

    @property
    def forks_results(self) -> bool:
        return bool(self.epilogue and self.epilogue.forks and self.stages_results)

    @property
    def _needs_few_registers(self) -> bool:
        """Its epilogue, which then fits beside any sums."""
        epilogue = self.epilogue
        return bool(self._streams_epilogue and epilogue and len(epilogue.arrays) <= 1 and epilogue.cost <= _SHORT)

    @property
    def _held_registers(self) -> int:
        per_element = sum(max(dtype.itemsize, 2) for dtype in self.stored_dtypes)
        if self.forks_results:
            return _PIECE * per_element // 4
        return self.sum_registers * per_element * self.result_columns // (4 * self.tiling.columns)

    @property
    def _working_registers(self) -> int:
        """Of the mainloop. A prologue holds a step's `a`, and more while it makes that."""
        if self.promotion:
            by_column = 3 * self.tiling.columns // 4 * (self.promotion.column_span == 1)  # scales in three states
            return _SPARE_REGISTERS + self.sum_registers // self.parts + by_column
        return _SPARE_REGISTERS + self.sum_registers * self.tiling.depth // self.tiling.columns * bool(
            self.a.making_cost
        )

    @property
    def block(self) -> BlockPlan:
        warps, consumers = WARPGROUP * self.warpgroups, 2 if self.ping_pong else 1
        multicast, copying = self.tiling.cluster > 1, self.copying_warps
        operands = PipelinePlan("operands", self.stages, self.stage_tiles, warps, multicast, copying_warps=copying)
        pipelines = [replace(operands, storing_warps=self.scale_warps)]
        if self.ping_pong:
            pipelines.append(PipelinePlan("turns", consumers, (), warps))
        if self.staged:
            pipelines.append(
                PipelinePlan("epilogue", consumers, tuple((n, it.tile) for n, it in self.staged.items()), warps)
            )
        roles, scratch = self._roles(warps * consumers), self._scratch(warps * consumers)
        if self.scale_warps:
            rows, runs, length = self.staged_scales
            scratch += (ScratchPlan("scales", Slab(self.scale_warps * (rows + runs * length), float32), self.stages),)
        alone = BlockPlan(roles, tuple(pipelines), scratch, self.tiling.cluster, overlaps_previous=True)
        if copying or roles[0].registers:
            return alone
        pair = replace(alone, resident_blocks=2)
        if self.tiling.columns <= NARROW_TILE and warps * consumers == WARPGROUP:
            return pair
        return pair if alone.shared_bytes <= _HALF_SHARED and self._registers <= pair.entry_registers else alone

    @property
    def _registers(self) -> int:
        """That a consumer's thread needs."""
        return self.sum_registers + self._held_registers * self.defers_stores + self._working_registers

    def _roles(self, warps: int) -> tuple[RolePlan, ...]:
        holds_many_scales = self.promotion and self.promotion.column_span == 1 and self.tiling.columns > NARROW_TILE
        holds_many_scales = holds_many_scales and not self.scale_warps
        if warps == WARPGROUP or (self.sum_registers <= 32 and not holds_many_scales):
            return RolePlan("consumer", warps), RolePlan("producer", self.copying_warps or 1 + self.scale_warps)
        # The producer gets what the consumers can spare: it spills with 24, and with 40 if it has many boxes.
        wishes = () if holds_many_scales else (max(self.a.registers, self.b.registers), Load.registers)
        producer = next(
            (it for it in wishes if 2 * self._registers + it <= _ALL_REGISTERS), _ALL_REGISTERS - 2 * _MOST_REGISTERS
        )
        return RolePlan("consumer", warps, (_ALL_REGISTERS - producer) // 2), RolePlan("producer", WARPGROUP, producer)

    def _scratch(self, warps: int) -> tuple[ScratchPlan, ...]:
        # A held tile's pieces leave a step apart.
        buffers = 1 if (self.staged or self.scale_warps) and self.defers_stores else self.batching.staging_buffers
        buffers = max(buffers, min(len(self.stored_dtypes), _MOST_BUFFERS) * self.forks_results)
        accesses = {self.staging_name(dtype): self.c(dtype) for dtype in self.stored_dtypes}
        scratch = [
            ScratchPlan(name, it.tile, buffers * warps * _WARP_ROWS // it.tile.rows)
            for name, it in accesses.items()
            if isinstance(it, TmaAccess)
        ]
        if self.takes_one_tile:
            scratch.append(ScratchPlan("totals", Slab(2 * self.tiling.rows, float32), self.tiling.cluster))
        return tuple(scratch)
