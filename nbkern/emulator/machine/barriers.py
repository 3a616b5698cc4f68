"""The barriers that count threads: a block's sixteen, a warp's, and the cluster's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import Clock, join
from nbkern.emulator.machine.lanes import WARP, WARP_BITS
from nbkern.emulator.machine.waits import Wait

if TYPE_CHECKING:
    from nbkern.emulator.machine.block import Block
    from nbkern.emulator.machine.cluster import Cluster

BARRIERS_PER_BLOCK = 16


@dataclass
class Meeting:
    """One use of a barrier. Threads are numbered within their block."""

    expected: int | None  # threads; None for all that have not exited
    threads: int = 0
    warps: list[int] = field(default_factory=list)  # that have arrived whole
    waiting: list[int] = field(default_factory=list)
    clock: Clock = None
    votes: int = 0  # of bar.red
    is_over: bool = False


class NamedBarrier:
    """It counts in warps: a warp has arrived once all its threads that are still alive have."""

    def __init__(self, block: Block, number: int) -> None:
        self.block, self.number = block, number
        self.meeting: Meeting | None = None
        self._partial = 0  # threads that are here without the rest of their warp

    def arrive(self, warp: int, threads: int, expected: int | None, waits: bool, votes: int = 0) -> Meeting:
        """`threads` are all in `warp`."""
        if expected is not None and (expected <= 0 or expected % WARP):
            raise Fault("barrier", f"The thread count {expected} of {self._name()} is not a positive multiple of 32.")
        meeting = self.meeting = self.meeting or Meeting(expected)
        if expected != meeting.expected and self._needed(expected) != self._needed(meeting.expected):
            raise Fault(
                "barrier",
                f"Threads disagree on the count of {self._name()}: {self._needed(expected)} here, and "
                f"{self._needed(meeting.expected)} for {reports.who(self.block, meeting.threads)}.",
            )
        meeting.threads |= threads
        meeting.votes += votes
        if waits:
            meeting.waiting.append(self.block.first_warp + warp)
        self._partial |= threads
        self._count_in(warp)
        return meeting

    def after_exit(self) -> None:
        for warp in range(self.block.warps):
            if self._partial >> WARP * warp & WARP_BITS:
                self._count_in(warp)
        self._end_if_full()

    def wait(self, meeting: Meeting) -> Wait:
        def describe() -> str:
            needed = self._needed(meeting.expected)
            missing = needed - WARP * len(meeting.warps)
            return f"at {self._name()}, which lacks {missing} of {needed} threads"

        return Wait(lambda: meeting.is_over, describe)

    def _count_in(self, warp: int) -> None:
        threads = WARP_BITS << WARP * warp
        if self.meeting and not self.block.live & threads & ~self._partial:
            self._partial &= ~threads
            self.meeting.warps.append(self.block.first_warp + warp)
            self.meeting.clock = join(self.meeting.clock, self.block.cluster.clocks.release(self.meeting.warps[-1:]))
            self._end_if_full()

    def _end_if_full(self) -> None:
        meeting = self.meeting
        if meeting and WARP * len(meeting.warps) >= self._needed(meeting.expected):
            self.block.cluster.clocks.acquire(meeting.waiting, meeting.clock)
            meeting.is_over, self.meeting, self._partial = True, None, 0

    def _needed(self, expected: int | None) -> int:
        return WARP * self.block.live_warps if expected is None else expected

    def _name(self) -> str:
        names = self.block.cluster.grid.names.barriers
        return f"barrier {self.number}" + "".join(f' ("{it.name}")' for it in names if it.number == self.number)


class WarpBarrier:
    """bar.warp.sync among some threads of a warp, which may reach it at different instructions."""

    def __init__(self, block: Block, members: int) -> None:
        self.block, self.members = block, members
        self.meeting = Meeting(None)

    def arrive(self, threads: int) -> Wait:
        meeting = self.meeting
        meeting.threads |= threads

        def missing() -> int:
            return self.members & self.block.live & ~meeting.threads

        if not missing():
            self.meeting = Meeting(None)
        return Wait(lambda: not missing(), lambda: f"at a warp barrier for {reports.who(self.block, missing())}")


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
