"""The barriers that count threads: a block's sixteen, a warp's, and the cluster's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import Clock, join
from nbkern.emulator.machine.lanes import WARP, WARP_BITS, lanes_of
from nbkern.emulator.machine.waits import Wait

if TYPE_CHECKING:
    from nbkern.emulator.machine.block import Block
    from nbkern.emulator.machine.cluster import Cluster

BARRIERS_PER_BLOCK = 16


@dataclass(eq=False)
class Meeting:
    """One use of a named barrier. Threads are numbered within their block, and warps within the cluster."""

    barrier: NamedBarrier
    expected: int | None  # threads; None for all that have not exited
    threads: int = 0
    partial: int = 0  # threads that are here without the rest of their warp
    warps: int = 0  # that have arrived whole
    waiting: set[int] = field(default_factory=set)  # warps
    clock: Clock = None
    votes: int = 0  # of bar.red
    is_over: bool = False

    @property
    def needed(self) -> int:
        return self.barrier.needed(self.expected)

    @property
    def missing(self) -> int:
        return self.needed - WARP * self.warps

    def wait(self) -> Wait:
        name = self.barrier.name
        return Wait(lambda: self.is_over, lambda: f"at {name}, which lacks {self.missing} of {self.needed} threads")


class NamedBarrier:
    """It counts in warps: a warp has arrived once all its threads that are still alive have."""

    def __init__(self, block: Block, number: int) -> None:
        if number >= BARRIERS_PER_BLOCK:
            raise Fault("barrier", f"There is no barrier {number}: a block has {BARRIERS_PER_BLOCK}.")
        names = block.cluster.grid.names.barriers
        self.name = f"barrier {number}" + "".join(f' ("{it.name}")' for it in names if it.number == number)
        self.block = block
        self.meeting: Meeting | None = None

    def needed(self, expected: int | None) -> int:
        return WARP * self.block.live_warps if expected is None else expected

    def arrive(self, threads: int, expected: int | None, waits: bool, votes: int) -> Meeting:
        """`threads` are all in one warp."""
        if expected is not None and (expected <= 0 or expected % WARP):
            raise Fault("barrier", f"The thread count {expected} of {self.name} is not a positive multiple of 32.")
        meeting = self.meeting = self.meeting or Meeting(self, expected)
        if self.needed(expected) != meeting.needed:
            raise Fault(
                "barrier",
                f"Threads disagree on the count of {self.name}: {self.needed(expected)} here, and "
                f"{meeting.needed} for {reports.who(self.block, meeting.threads)}.",
            )
        warp = (threads.bit_length() - 1) // WARP
        meeting.threads |= threads
        meeting.partial |= threads
        meeting.votes += votes
        if waits:
            meeting.waiting.add(self.block.first_warp + warp)
        self._count_in(meeting, [warp])
        return meeting

    def after_exit(self) -> None:
        if self.meeting:
            self._count_in(self.meeting, lanes_of(self.meeting.partial, WARP * self.block.warps).warps)

    def _count_in(self, meeting: Meeting, warps: list[int]) -> None:
        block, clocks = self.block, self.block.cluster.clocks
        for warp in warps:
            threads = WARP_BITS << WARP * warp
            if not block.live & threads & ~meeting.partial:
                meeting.partial &= ~threads
                meeting.warps += 1
                meeting.clock = join(meeting.clock, clocks.release([block.first_warp + warp]))
        if meeting.missing <= 0:
            clocks.acquire(list(meeting.waiting), meeting.clock)
            meeting.is_over, self.meeting = True, None


class WarpBarrier:
    """One use of bar.warp.sync among some threads of a warp, which may reach it at different instructions."""

    def __init__(self, block: Block, members: int) -> None:
        self.block, self.absent = block, members

    @property
    def missing(self) -> int:
        return self.absent & self.block.live

    def arrive(self, threads: int) -> Wait:
        self.absent &= ~threads
        return Wait(lambda: not self.missing, lambda: f"at a warp barrier for {reports.who(self.block, self.missing)}")


class ClusterBarrier:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.arrived = [0] * cluster.size  # by block, in the present phase
        self.owed = [0] * cluster.size  # threads that have arrived and have yet to wait
        self.clock: Clock = None
        self.completed: Clock = None
        # What has been executed, as against made visible. Even a relaxed arrival passes that on.
        self.executed: Clock = None
        self.completed_executed: Clock = None

    def arrive(self, block: Block, threads: int, warps: list[int], relaxed: bool) -> None:
        if threads & self.owed[block.rank]:
            raise Fault("barrier", "Threads arrive at the cluster barrier twice with no wait between.")
        self.arrived[block.rank] |= threads
        self.owed[block.rank] |= threads
        everything = self.cluster.clocks.release(warps)
        self.executed = join(self.executed, everything)
        self.clock = join(self.clock, self.cluster.clocks.release(warps, relaxed=True) if relaxed else everything)
        self.end_if_full()

    def end_if_full(self) -> None:
        if any(self.arrived) and not any(block.live & ~self.arrived[block.rank] for block in self.cluster.blocks):
            self.arrived = [0] * self.cluster.size
            self.completed, self.completed_executed = self.clock, self.executed

    def leave(self, block: Block, threads: int, warps: list[int]) -> Wait | None:
        """Lets the threads through, or says what they must wait for."""
        if threads & ~self.owed[block.rank]:
            raise Fault("barrier", "Threads wait at the cluster barrier without having arrived at it.")
        if threads & self.arrived[block.rank]:
            return Wait(lambda: not threads & self.arrived[block.rank], self._describe)
        self.owed[block.rank] &= ~threads
        self.cluster.clocks.acquire(warps, self.completed)
        block.outlived = join(block.outlived, self.completed_executed)
        return None

    def _describe(self) -> str:
        missing = [(block, block.live & ~self.arrived[block.rank]) for block in self.cluster.blocks]
        return "at the cluster barrier for " + "; ".join(reports.who(*pair) for pair in missing if pair[1])
