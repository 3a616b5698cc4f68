"""An mbarrier: a phase ends when its arrivals are all in and the bytes delivered equal the bytes expected."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import TICK, Clock, join, origin
from nbkern.emulator.machine.waits import Wait

if TYPE_CHECKING:
    from nbkern.emulator.machine.block import Block

MAX_COUNT = 2**20 - 1
CONTENT = b"mbarrier"  # its eight bytes of shared memory, by which a stray write is noticed


class Mbarrier:
    def __init__(self, block: Block, offset: int, count: int, initialiser: int, initialised: int) -> None:
        """`offset` is in the cluster's shared memory, and the last two are the warp and stamp of mbarrier.init."""
        self.block, self.offset, self.count = block, offset, count
        self.initialiser, self.initialised = initialiser, initialised
        self.agent = block.cluster.clocks.new_agent()
        self.phase = 0  # the one under way
        self.missing = count
        self.bytes_expected = self.bytes_delivered = 0
        self.completed: Clock = None  # what a successful wait acquires
        self.other_end = reports.other_end(block.cluster, offset)
        self._last_seen: dict[int, int] = {}  # by warp, the last phase that it saw end
        self._handed_over: dict[int, int] = {}  # by warp, the origin of its arrival at the other end since then
        self._clock: Clock = None
        self._arrivals: list[int] = []  # origins, in this phase
        self._last_arrivals: list[int] = []
        if not 1 <= count <= MAX_COUNT:
            raise Fault("barrier", f"An mbarrier's count must be from 1 to {MAX_COUNT}, and {self.name} gets {count}.")

    @property
    def time(self) -> int:
        """Of what lands in the present phase. A thread knows of it once it has seen the phase end."""
        return (self.phase + 1) * TICK

    @property
    def name(self) -> str:
        return reports.mbarrier_name(self.block.cluster, self.offset)

    def expect(self, nbytes: int) -> None:
        self.bytes_expected += nbytes
        if abs(self.bytes_expected - self.bytes_delivered) > MAX_COUNT:
            raise Fault("barrier", f"{self.name} would expect {self.bytes_expected} bytes; the most is {MAX_COUNT}.")
        self._end_phase_if_complete()

    def deliver(self, nbytes: int) -> None:
        self.bytes_delivered += nbytes
        self._end_phase_if_complete()

    def arrive(self, count: int, clock: Clock, source: int) -> None:
        if count > self.missing:
            raise Fault("barrier", f"Too many arrivals: {count} more at {self.name}.", self.state())
        self.missing -= count
        self._clock = join(self._clock, clock)
        self._arrivals.append(source)
        self._end_phase_if_complete()

    def note_hand_over(self, warp: int, source: int) -> None:
        self._handed_over[warp] = source

    def end_of_phase(self, warps: list[int]) -> Wait:
        """For warps that find the present phase still under way."""
        phase = self.phase
        return Wait(
            lambda: self.phase != phase,
            lambda: "\n".join([f"on {self.name}", self.state(), *self.history(warps)]),
            times_out=True,
        )

    def let_through(self, warps: list[int]) -> None:
        """A warp that has handed a stage over must not get it back on the strength of the same phase."""
        for warp in warps:
            source = self._handed_over.pop(warp, None)
            if source is not None and self._last_seen.get(warp) == self.phase - 1:
                raise Fault(
                    "phase",
                    f"Phase not flipped: this wait on {self.name} has the last one's parity, so it passes at once.",
                    f"the stage was handed over in between by {reports.stamped(self.block.cluster, source)}",
                    f"the barrier: {self.state()}",
                    "Flip the parity each time the ring wraps.",
                )
            self._last_seen[warp] = self.phase - 1

    def state(self) -> str:
        """The phase under way and what it lacks."""
        lacks = [f"lacks {self.missing} of {self.count} arrivals"] if self.missing else ["has all its arrivals"]
        expected, delivered = self.bytes_expected, self.bytes_delivered
        if expected > delivered:
            lacks.append(f"lacks {expected - delivered} of {expected} bytes")
        elif delivered > expected:
            lacks.append(f"has {delivered} bytes, which is {delivered - expected} more than the {expected} expected")
        return f"phase {self.phase} (parity {self.phase % 2}) {' and '.join(lacks)}"

    def history(self, waiting_warps: list[int]) -> list[str]:
        cluster, seen = self.block.cluster, min(self._last_seen.get(warp, -1) for warp in waiting_warps)
        overtaken = [
            f"they last saw phase {seen} end, and a wait for a phase before {self.phase - 1} can no longer succeed"
        ]
        return overtaken * (0 <= seen < self.phase - 1) + [
            f"arrived in phase {phase}: {reports.who_in_cluster(cluster, [origin(source)[1] for source in sources])}"
            for phase, sources in ((self.phase - 1, self._last_arrivals), (self.phase, self._arrivals))
            if sources and self.missing
        ]

    def _end_phase_if_complete(self) -> None:
        self.block.cluster.grid.changes += 1
        if self.missing == 0 and self.bytes_expected == self.bytes_delivered:
            landed = np.zeros(self.block.cluster.clocks.table.shape[1], np.int64)
            landed[self.agent] = self.time + TICK
            self.completed = join(self._clock, landed)
            self.phase += 1
            self.missing, self.bytes_expected, self.bytes_delivered = self.count, 0, 0
            self._last_arrivals, self._arrivals = self._arrivals, []
