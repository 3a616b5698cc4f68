"""The block plan: from roles, pipelines and scratch to offsets, counts and the size of a launch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

from nbkern.plan.arithmetic import round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import uint64
from nbkern.plan.names import BarrierName, MbarrierName, Names, RegionName, RoleName
from nbkern.plan.tiles import Slab, Tile

WARP = 32
WARPGROUP = 4  # warps
MBARRIER_BYTES = 8
REGISTERS_PER_SM = 65536
MAX_THREADS = 1024
MAX_CLUSTER = 8
ANY_CLUSTER = -1  # for a kernel whose launch says how many blocks a cluster has
MOST_REDUCED = 4  # numbers in one of a block's reductions
REDUCER_SLAB = Slab(MOST_REDUCED * WARP, uint64)  # a slot for each number and warp


@dataclass(frozen=True)
class RolePlan:
    """Warps that run the same branch of a kernel. With `registers`, they trade registers with the other roles."""

    name: str
    warps: int
    registers: int | None = None


@dataclass(frozen=True)
class PipelinePlan:
    """A ring of stages, each holding the same tiles."""

    name: str
    stages: int
    tiles: tuple[tuple[str, Tile | Slab], ...]
    consumer_warps: int  # of one block, that read and release each stage
    multicast: bool = False  # the cluster's blocks fill each other's stages
    copies: Literal["tma", "cp.async"] = "tma"  # cp.async: the whole block copies, and waits without mbarriers
    copying_warps: int = 0  # that fill a TMA ring together, some tiles by cp.async; the first is a multiple of this
    storing_warps: int = 0  # further ones that acquire each stage of a TMA ring, store into it and publish it

    @property
    def tile_offsets(self) -> dict[str, int]:
        offsets, end = {}, 0
        for name, tile in self.tiles:
            offsets[name] = round_up(end, tile.alignment)
            end = offsets[name] + tile.bytes
        return offsets

    @property
    def alignment(self) -> int:
        return max((tile.alignment for _, tile in self.tiles), default=1)

    @property
    def stage_bytes(self) -> int:
        end = max((self.tile_offsets[name] + tile.bytes for name, tile in self.tiles), default=0)
        return round_up(end, self.alignment)


@dataclass(frozen=True)
class ScratchPlan:
    """Tiles outside any pipeline."""

    name: str
    tile: Any  # a Tile or a Slab
    count: int


@dataclass(frozen=True)
class SharedLayout:
    data: dict[str, int]  # offsets, by the name of a pipeline or of scratch
    barriers: dict[str, int]  # a pipeline's `full` barriers, followed by its `empty` ones
    end: int


@dataclass(frozen=True)
class BlockPlan:
    roles: tuple[RolePlan, ...]
    pipelines: tuple[PipelinePlan, ...] = ()
    scratch: tuple[ScratchPlan, ...] = ()
    cluster: int = 1
    resident_blocks: int = 1  # on an SM at the least; it sets each thread's register budget
    overlaps_previous: bool = False  # the kernel calls Block.enter, which waits for the stream's previous kernel

    def __post_init__(self) -> None:
        if not 0 < self.threads <= MAX_THREADS:
            raise ValueError(f"a block has 1 to {MAX_THREADS} threads, not {self.threads}")
        if not (0 < self.cluster <= MAX_CLUSTER or self.cluster == ANY_CLUSTER):
            raise ValueError(f"a cluster has 1 to {MAX_CLUSTER} blocks, not {self.cluster}")
        names = [part.name for part in self.pipelines] + [part.name for part in self.scratch]
        if len(set(names)) < len(names):
            raise ValueError(f"pipelines and scratch need different names, not {names}")
        for pipeline in self.pipelines:
            if pipeline.stages < 1:
                raise ValueError(f"pipeline {pipeline.name!r} needs a stage or more, not {pipeline.stages}")
        if any(role.registers for role in self.roles):
            if any(role.registers is None or role.registers % 8 or role.warps % WARPGROUP for role in self.roles):
                raise ValueError("to trade registers, every role must be whole warpgroups and ask for a multiple of 8")
            asked = sum(role.warps * WARP * (role.registers or 0) for role in self.roles)
            if asked > self.entry_registers * self.threads:
                raise ValueError(f"the roles ask for {asked} registers of {self.entry_registers * self.threads}")

    @classmethod
    def uniform(cls, threads: int, resident_blocks: int, pipelines: tuple[PipelinePlan, ...] = ()) -> BlockPlan:
        """A block whose threads all do the same."""
        roles = (RolePlan("worker", threads // WARP),)
        return cls(roles, pipelines, resident_blocks=resident_blocks, overlaps_previous=True)

    @property
    def threads(self) -> int:
        return WARP * sum(role.warps for role in self.roles)

    @property
    def entry_registers(self) -> int:
        """What each thread may start with. An SM's warps and registers are dealt out to four schedulers."""
        warps = round_up(self.threads // WARP * self.resident_blocks, 4)
        return min(255, REGISTERS_PER_SM // (warps * WARP) // 8 * 8)

    def resident_on(self, card: Card) -> int:
        """How many share an SM: `resident_blocks`, or as many as the card's shared memory allows."""
        counts = range(self.resident_blocks, 1, -1)
        return next((count for count in counts if self.shared_bytes <= card.shared_for_each_of(count)), 1)

    def barrier_of(self, role: str) -> int:
        """Number 0 is the whole block's."""
        return 1 + [it.name for it in self.roles].index(role)

    def first_warp(self, role: str) -> int:
        return sum(earlier.warps for earlier in self.roles[: [r.name for r in self.roles].index(role)])

    @functools.cached_property
    def shared(self) -> SharedLayout:
        data, barriers, end = {}, {}, 0
        parts = [(p.name, p.alignment, p.stages * p.stage_bytes) for p in self.pipelines]
        for name, alignment, size in parts + [(s.name, s.tile.alignment, s.count * s.tile.bytes) for s in self.scratch]:
            data[name] = round_up(end, alignment)
            end = data[name] + size
        for pipeline in (p for p in self.pipelines if p.copies == "tma"):
            barriers[pipeline.name] = end
            end += 2 * pipeline.stages * MBARRIER_BYTES
        return SharedLayout(data, barriers, end)

    @property
    def shared_bytes(self) -> int:
        return self.shared.end

    @property
    def names(self) -> Names:
        roles = [RoleName(role.name, WARP * self.first_warp(role.name), WARP * role.warps) for role in self.roles]
        regions = [RegionName(s.name, self.shared.data[s.name], s.count * s.tile.bytes) for s in self.scratch]
        mbarriers = []
        for ring in self.pipelines:
            for stage in range(ring.stages):
                start = self.shared.data[ring.name] + stage * ring.stage_bytes
                for name, tile in ring.tiles:
                    regions.append(RegionName(name, start + ring.tile_offsets[name], tile.bytes, ring.name, stage))
                if ring.name in self.shared.barriers:
                    full = self.shared.barriers[ring.name] + stage * MBARRIER_BYTES
                    mbarriers.append(MbarrierName(full, ring.name, stage, "full"))
                    mbarriers.append(MbarrierName(full + ring.stages * MBARRIER_BYTES, ring.name, stage, "empty"))
        barriers = [BarrierName(self.barrier_of(role.name), role.name) for role in self.roles]
        return Names(tuple(roles), tuple(regions), tuple(mbarriers), tuple(barriers))
