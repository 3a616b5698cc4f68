"""Finds races: who last wrote each piece of a cluster's shared memory, and who has read it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import THREAD_MASK

if TYPE_CHECKING:
    from nbkern.emulator.machine.cluster import Cluster
    from nbkern.emulator.machine.crew import Crew

_TOO_EARLY = "The stage is read before it is full."
_NOT_RELEASED = "The stage is refilled before it is released."


class Access:
    """Pieces of shared memory that an instruction's threads touch, each with its thread."""

    def __init__(self, crew: Crew, pieces: np.ndarray, lanes: np.ndarray) -> None:
        self.pieces, self.lanes = pieces, lanes
        self.warps, self.threads = crew.warp_of_lane[lanes], crew.thread_of_lane[lanes]
        self.origins = self.threads + crew.site


class Shadow:
    """A piece is as large as the kernel's narrowest store, so no store changes part of one."""

    def __init__(self, cluster: Cluster, piece_bytes: int) -> None:
        self.cluster, self.clocks, self.piece_bytes = cluster, cluster.clocks, piece_bytes
        self.count = cluster.shared.size // piece_bytes
        self.writer = np.zeros(self.count, np.int32)  # an agent
        self.written = np.zeros(self.count, np.int64)  # its stamp
        self.swizzle = np.zeros(self.count, np.uint8)  # of the last TMA load
        # Stamps by piece and warp, made when first needed: "read" for plain loads, "atomic" for strong stores.
        self._marks: dict[str, np.ndarray] = {}
        self._async_reads: dict[int, np.ndarray] = {}  # by agent

    def pieces(self, offsets: np.ndarray, nbytes: int) -> np.ndarray:
        first = offsets // self.piece_bytes
        if nbytes <= self.piece_bytes:
            return first
        return (first[:, None] + np.arange(nbytes // self.piece_bytes)).ravel()

    def access(self, crew: Crew, offsets: np.ndarray, nbytes: int, lanes: np.ndarray) -> Access:
        repeats = nbytes // self.piece_bytes
        return Access(crew, self.pieces(offsets, nbytes), lanes.repeat(repeats) if repeats > 1 else lanes)

    def read(self, access: Access, strong: bool) -> None:
        self._after_write(access, "reads")
        if not strong:
            self._require_filled(access.pieces)
            self._after_marks(access, "reads", "atomic")
            self._mark(access, "read")

    def write(self, access: Access, changes: np.ndarray | None = None, stamps: np.ndarray | None = None) -> None:
        """Threads may store the same value in any order, so `changes` says which pieces change.

        A cp.async gives its own stamps.
        """
        self._after_write(access, "writes", changes)
        self._after_marks(access, "writes", "atomic")
        self._after_reads(access)
        self.writer[access.pieces] = access.warps + (0 if stamps is None else self.clocks.copies)
        self.written[access.pieces] = self._now(access) if stamps is None else stamps

    def atomic(self, access: Access) -> None:
        self._after_write(access, "updates")
        self._after_reads(access)
        self._mark(access, "atomic")

    def async_read(self, pieces: np.ndarray, clock: np.ndarray, agent: int, stamp: int) -> None:
        self._async_after_writes(pieces, clock, "reads", None)
        self._require_filled(pieces)
        if agent not in self._async_reads:
            self._async_reads[agent] = np.zeros(self.count, np.int64)
        self._async_reads[agent][pieces] = stamp

    def async_write(self, pieces: np.ndarray, clock: np.ndarray, agent: int, stamp: int, swizzle: int) -> None:
        thread = stamp & THREAD_MASK
        self._async_after_writes(pieces, clock, "writes", thread)
        if "read" in self._marks:
            self._async_after_marks(pieces, clock, "writes", "read", thread)
            self._require_returned_loads(pieces, clock)
        for reader, reads in self._async_reads.items():
            stamps = reads[pieces]
            if stamps.max() >= clock[reader]:
                at = int(stamps.argmax())
                self._race("writes", "read", pieces[at], reader, stamps[at])
        self.writer[pieces], self.written[pieces], self.swizzle[pieces] = agent, stamp, swizzle

    def check_swizzle(self, pieces: np.ndarray, swizzle: int) -> None:
        """An unswizzled load may bring data that was swizzled beforehand, so only a swizzled one is held to its own."""
        used = self.swizzle[pieces]
        differs = (used != swizzle) & (used != 0) & (self.writer[pieces] >= self.clocks.first_mbarrier)
        if differs.any():
            piece = pieces[differs.argmax()]
            raise Fault(
                "swizzle",
                f"Swizzle mismatch: this reads with {f'a {swizzle}-byte' if swizzle else 'no'} swizzle what a TMA load "
                f"wrote with a {self.swizzle[piece]}-byte swizzle.",
                *self._details(piece, "written", self.written[piece]),
            )

    def _require_filled(self, pieces: np.ndarray) -> None:
        """A read that comes before a stage's first filling has no write to race with yet."""
        if self.cluster.mbarriers and np.count_nonzero(stamps := self.written[pieces]) < len(pieces):
            offset = int(pieces[stamps.argmin()]) * self.piece_bytes
            full = reports.stage_barriers(self.cluster, offset).get("full")
            if full and full.phase == 0:
                headline = "Race in shared memory: this reads what has yet to be written. " + _TOO_EARLY
                raise Fault("race", headline, *reports.memory(self.cluster, offset), "Wait on its full barrier first.")

    def _now(self, access: Access) -> np.ndarray:
        return self.clocks.table.diagonal()[access.warps] + access.origins

    def _mark(self, access: Access, kind: str) -> None:
        if kind not in self._marks:
            self._marks[kind] = np.zeros((self.count, self.clocks.warps), np.int64)
        self._marks[kind][access.pieces, access.warps] = self._now(access)

    def _after_write(self, access: Access, verb: str, changes: np.ndarray | None = None) -> None:
        writers, stamps = self.writer[access.pieces], self.written[access.pieces]
        racing = stamps >= self.clocks.table[access.warps, writers]
        if np.count_nonzero(racing):
            by_warp = writers < self.clocks.warps
            racing &= ~by_warp | (stamps & THREAD_MASK != access.threads)
            if changes is not None:
                racing &= ~by_warp | changes
            for at in np.flatnonzero(racing)[:1]:
                self._race(verb, "write", access.pieces[at], writers[at], stamps[at], access.lanes[at])

    def _after_marks(self, access: Access, verb: str, kind: str) -> None:
        if kind in self._marks:
            stamps = self._marks[kind].take(access.pieces, axis=0)
            racing = stamps >= self.clocks.table[:, : self.clocks.warps].take(access.warps, axis=0)
            if np.count_nonzero(racing):
                racing &= stamps & THREAD_MASK != access.threads[:, None]
                for at, warp in np.argwhere(racing)[:1]:
                    self._race(verb, kind, access.pieces[at], warp, stamps[at, warp], access.lanes[at])

    def _after_reads(self, access: Access) -> None:
        self._after_marks(access, "writes", "read")
        for reader, reads in self._async_reads.items():
            stamps = reads[access.pieces]
            for at in np.flatnonzero(stamps >= self.clocks.table[:, reader][access.warps])[:1]:
                self._race("writes", "read", access.pieces[at], reader, stamps[at], access.lanes[at])

    def _async_after_writes(self, pieces: np.ndarray, clock: np.ndarray, verb: str, thread: int | None) -> None:
        writers, stamps = self.writer[pieces], self.written[pieces]
        generic = writers < self.clocks.fenced
        if np.count_nonzero(stamps >= clock[writers + generic * self.clocks.fenced]):
            racing = stamps >= clock[writers]
            # Within the issuing warp, a proxy fence would have ordered the two as well.
            racing &= (writers >= self.clocks.warps) | (
                clock[writers] < self.clocks.table.diagonal()[writers % self.clocks.warps]
            )
            for at in np.flatnonzero(racing)[:1]:
                self._race(verb, "write", pieces[at], writers[at], stamps[at])
            at = int((stamps >= clock[writers + generic * self.clocks.fenced]).argmax())
            raise Fault(
                "proxy",
                f"Missing proxy fence: this {verb} shared memory through the async proxy, and no fence.proxy.async "
                "lies between it and an ordinary write.",
                *self._details(pieces[at], "written", stamps[at]),
                "Each writing thread must fence after its write and before the barrier that hands the memory over.",
            )
        if "atomic" in self._marks:
            self._async_after_marks(pieces, clock, verb, "atomic", thread)

    def _require_returned_loads(self, pieces: np.ndarray, clock: np.ndarray) -> None:
        clocks, stamps = self.clocks, self._marks["read"].take(pieces, axis=0)
        unfenced = stamps >= np.maximum(clock[clocks.fenced : clocks.fenced + clocks.warps], clocks.loads_used)
        for at, warp in np.argwhere(unfenced)[:1]:
            raise Fault(
                "proxy",
                "Missing proxy fence: this writes shared memory through the async proxy, and no fence.proxy.async "
                "lies between it and an ordinary read.",
                *self._details(pieces[at], "read", stamps[at, warp]),
                "Each reading thread must fence after its read and before the barrier that hands the memory back.",
            )

    def _async_after_marks(
        self, pieces: np.ndarray, clock: np.ndarray, verb: str, kind: str, thread: int | None
    ) -> None:
        stamps = self._marks[kind].take(pieces, axis=0)
        racing = stamps >= clock[: self.clocks.warps]
        if np.count_nonzero(racing):
            for at, warp in np.argwhere(racing & (stamps & THREAD_MASK != thread))[:1]:
                self._race(verb, kind, pieces[at], warp, stamps[at, warp])

    def _race(self, verb: str, earlier: str, piece: int, agent: int, stamp: int, lane: int | None = None) -> NoReturn:
        clocks = self.clocks
        if agent >= clocks.first_mbarrier:
            other, advice = "a TMA load", "Wait for the phase of the mbarrier on which that load completes."
        elif agent >= clocks.wgmmas:
            other, advice = "a wgmma", "Release the memory only after a wgmma.wait_group that covers that wgmma."
        elif agent >= clocks.bulk_stores:
            other, advice = "a bulk store", "The thread that issued it must wait for its group, then pass a barrier."
        elif agent >= clocks.copies:
            other, advice = "a cp.async", "The thread that issued it must wait for its group, then pass a barrier."
        else:
            other, advice = "another thread", "A barrier must lie between the two."
        region = reports.region_at(self.cluster, int(piece) * self.piece_bytes)
        meaning = (" " + (_TOO_EARLY if verb == "reads" else _NOT_RELEASED)) if region and region.pipeline else ""
        if meaning and verb != "reads" and earlier == "write":
            advice = "Every reader must wait for the stage and release it before it is filled again."
        doing, done = ("reading", "read") if earlier == "read" else ("writing", "written")
        raise Fault(
            "race",
            f"Race in shared memory: this {verb} what {other} may still be {doing}.{meaning}",
            *self._details(piece, done, stamp),
            advice,
            lane=None if lane is None else int(lane),
        )

    def _details(self, piece: int, done: str, stamp: int) -> list[str]:
        earlier = f"{done} by {reports.stamped(self.cluster, int(stamp))}"
        return [earlier, *reports.memory(self.cluster, int(piece) * self.piece_bytes)]
