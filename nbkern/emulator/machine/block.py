"""A block of threads, and what must be over before it exits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.barriers import NamedBarrier, WarpBarrier
from nbkern.emulator.machine.clocks import Clock, join
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP, WARPGROUP, lanes_of

if TYPE_CHECKING:
    from nbkern.emulator.machine.cluster import Cluster

# The stamp of an access to the block's shared memory, by each agent that can vouch for its being over.
Visit = dict[int, int]


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        grid = cluster.grid
        self.cluster: Cluster = cluster
        self.rank: int = rank
        self.index: int = cluster.index * cluster.size + rank
        self.warps = self.live_warps = grid.warps_per_block
        self.first_warp: int = rank * self.warps
        self.live = 2**grid.threads - 1
        width = WARPGROUP if grid.program.has_wgmma else grid.threads
        self.crews = [Crew(self, first, min(width, grid.threads - first)) for first in range(0, grid.threads, width)]
        self._barriers: dict[int, NamedBarrier] = {}
        self._warp_barriers: dict[int, WarpBarrier] = {}  # by their members
        self.registers_held: dict[int, int] = {}  # per thread, by warp, after setmaxnreg
        self.loads_in_flight: dict[object, int] = {}  # TMA loads into it, with their origins
        self.outlived: Clock = None  # what the cluster barrier has shown to be over
        self._visits: dict[tuple[int, ...], Visit] = {}

    def barrier(self, number: int) -> NamedBarrier:
        if number not in self._barriers:
            self._barriers[number] = NamedBarrier(self, number)
        return self._barriers[number]

    def warp_barrier(self, members: int) -> WarpBarrier:
        if members not in self._warp_barriers or not self._warp_barriers[members].missing:
            self._warp_barriers[members] = WarpBarrier(self, members)
        return self._warp_barriers[members]

    def visit(self, visit: Visit) -> None:
        """Notes an access by a neighbour or by TMA. The block must know it to be over before it exits."""
        self.require_alive()
        self._visits[tuple(visit)] = visit

    def require_alive(self) -> None:
        if not self.live:
            raise Fault(
                "exit",
                f"Block {self.index} has exited while a neighbour still needs its shared memory.",
                "A block must stay until its neighbours are done with it: end with a cluster barrier.",
            )

    def exit(self, threads: int) -> None:
        self.live &= ~threads
        self.live_warps = len(lanes_of(self.live, self.warps * WARP).warps)
        for barrier in self._barriers.values():
            barrier.after_exit()
        self.cluster.barrier.end_if_full()
        if not self.live:
            self._check_nothing_is_left()
            self.cluster.grid.blocks_done += 1

    def _check_nothing_is_left(self) -> None:
        for copy in (copy for crew in self.crews if "bulk_stores" in vars(crew) for copy in crew.bulk_stores.copies):
            if not copy.is_read:
                raise self._too_soon("a bulk store may still be reading", copy.origin, "Wait for its group first.")
        advice = "Wait for the phase on which it completes."
        for source in self.loads_in_flight.values():
            raise self._too_soon("a TMA load may still be writing", source, advice)
        if not self._visits:
            return
        clocks = self.cluster.clocks
        known = join(clocks.release(list(range(self.first_warp, self.first_warp + self.warps))), self.outlived)
        assert known is not None
        for visit in self._visits.values():
            if all(stamp >= known[agent] for agent, stamp in visit.items()):
                agent, stamp = min(visit.items())
                if agent >= clocks.first_mbarrier:
                    raise self._too_soon("a TMA load may still be writing", stamp, advice)
                raise self._too_soon("a neighbour may still need", stamp, "End with a cluster barrier.")

    def _too_soon(self, what: str, stamp: int, advice: str) -> Fault:
        other = "still needed by " + reports.stamped(self.cluster, stamp)
        return Fault("exit", f"Block {self.index} exits while {what} its shared memory.", other, advice)
