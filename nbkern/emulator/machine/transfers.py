"""Threads' own loads and stores, and the ordering that strong ones carry through memory."""

from __future__ import annotations

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import join
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP
from nbkern.emulator.machine.spaces import Target, locate

_RELEASES, _ACQUIRES = ("release", "acq_rel"), ("acquire", "acq_rel")


def load(crew: Crew, space: str, addresses: np.ndarray, lanes: np.ndarray, nbytes: int, order: str = "") -> np.ndarray:
    """A row of bytes for each address. `order` is empty for a plain access."""
    rows = np.empty((len(addresses), nbytes), np.uint8)
    for target in locate(crew, space, addresses, lanes, nbytes, writes=False):
        if target.space == "shared":
            shadow = crew.cluster.shadow
            shadow.read(shadow.access(crew, target.offsets, nbytes, target.lanes), strong=bool(order))
        rows[target.chosen] = target.data.reshape(-1, nbytes).take(target.offsets // nbytes, axis=0)
        if order:
            acquire(crew, target, order)
    return rows


def store(crew: Crew, space: str, addresses: np.ndarray, lanes: np.ndarray, rows: np.ndarray, order: str = "") -> None:
    nbytes = rows.shape[1]
    for target in locate(crew, space, addresses, lanes, nbytes, writes=True):
        cells, index, new = target.data.reshape(-1, nbytes), target.offsets // nbytes, rows[target.chosen]
        old = cells.take(index, axis=0)
        cells.view(f"V{nbytes}")[index] = new.view(f"V{nbytes}")
        crew.grid.changes += old.tobytes() != new.tobytes()
        if target.space == "shared":
            shadow = crew.cluster.shadow
            access = shadow.access(crew, target.offsets, nbytes, target.lanes)
            if order:
                shadow.atomic(access)
            else:
                shadow.write(access, changes=(old != new).reshape(len(access.pieces), -1).any(axis=1))
                _require_agreement(crew, target, cells.take(index, axis=0), new)
        if order:
            release(crew, target, order)


def _require_agreement(crew: Crew, target: Target, stored: np.ndarray, new: np.ndarray) -> None:
    if stored.tobytes() != new.tobytes():
        loser = int((stored != new).any(axis=1).argmax())
        rival = int(target.lanes[target.offsets == target.offsets[loser]][-1])
        raise Fault(
            "race",
            "Race in shared memory: this writes what another thread writes differently in the same instruction.",
            f"written by {reports.who(crew.block, 1 << crew.first_thread + rival)}",
            *reports.memory(crew.cluster, int(target.offsets[loser])),
            lane=int(target.lanes[loser]),
        )


def release(crew: Crew, target: Target, order: str) -> None:
    """Leaves the writers' clocks at the addresses, for whoever acquires them."""
    relaxed = order not in _RELEASES
    if relaxed and not crew.clocks.has_fenced_memory:
        return
    cluster = crew.cluster
    for warp, places in _places_by_warp(crew, target).items():
        if (clock := crew.clocks.release([warp], relaxed)) is not None:
            for place in places:
                left = crew.grid.released.setdefault(place, {})
                for index, known in (*cluster.hearsay.items(), (cluster.index, clock)):
                    left[index] = join(left.get(index), known)


def acquire(crew: Crew, target: Target, order: str) -> None:
    if not crew.grid.released:
        return
    cluster = crew.cluster
    for warp, places in _places_by_warp(crew, target).items():
        for index, clock in (item for place in places for item in crew.grid.released.get(place, {}).items()):
            if index == cluster.index:
                crew.clocks.acquire([warp], clock, relaxed=order not in _ACQUIRES)
            elif index in crew.grid.resident:  # only its own cluster has a use for a clock, so it is merely passed on
                cluster.hearsay[index] = join(cluster.hearsay.get(index), clock)


def _places_by_warp(crew: Crew, target: Target) -> dict[int, set[tuple[int, int]]]:
    places: dict[int, set[tuple[int, int]]] = {}
    for lane, offset in zip(target.lanes.tolist(), target.offsets.tolist(), strict=True):
        places.setdefault(crew.first_warp + lane // WARP, set()).add((target.base, offset))
    return places
