"""A cluster: blocks that run together, with their shared memory in one array."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from nbkern.emulator.machine.barriers import ClusterBarrier
from nbkern.emulator.machine.block import Block
from nbkern.emulator.machine.clocks import Clock, Clocks
from nbkern.emulator.machine.in_flight import Operation
from nbkern.emulator.machine.mbarrier import Mbarrier
from nbkern.emulator.machine.shadow import Shadow
from nbkern.emulator.memory import POISON

if TYPE_CHECKING:
    from nbkern.emulator.machine.grid import Grid

TURN_LENGTHS = (3, 20, 100, 500, 500, 2000)  # instructions
HOLD_BACK_CHANCES = (0.02, 0.15, 0.5)  # that some of a crew's warps sit out a turn
LANDING_CHANCES = (0.0, 0.1, 0.5, 0.9)


class Cluster:
    def __init__(self, grid: Grid, index: int) -> None:
        self.grid: Grid = grid
        self.index: int = index
        self.size: int = grid.program.cluster_size
        self.clocks: Clocks = Clocks(self.size * grid.warps_per_block)
        self.blocks = [Block(self, rank) for rank in range(self.size)]
        self.barrier = ClusterBarrier(self)
        self.mbarriers: dict[int, Mbarrier] = {}  # by offset
        self.hearsay: dict[int, Clock] = {}  # other clusters' clocks that came through global memory
        self._crews = [crew for block in self.blocks for crew in block.crews]
        self._operations: list[Operation] = []
        # In some clusters copies land at once, and in others only when every thread is waiting.
        self._landing_chance = grid.random.choice(LANDING_CHANCES)
        # Warps that run apart are slower to emulate, so under the default seed they seldom do.
        self._hold_back_chance = grid.random.choice(HOLD_BACK_CHANCES) if grid.seed else HOLD_BACK_CHANCES[0]

    @functools.cached_property
    def shared(self) -> np.ndarray:
        return np.full(self.size * self.grid.shared_stride, POISON, np.uint8)

    @functools.cached_property
    def shadow(self) -> Shadow:
        return self.grid.parts.shadow(self, self.grid.program.narrowest_shared_store)

    @property
    def is_done(self) -> bool:
        return not self._operations and not any(block.live for block in self.blocks)

    def discard(self) -> None:
        """Frees the large arrays now: its parts refer to each other, so they would wait for the garbage collector."""
        for crew in self._crews:
            crew.registers.clear()
        for name in ("shared", "shadow"):
            vars(self).pop(name, None)

    def start(self, operation: Operation) -> None:
        self._operations.append(operation)

    def take_turn(self) -> bool:
        """Gives each crew a turn, in random order. False if nothing could happen."""
        random, moved = self.grid.random, False
        random.shuffle(self._crews)
        for crew in self._crews:
            held_warps = random.getrandbits(32) if random.random() < self._hold_back_chance else 0
            moved |= crew.take_turn(random.choice(TURN_LENGTHS), held_warps)
            while self._operations and random.random() < self._landing_chance:
                moved |= self._advance_an_operation()
        if len(self._operations) > 64:
            self._operations = [operation for operation in self._operations if operation.effects]
        return moved or self._advance_an_operation()

    def time_out(self) -> int:
        return sum(crew.time_out() for crew in self._crews)

    def _advance_an_operation(self) -> bool:
        if not self._operations:
            return False
        index = self.grid.random.randrange(len(self._operations))
        self._operations[index].advance()
        if not self._operations[index].effects:
            del self._operations[index]
        return True
