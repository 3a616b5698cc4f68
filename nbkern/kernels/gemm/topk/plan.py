"""The plans of top-k's kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.plan.block import WARP, BlockPlan, ScratchPlan
from nbkern.plan.dtypes import DType, int32
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.tiles import Slab

THREADS = 256  # of a block, in each of them
WARPS = THREADS // WARP
SMALL_TEAM = 8
TILE_ROWS = 64  # of the product that makes the chosen groups again


@dataclass(frozen=True)
class Select:
    dtype: DType  # of the sums
    function: FunctionPlan  # that makes a score of each
    team: int  # the threads of one row: SMALL_TEAM, a warp, or the block

    @property
    def lanes(self) -> int:
        """Of a team in one warp."""
        return min(self.team, WARP)

    @property
    def in_flight(self) -> int:
        """Sums that a thread asks for at a time."""
        return 8 if self.team > WARP else 4

    @property
    def block(self) -> BlockPlan:
        # Two of each, so that a round needs one barrier.
        slabs = {"ranks": Slab(WARPS, self.dtype.unsigned), "columns": Slab(WARPS, int32)}
        scratch = [ScratchPlan(name, slab, 2) for name, slab in slabs.items()]
        scratch += [ScratchPlan(f"listed {name}", Slab(THREADS + 1, slab.dtype), 1) for name, slab in slabs.items()]
        scratch.append(ScratchPlan("listed count", Slab(1, int32), 1))
        block = BlockPlan.uniform(THREADS, resident_blocks=4 if self.dtype.bits == 32 else 2)
        return replace(block, scratch=tuple(scratch)) if self.team > WARP else block


@dataclass(frozen=True)
class Enlist:
    """Puts each row on the lists of the groups that it chose."""


@dataclass(frozen=True)
class Deal:
    """Gives each list its place, and cuts it into tiles."""
