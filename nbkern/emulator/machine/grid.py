"""One launch: which clusters are resident, whose turn it is, and when all are stuck."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbkern.emulator.machine import recording, reports
from nbkern.emulator.machine.clocks import Clock
from nbkern.emulator.machine.cluster import Cluster
from nbkern.emulator.machine.lanes import WARP
from nbkern.emulator.memory import Allocation, Memory
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.names import Names

if TYPE_CHECKING:
    from nbkern.emulator.program import Program

# Polling threads are stuck for good once they have come back this often, in all and each, with nothing changed.
POLLS_BEFORE_DEADLOCK = 4000
ROUNDS_BEFORE_DEADLOCK = 16


@dataclass(eq=False)
class Grid:
    program: Program
    names: Names
    memory: Memory
    module_memory: tuple[Allocation, ...]  # parameters and variables
    blocks: int
    threads: int
    dynamic_shared_bytes: int
    sms: int
    resident_clusters: int
    seed: int
    time: int = 0  # instructions run
    changes: int = 0  # of anything that a thread could be polling
    blocks_done: int = 0
    tensor_multiply_adds: int = 0
    bytes_moved: int = 0
    resident: dict[int, Cluster] = field(default_factory=dict)
    released: dict[tuple[int, int], dict[int, Clock]] = field(default_factory=dict)  # by place, then by cluster

    def __post_init__(self) -> None:
        self.recording = recording.begin(self.program.name, self.names, self.blocks)
        self.parts = recording.RECORDED if self.recording else recording.PLAIN
        self.random = random.Random(self.seed)
        self.warps_per_block = ceil_div(self.threads, WARP)
        self.shared_end = self.program.dynamic_shared_start + self.dynamic_shared_bytes
        self.shared_stride = round_up(self.shared_end, 1024)

    def allocation_near(self, address: int) -> Allocation | None:
        for allocation in self.module_memory:
            if allocation.base >> 32 == address >> 32:
                return allocation
        return self.memory.nearest(address)

    def run(self, show_progress: Callable[[], None]) -> None:
        clusters = self.blocks // self.program.cluster_size
        started = polls = rounds = changes = 0
        while self.resident or started < clusters:
            while len(self.resident) < self.resident_clusters and started < clusters:
                self.resident[started] = Cluster(self, started)
                started += 1
            resident = list(self.resident.values())
            self.random.shuffle(resident)
            moved = False
            for cluster in resident:
                moved |= cluster.take_turn()
                if cluster.is_done:
                    self.resident.pop(cluster.index).discard()
                show_progress()
            if moved:
                continue
            if changes != self.changes:
                polls, rounds, changes = 0, 0, self.changes
            hopeless = polls >= POLLS_BEFORE_DEADLOCK and rounds >= ROUNDS_BEFORE_DEADLOCK
            polling = 0 if hopeless else sum(cluster.time_out() for cluster in resident)
            if not polling:
                raise reports.deadlock(resident, (clusters - started) * self.program.cluster_size)
            polls, rounds = polls + polling, rounds + 1
