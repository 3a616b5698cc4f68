"""The plan of the Hopper GEMM in float64, which wgmma lacks: TMA fills the ring, and warps multiply by mma.sync.

It has no clusters, since a step is long enough for L2 to keep up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from nbkern.kernels.gemm.plan import SIDES, Load, Side
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan
from nbkern.plan.tiles import Tile, TmaAccess

_MOST_SUMS = 128 * 160


@dataclass(frozen=True)
class ComplexLoad(Load):
    """Of a complex matrix that stands for a real one. Its tiles hold the numbers as pairs along their lines."""

    spans: tuple[int, int] = (2, 2)  # the real matrix's rows and columns that one number stands for

    def stored(self, row: Any, column: Any) -> tuple[Any, Any]:
        """Where the pair that a real element comes from starts. It takes run-time values as well as numbers."""
        row, column = row // self.spans[0], column // self.spans[1]
        return (row, 2 * column) if self.major == "row" else (2 * row, column)

    def tile(self, rows: int, columns: int) -> Tile:
        return super().tile(*self.stored(rows, columns))


@dataclass(frozen=True)
class DoubleGemm(HopperGemm):
    """An SM has eight consumer warps, of one block or two. They store from their registers, which fills sectors."""

    vectorized: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        tiling = self.tiling
        if tiling.cluster > 1 or self.ping_pong:
            raise ValueError("in float64 there are no clusters and no ping-pong")
        if self._sums > _MOST_SUMS:
            raise ValueError("its sums need more registers than a block has")
        if tiling.depth % 16 or tiling.columns % 16 or not self._grids:
            raise ValueError(
                f"a tile's sizes must be multiples of 16, and so must the shares of its {self._consumer_warps} warps"
            )

    def access(self, side: Side, parts: int = 1) -> TmaAccess:
        return replace(super().access(side), tile=self.a_tile if side == "a" else self.b_tile)

    @property
    def parts_side(self) -> Side | None:
        """In a complex product, the operand whose lines give the result's real and imaginary parts in turn."""
        loads = zip(SIDES, (self.a, self.b), strict=True)
        return next((side for side, it in loads if isinstance(it, ComplexLoad) and it.spans == (2, 2)), None)

    @property
    def multiplied(self) -> tuple[int, int]:
        """The rows and columns of the sums. A complex product has one for each of its four products of parts."""
        return self.tiling.rows * (1 + (self.parts_side == "b")), self.tiling.columns * (1 + (self.parts_side == "a"))

    @property
    def _sums(self) -> int:
        return math.prod(self.multiplied)

    @property
    def _consumer_warps(self) -> int:
        most = 64 * (96 if self.parts_side else 64)
        return WARPGROUP * (1 if self.tiling.columns < 64 and self._sums <= most else 2)

    @property
    def _grids(self) -> list[tuple[int, int]]:
        rows, columns, warps = self.tiling.rows, self.tiling.columns, self._consumer_warps
        grids = ((down, warps // down) for down in (1, 2, 4, 8) if down <= warps and rows % (16 * down) == 0)
        return [(down, across) for down, across in grids if columns % (16 * across) == 0 or columns == 8 * across]

    @property
    def warps(self) -> tuple[int, int]:
        """Those that read least from shared memory."""
        rows, columns = self.multiplied
        return min(self._grids, key=lambda grid: rows / grid[0] + columns / grid[1])

    @property
    def sum_registers(self) -> int:
        return 2 * self._sums // (WARP * self._consumer_warps)

    @property
    def stages_results(self) -> bool:
        return False

    @property
    def block(self) -> BlockPlan:
        warps = self._consumer_warps
        roles = RolePlan("consumer", warps), RolePlan("producer", 1)
        if warps > WARPGROUP and self.sum_registers > 64:
            roles = RolePlan("consumer", warps, 208), RolePlan("producer", WARPGROUP, 88)
        ring = PipelinePlan("operands", self.stages, self.stage_tiles, warps)
        return BlockPlan(roles, (ring,), resident_blocks=2 * WARPGROUP // warps, overlaps_previous=True)
