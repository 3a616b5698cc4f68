"""A block plan, seen from inside the kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.compiler import Scalar, Value, bind, capability, when
from nbkern.plan.block import WARP, BlockPlan, RolePlan
from nbkern.tile.group_pipeline import GroupPipeline
from nbkern.tile.pipeline import Pipeline
from nbkern.tile.ring import JoinedSource
from nbkern.tile.shared import Scratch
from nbkern.tile.threads import cluster_blocks, elect_one, sync_block, thread_index, warp_index
from nbkern.tile.tma import GlobalTiles

_cluster, _fence, _grid, _registers = bind("cluster"), bind("fence"), bind("grid"), bind("setmaxnreg")
_thread = bind("thread")


@dataclass(frozen=True)
class Role:
    plan: RolePlan
    first_warp: int
    entry_registers: int
    _barrier: int

    @property
    def is_mine(self) -> Value:
        warp = warp_index()
        return (warp >= self.first_warp) & (warp < self.first_warp + self.plan.warps)

    @property
    def is_first_warp(self) -> Value:
        return warp_index() == self.first_warp

    @property
    def is_leader(self) -> Value:
        """True in one thread of the role."""
        return elect_one() & self.is_first_warp

    def sync(self) -> None:
        """All threads of the role meet."""
        _thread.sync_warps(barrier=self._barrier, threads=WARP * self.plan.warps)

    def enter(self) -> None:
        """Take the role's registers. It comes first in the role's branch of one if/else, or ptxas ignores it."""
        if self.plan.registers is not None:
            trade = _registers.grow if self.plan.registers > self.entry_registers else _registers.shrink
            trade(count=self.plan.registers)


@dataclass(frozen=True)
class PlannedBlock:
    plan: BlockPlan

    def role(self, name: str) -> Role:
        (role,) = (role for role in self.plan.roles if role.name == name)
        return Role(role, self.plan.first_warp(name), self.plan.entry_registers, self.plan.barrier_of(name))

    def pipeline(self, name: str) -> Any:
        """A `Pipeline` or a `GroupPipeline`, as the plan says."""
        (ring,) = (ring for ring in self.plan.pipelines if ring.name == name)
        if ring.copies == "cp.async":
            return GroupPipeline(ring, self.plan.shared.data[name], self.plan.threads)
        return Pipeline(ring, self.plan.shared.data[name], self.plan.shared.barriers[name], self.plan.cluster)

    def scratch(self, name: str) -> Scratch:
        (scratch,) = (scratch for scratch in self.plan.scratch if scratch.name == name)
        return Scratch(scratch, self.plan.shared.data[name])

    def enter(self, *arrays: object, reads_at_once: Scalar = True) -> None:
        """A kernel's first statement, for all its threads. It fetches the arrays' tensor maps ahead of their use.

        Unless it `reads_at_once`, the kernel calls `wait_for_previous` itself before it touches global memory.
        """
        if self.plan.shared.barriers:
            with when(thread_index() == 0):
                _prefetch_maps(arrays)
                for name in self.plan.shared.barriers:
                    self.pipeline(name).initialise()
                _fence.barriers_initialised()
            blocks = cluster_blocks(self.plan.cluster)
            with when(blocks > 1):
                _cluster.arrive()
                _cluster.wait()
            with when(blocks == 1):
                sync_block()
        with when(reads_at_once):
            self.wait_for_previous()

    def wait_for_previous(self) -> None:
        """For the stream's previous kernel. A second call costs nothing."""
        if self.plan.overlaps_previous and capability() >= (9, 0):
            _grid.wait_for_previous()
            _grid.admit_next()

    def admit_next(self) -> None:
        """For a kernel that needs nothing of the previous one. It must still wait for that before it ends."""
        if self.plan.overlaps_previous and capability() >= (9, 0):
            _grid.admit_next()


def _prefetch_maps(array: object) -> None:
    if isinstance(array, GlobalTiles):
        array.prefetch()
    elif isinstance(array, tuple | JoinedSource):
        for part in array if isinstance(array, tuple) else array.parts:
            _prefetch_maps(part)
