"""The plan of the kernels that quantize.

They see `x` with its closest elements along a row. A thread holds a small tile of it, and a *team* of threads a *cell*:
one block of the quantization, or a part of a large one, or a few blocks that are one element thick.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbkern.plan.block import REGISTERS_PER_SM, WARP, BlockPlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, int32
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import Slab

VEC = 8  # neighbours that are loaded or stored at once, where the layouts allow
LANE_BITS = WARP.bit_length() - 1
_OTHER_REGISTERS, _REGISTERS_PER_SCALE = 28, 3
_MOST_RESIDENT_THREADS = 1024  # every card has room for these

STRIP = WARP  # long blocks, one element thick, that are held side by side; their values fill a sector of memory

# "whole" does it all, and so does "strip". Blocks that are larger than a cell take "measure" and then "round".
Stage = Literal["whole", "strip", "measure", "round"]


@dataclass(frozen=True)
class Side:
    """How the rows, or the columns, are dealt out to threads."""

    vec: int  # neighbours that a thread holds
    vectors: int  # of each thread; the team's members take them in turn
    member_bits: tuple[int, ...]  # those of a thread's index that give its place in its team
    team_bits: tuple[int, ...]  # and those that give the team's place
    is_thin: bool  # each line has its own scale
    blocks: int = 1  # of a cluster, over which a team reaches

    @property
    def pitch(self) -> int:
        """From one of a thread's vectors to the next."""
        return self.blocks * self.vec << len(self.member_bits)

    @property
    def cell(self) -> int:
        return self.pitch * self.vectors

    @property
    def teams(self) -> int:
        return 1 << len(self.team_bits)

    @property
    def scales(self) -> int:
        return self.vec if self.is_thin else 1


@dataclass(frozen=True)
class Quantize:
    source: StridedAccess
    target: DType
    down: Side
    across: Side
    transposes: bool  # it stores vectors down the columns
    in_pairs: bool  # 16-bit elements stay two to a register until they are divided
    stage: Stage

    @property
    def threads(self) -> int:
        return self.down.teams * self.across.teams << len(self.member_bits)

    @property
    def member_bits(self) -> tuple[int, ...]:
        return self.across.member_bits + self.down.member_bits

    @property
    def scales(self) -> int:
        """Of one thread."""
        return self.down.scales * self.across.scales

    @property
    def cluster(self) -> int:
        return self.down.blocks * self.across.blocks

    @property
    def block(self) -> BlockPlan:
        roles = (RolePlan("worker", self.threads // WARP),)
        if self.stage == "strip":  # one block must load while another waits for its cluster
            counts = ("warps' claims", self.threads // WARP), ("blocks' claims", self.cluster)
            slabs = tuple(ScratchPlan(name, Slab(count * STRIP, int32), 1) for name, count in counts)
            return BlockPlan(roles, (), slabs, self.cluster, resident_blocks=2, overlaps_previous=True)
        elements = self.down.vec * self.across.vec * self.across.vectors
        held = elements // 2 if self.in_pairs else elements * max(self.source.dtype.itemsize // 4, 1)
        registers = held + _OTHER_REGISTERS + _REGISTERS_PER_SCALE * (self.scales - 1)
        resident = max(min(REGISTERS_PER_SM // registers, _MOST_RESIDENT_THREADS) // self.threads, 1)
        warps_meet = self.stage != "round" and any(bit >= LANE_BITS for bit in self.member_bits)
        scratch = (ScratchPlan("claims", Slab(self.scales * self.threads, int32), 1),) if warps_meet else ()
        return BlockPlan(roles, (), scratch, resident_blocks=resident, overlaps_previous=True)


@dataclass(frozen=True)
class RaggedQuantize(Quantize):
    """It transposes, and the columns end within a vector, as those of any count of tokens may."""
