"""Notes what happens to one block's pipelines. A launch that is not recorded is made of the plain parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nbkern.emulator.machine import reports
from nbkern.emulator.machine.in_flight import CopyGroups, Operation
from nbkern.emulator.machine.mbarrier import Mbarrier
from nbkern.emulator.machine.shadow import Access, Shadow
from nbkern.emulator.machine.waits import Wait
from nbkern.plan.names import Names

if TYPE_CHECKING:
    from nbkern.emulator.machine.cluster import Cluster
    from nbkern.emulator.machine.crew import Crew

Stage = tuple[str, int]  # a pipeline, and a place in its ring
# A warp waits for an end of a stage, or passes it; an end opens; the stage's memory is written, or read.
Kind = Literal["wait", "pass", "open", "write", "read"]


class Event(NamedTuple):
    kind: Kind
    stage: Stage
    end: Literal["full", "empty"] | None = None
    warps: tuple[int, ...] = ()  # in the block


@dataclass
class Recording:
    """Of one launch."""

    kernel: str
    names: Names
    blocks: int
    block: int
    events: list[Event] = field(default_factory=list)

    def note(self, event: Event) -> None:
        if not self.events or self.events[-1] != event:
            self.events.append(event)


_wanted: ContextVar[tuple[int, list[Recording]] | None] = ContextVar("nbkern.recording", default=None)


@contextlib.contextmanager
def record(block: int) -> Iterator[list[Recording]]:
    """Gives a list that gets a recording of each launch that this thread or task makes meanwhile."""
    recordings: list[Recording] = []
    token = _wanted.set((block, recordings))
    try:
        yield recordings
    finally:
        _wanted.reset(token)


def begin(kernel: str, names: Names, blocks: int) -> Recording | None:
    if (wanted := _wanted.get()) is None:
        return None
    block, recordings = wanted
    recordings.append(Recording(kernel, names, blocks, block))
    return recordings[-1]


def _recording_at(cluster: Cluster, offset: int) -> Recording | None:
    """If this place in the cluster's shared memory is in the recorded block."""
    recording, block = cluster.grid.recording, cluster.blocks[offset // cluster.grid.shared_stride]
    return recording if recording and recording.block == block.index else None


class _RecordedMbarrier(Mbarrier):
    def end_of_phase(self, warps: list[int]) -> Wait:
        self._note("wait", warps)
        return super().end_of_phase(warps)

    def let_through(self, warps: list[int]) -> None:
        self._note("pass", warps)
        super().let_through(warps)

    def _end_phase_if_complete(self) -> None:
        phase = self.phase
        super()._end_phase_if_complete()
        if self.phase != phase:
            self._note("open", [])

    def _note(self, kind: Kind, warps: list[int]) -> None:
        cluster = self.block.cluster
        recording = _recording_at(cluster, self.offset)
        if recording and (named := recording.names.mbarrier_at(reports.dynamic_offset(cluster, self.offset))):
            own = tuple(warp - self.block.first_warp for warp in warps)
            recording.note(Event(kind, (named.pipeline, named.stage), named.end, own))


class _RecordedShadow(Shadow):
    last_written: Stage | None = None

    def read(self, access: Access, strong: bool) -> None:
        self._note("read", access.pieces)
        super().read(access, strong)

    def write(self, access: Access, *arguments: Any, **keywords: Any) -> None:
        self.last_written = self._note("write", access.pieces)
        super().write(access, *arguments, **keywords)

    def async_write(self, pieces: np.ndarray, *arguments: Any) -> None:
        self._note("write", pieces)
        super().async_write(pieces, *arguments)

    def _note(self, kind: Kind, pieces: np.ndarray) -> Stage | None:
        offset = int(pieces[0]) * self.piece_bytes if pieces.size else None
        if offset is None or not (recording := _recording_at(self.cluster, offset)):
            return None
        region = reports.region_at(self.cluster, offset)
        if region is None or region.pipeline is None or region.stage is None:
            return None
        recording.note(Event(kind, (region.pipeline, region.stage)))
        return region.pipeline, region.stage


class _RecordedCopies(CopyGroups):
    """A stage with no mbarriers is full once a wait has covered all its copies."""

    def __init__(self, crew: Crew, first_agent: int) -> None:
        super().__init__(crew, first_agent)
        self._filling: dict[Stage, list[Operation]] = {}

    def add(self, operation: Operation, lanes: np.ndarray, time: int) -> None:
        shadow = self.crew.cluster.shadow
        assert isinstance(shadow, _RecordedShadow)
        stage, mbarriers = shadow.last_written, self.crew.grid.names.mbarriers
        if stage and all(barrier.pipeline != stage[0] for barrier in mbarriers):
            self._filling.setdefault(stage, []).append(operation)
        super().add(operation, lanes, time)

    def wait(self, allowed: int, only_reads: bool = False) -> None:
        crew, recording = self.crew, self.crew.grid.recording
        assert recording is not None
        in_flight = {stage for stage, copies in self._filling.items() if any(copy.effects for copy in copies)}
        super().wait(allowed, only_reads)
        uncovered = {copy.operation for copy in self.copies}
        warps = tuple(warp - crew.block.first_warp for warp in crew.warps(crew.active.bits))
        for stage in [stage for stage, copies in self._filling.items() if uncovered.isdisjoint(copies)]:
            del self._filling[stage]
            if stage in in_flight:
                recording.note(Event("wait", stage, "full", warps))
            recording.note(Event("open", stage, "full", warps))


class Parts(NamedTuple):
    mbarrier: type[Mbarrier]
    shadow: type[Shadow]
    copies: type[CopyGroups]


PLAIN = Parts(Mbarrier, Shadow, CopyGroups)
RECORDED = Parts(_RecordedMbarrier, _RecordedShadow, _RecordedCopies)
