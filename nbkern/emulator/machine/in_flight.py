"""Asynchronous operations, and the groups in which threads wait for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nbkern.emulator.machine.lanes import WARP
from nbkern.emulator.machine.pending import Producer, Value

if TYPE_CHECKING:
    from nbkern.emulator.machine.crew import Crew


class Operation:
    """Effects that take place in order, each at a moment that the seed chooses, unless a wait needs them sooner."""

    def __init__(self, *effects: Callable[[], object]) -> None:
        self.effects = deque(effects)

    def advance(self) -> None:
        if self.effects:
            self.effects.popleft()()

    def finish(self, leaving: int = 0) -> None:
        while len(self.effects) > leaving:
            self.effects.popleft()()


class Copy:
    def __init__(self, operation: Operation, lanes: np.ndarray, groups: np.ndarray, time: int, origin: int) -> None:
        self.operation, self.lanes, self.groups, self.time, self.origin = operation, lanes, groups, time, origin
        self.is_read = False  # a wait has covered its reading of the source


class CopyGroups:
    """A crew's cp.async copies, or its bulk stores. Every thread counts its own groups."""

    def __init__(self, crew: Crew, first_agent: int) -> None:
        self.crew, self.first_agent = crew, first_agent
        self.committed = np.zeros(crew.width, np.int64)
        self.copies: list[Copy] = []  # that some thread has yet to wait for
        self._recent: list[Operation] = []  # every one that has yet to land is among them

    def next_time(self) -> int:
        return self.crew.clocks.issue(self.first_agent + self.crew.first_warp)

    def add(self, operation: Operation, lanes: np.ndarray, time: int) -> None:
        self.copies.append(Copy(operation, lanes, self.committed[lanes], time, self.crew.origin(int(lanes[0]))))
        self._recent = [*(earlier for earlier in self._recent if earlier.effects), operation]
        self.crew.cluster.start(operation)

    def commit(self) -> None:
        self.committed += self.crew.active.mask

    def so_far(self, warps: list[int]) -> tuple[list[Operation], np.ndarray]:
        """The copies that have yet to land, and the clock of one who knows that these warps' have."""
        clock = np.zeros(self.crew.clocks.first_mbarrier, np.int64)
        clock[[self.first_agent + warp for warp in warps]] = self.next_time()
        return self._recent, clock

    def wait(self, allowed: int, only_reads: bool = False) -> None:
        crew, remaining = self.crew, []
        first_allowed = np.where(crew.active.mask, self.committed - allowed, 0)
        for copy in self.copies:
            covered = copy.groups < first_allowed[copy.lanes]
            if np.count_nonzero(covered):
                copy.operation.finish(leaving=1 if only_reads else 0)
                copy.is_read = True
                for warp in set((copy.lanes[covered] // WARP + crew.first_warp).tolist()):
                    crew.clocks.complete(warp, self.first_agent + warp, copy.time)
                if not only_reads:
                    copy.lanes, copy.groups = copy.lanes[~covered], copy.groups[~covered]
            if copy.lanes.size and (copy.operation.effects or not copy.is_read or not only_reads):
                remaining.append(copy)
        self.copies = remaining


class WgmmaGroups:
    """A warpgroup's wgmmas. Each warp commits and waits by itself."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.agent = crew.clocks.wgmmas + crew.first_warp
        self.busy: dict[int, Producer] = {}  # the registers that wgmmas in flight were given
        self.at_fence: list[Value] | None = None  # the registers at the last wgmma.fence
        self.waited_since_fence = False
        self._in_flight: deque[tuple[int, Producer]] = deque()
        self._products = Operation()  # not yet taken; a warpgroup's are taken in order
        self._latest = 0
        self._groups: dict[int, list[int]] = {}  # by warp, the time of each group's last wgmma

    def next_time(self) -> int:
        self._latest = self.crew.clocks.issue(self.agent)
        return self._latest

    def add(self, producer: Producer, registers: list[int]) -> None:
        self._in_flight.append((self._latest, producer))
        self.busy.update(dict.fromkeys(registers, producer))
        if not self._products.effects:
            self._products = Operation()
            self.crew.cluster.start(self._products)
        self._products.effects.append(producer.matrix)

    def fence(self) -> None:
        self.at_fence, self.waited_since_fence = list(self.crew.registers), False

    def commit(self) -> None:
        for warp in self.crew.warps(self.crew.active.bits):
            self._groups.setdefault(warp, []).append(self._latest)

    def wait(self, allowed: int) -> None:
        for warp in self.crew.warps(self.crew.active.bits):
            groups = self._groups.get(warp, [])
            if len(groups) > allowed:
                self.crew.clocks.complete(warp, self.agent, groups[-allowed - 1])
                self._retire(groups[-allowed - 1])
                del groups[: len(groups) - allowed]

    def _retire(self, time: int) -> None:
        if self._in_flight and self._in_flight[0][0] <= time:
            while self._in_flight and self._in_flight[0][0] <= time:
                self._in_flight.popleft()[1].in_flight = False
            self._products.finish(leaving=len(self._in_flight))
            self.busy = {index: producer for index, producer in self.busy.items() if producer.in_flight}
            self.waited_since_fence = True
