"""Threads that share a register file and run as one vector wherever they are at the same instruction."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import THREAD_BITS, Clocks
from nbkern.emulator.machine.in_flight import CopyGroups, WgmmaGroups
from nbkern.emulator.machine.lanes import WARP, WARP_BITS, Lanes, lanes_of, to_bits
from nbkern.emulator.machine.pending import Value, blend
from nbkern.emulator.machine.waits import Parked, Wait
from nbkern.emulator.memory import POISON
from nbkern.plan.arithmetic import round_up

if TYPE_CHECKING:
    from nbkern.emulator.machine.block import Block
    from nbkern.emulator.machine.cluster import Cluster
    from nbkern.emulator.machine.grid import Grid
    from nbkern.emulator.program import Program

LAPS_BETWEEN_SPIN_CHECKS = 512


class Crew:
    """A whole block, or a warpgroup in a kernel that has wgmma.

    A register is an array that is never changed in place: one value per lane, or a single one for all lanes.
    """

    def __init__(self, block: Block, first_thread: int, threads: int) -> None:
        self.block: Block = block
        self.cluster: Cluster = block.cluster
        self.grid: Grid = block.cluster.grid
        self.clocks: Clocks = self.cluster.clocks
        self.program: Program = self.grid.program
        self.first_thread: int = first_thread  # in the block
        self.first_warp: int = block.first_warp + first_thread // WARP  # in the cluster
        self.width: int = round_up(threads, WARP)
        self.lane_numbers: np.ndarray = np.arange(self.width)
        self.warp_of_lane: np.ndarray = self.first_warp + self.lane_numbers // WARP
        self.thread_of_lane: np.ndarray = self.first_warp * WARP + self.lane_numbers
        self.registers: list[Value] = list(self.program.fresh_registers)
        self.live = 2**threads - 1
        self.ready = {0: self.live}  # by the instruction they run next
        self.parked: list[Parked] = []
        self.pc = 0
        self.running = self.live  # the threads at `pc`
        self.activate(self.running)
        self.wgmmas = WgmmaGroups(self)
        self.last_loaded: dict[int, int] = {}  # by plain load, an address that it read
        self._gathering: dict[int, int] = {}
        self._polls: dict[tuple[int, int], tuple[bytes, dict[int, int]]] = {}
        self._laps: dict[int, int] = {}
        self._last_laps: dict[int, tuple[int, int, list[Value]]] = {}

    @functools.cached_property
    def local(self) -> np.ndarray:
        return np.full(self.width * self.program.local_stride, POISON, np.uint8)

    @functools.cached_property
    def copies(self) -> CopyGroups:
        return self.grid.parts.copies(self, self.clocks.copies)

    @functools.cached_property
    def bulk_stores(self) -> CopyGroups:
        return CopyGroups(self, self.clocks.bulk_stores)

    @property
    def site(self) -> int:
        """The present instruction's part of a stamp."""
        return self.pc << THREAD_BITS

    def origin(self, lane: int) -> int:
        return self.site + self.first_warp * WARP + lane

    def lanes(self, bits: int) -> Lanes:
        return lanes_of(bits, self.width)

    def warps(self, bits: int) -> list[int]:
        """The cluster's numbers for the warps of these threads."""
        return [self.first_warp + warp for warp in lanes_of(bits, self.width).warps]

    def activate(self, bits: int) -> None:
        """Chooses the threads that the instruction acts for: the running ones whose guard is true."""
        self.active = lanes_of(bits, self.width)
        self.all_active = bits == self.live

    def where(self, predicate: np.ndarray) -> int:
        if len(predicate) == 1:
            return self.running if predicate[0] else 0
        return to_bits(predicate) & self.running

    def write(self, index: int, value: np.ndarray) -> None:
        if index in self.wgmmas.busy:
            raise self.wgmmas.busy[index].touched("overwrites a register")
        self.registers[index] = value if self.all_active else blend(self.active, value, self.registers[index])

    def rename(self, index: int, value: Value) -> None:
        self.registers[index] = value if self.all_active else blend(self.active, value, self.registers[index])

    def jump(self, bits: int, pc: int) -> None:
        self.running &= ~bits
        self._make_ready(bits, pc)

    def park(self, bits: int, wait: Wait, retry: bool = False) -> None:
        self.running &= ~bits
        self.parked.append(Parked(bits, wait, self.pc, self.pc if retry else self.pc + 1))
        self._laps.clear()  # a loop with a wait in it is reported as that wait

    def exit(self, bits: int) -> None:
        self.running &= ~bits
        self.live &= ~bits
        self.grid.changes += 1
        self.block.exit(bits << self.first_thread)

    def gather(self, members: np.ndarray | None = None, whole_crew: bool = False) -> bool:
        """Whether every thread that the active ones need is with them: by default, their whole warps.

        If not, they wait, and run the instruction again together with the latecomers.
        """
        if self.all_active or (self.active.are_whole_warps and not whole_crew):
            return True
        if not self._short_of_company(self.active.bits, members, whole_crew):
            return True
        pc, live, bits = self.pc, self.live, self.active.bits
        present = bits | self._gathering.get(pc, 0)
        self._gathering[pc] = self._short_of_company(present, members, whole_crew)

        def is_over() -> bool:
            if self.live != live:  # those they wait for may have exited
                self._gathering[pc] &= ~bits
            return self._gathering[pc] & bits != bits

        group = "warpgroup" if whole_crew else "warp"
        self.park(bits, Wait(is_over, lambda: f"for the rest of the {group} to reach the same instruction"), retry=True)
        return False

    def _short_of_company(self, present: int, members: np.ndarray | None, whole_crew: bool) -> int:
        absent = self.live & ~present
        if whole_crew:
            return present if absent else 0
        missing = self.lanes(absent).words.repeat(WARP)
        return to_bits((missing if members is None else missing & members) != 0) & present

    def polled(
        self, seen: bytes, describe: Callable[[], str] = lambda: "in a loop, for memory that nothing changes"
    ) -> None:
        """Threads that look at the same place again and see the same thing, with nothing new loaded, are spinning."""
        key = (self.pc, self.active.bits)
        if self._polls.get(key) == (seen, self.last_loaded):
            self._nap(self.active.bits, self.pc + 1, describe, times_out=True)
            self._laps.clear()
        self._polls[key] = (seen, self.last_loaded.copy())

    def loop(self, bits: int, pc: int) -> None:
        """A backward jump. Now and then two laps are compared: if nothing differs, the threads are spinning."""
        laps = self._laps[self.pc] = self._laps.get(self.pc, 0) + 1
        if laps >= LAPS_BETWEEN_SPIN_CHECKS:
            last = self._last_laps.get(self.pc)
            self._last_laps[self.pc] = (bits, self.grid.changes, list(self.registers))
            if last and last[0] == bits:
                if last[1] == self.grid.changes and all(map(_same, last[2], self.registers)):
                    return self._nap(bits, pc, lambda: "in a loop that changes nothing", times_out=False)
                del self._laps[self.pc], self._last_laps[self.pc]
        self.jump(bits, pc)

    def _nap(self, bits: int, resume: int, describe: Callable[[], str], times_out: bool) -> None:
        grid, changes = self.grid, self.grid.changes
        self.running &= ~bits
        self.parked.append(Parked(bits, Wait(lambda: grid.changes != changes, describe, times_out), self.pc, resume))

    def time_out(self) -> int:
        """Lets polling threads go, and says how many groups of them there were."""
        polling = [parked for parked in self.parked if parked.wait.times_out]
        self._resume(polling)
        return len(polling)

    def take_turn(self, budget: int, held_warps: int) -> bool:
        """Runs about `budget` instructions, but not for warps with a bit in `held_warps`. False if all wait."""
        self._wake()
        if not self.ready:
            return False
        held = []
        if held_warps:
            hold = sum(WARP_BITS << WARP * warp for warp in range(self.width // WARP) if held_warps >> warp & 1)
            held = [(bits & hold, pc) for pc, bits in self.ready.items() if bits & hold]
            self.ready = {pc: bits & ~hold for pc, bits in self.ready.items() if bits & ~hold}
        try:
            self._run(budget)
        except Fault as fault:
            bits = self.active.bits if fault.lane is None else 1 << fault.lane
            fault.details.insert(0, "by " + reports.party(self.block, bits << self.first_thread, self.pc))
            raise
        except KeyboardInterrupt as interrupt:  # which is how a loop that counts for ever ends
            running = reports.party(self.block, self.active.bits << self.first_thread, self.pc)
            interrupt.add_note(f"The emulator was running {running}")
            raise
        for bits, pc in held:
            self._make_ready(bits, pc)
        return True

    def _run(self, budget: int) -> None:
        steps, ready = self.program.steps, self.ready
        while ready and budget > 0:
            first = min(ready)
            bits = self.running = ready.pop(first)
            self.activate(bits)
            for pc in range(first, min(first + budget, min(ready)) if ready else first + budget):
                self.pc = pc
                steps[pc](self)
                if self.running != bits:
                    break
            if self.running:
                self._make_ready(self.running, pc + 1)
            budget -= pc + 1 - first
            self.grid.time += pc + 1 - first
            if self.parked:
                self._wake()

    def _make_ready(self, bits: int, pc: int) -> None:
        self.ready[pc] = self.ready.get(pc, 0) | bits

    def _wake(self) -> None:
        if woken := [parked for parked in self.parked if parked.wait.is_over()]:
            self._resume(woken)

    def _resume(self, woken: list[Parked]) -> None:
        for parked in woken:
            self.parked.remove(parked)
            self._make_ready(parked.bits, parked.resume)
            if parked.wait.then:
                self.activate(parked.bits)
                parked.wait.then()
            if parked.pc in self._gathering:
                self._gathering[parked.pc] &= ~parked.bits


def _same(first: Value, second: Value) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first is second or first.tobytes() == second.tobytes()
    return first is second
