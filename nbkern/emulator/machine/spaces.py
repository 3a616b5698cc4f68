"""From addresses to bytes, in every state space, with bounds and alignment checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.memory import Allocation
from nbkern.emulator.text.linker import SHARED_START

if TYPE_CHECKING:
    from nbkern.emulator.machine.crew import Crew

RANK_SHIFT = 24  # as on hardware, a shared address holds its block's rank in the cluster
WINDOWS = {"shared": 0x7E00_0000_0000, "local": 0x7D00_0000_0000}  # in the generic address space, 4 GB each


@dataclass(slots=True)
class Target:
    """The part of an access that falls in one array."""

    space: str  # "global", "shared" or "local"
    base: int  # tells the array from every other
    data: np.ndarray
    offsets: np.ndarray
    lanes: np.ndarray
    chosen: slice | np.ndarray = field(default_factory=lambda: slice(None))  # among the access's addresses


def locate(crew: Crew, space: str, addresses: np.ndarray, lanes: np.ndarray, nbytes: int, writes: bool) -> list[Target]:
    """`addresses` are int64, one for each of `lanes`. The space is "generic", "cluster" or one of a Target's."""
    if nbytes > 1 and int(np.bitwise_or.reduce(addresses)) & (nbytes - 1):
        at = int((addresses & (nbytes - 1) != 0).argmax())
        raise misaligned(f"this {nbytes}-byte access", int(addresses[at]), nbytes, int(lanes[at]))
    if space in ("shared", "cluster"):
        offsets = _shared(crew, addresses, lanes, nbytes, space == "cluster")
        return [Target("shared", crew.cluster.index, crew.cluster.shared, offsets, lanes)]
    if space == "local":
        return [Target("local", -1, crew.local, _local(crew, addresses, lanes, nbytes), lanes)]
    low, high = (int(addresses[0]),) * 2 if len(addresses) == 1 else (int(addresses.min()), int(addresses.max()))
    for name, window in WINDOWS.items() if space == "generic" else ():
        if low >> 32 == high >> 32 == window >> 32:
            return locate(crew, "cluster" if name == "shared" else name, addresses - window, lanes, nbytes, writes)
        if low >> 32 == window >> 32:
            return _split(crew, space, addresses, lanes, nbytes, writes, addresses >> 32 == window >> 32)
    allocation = allocation_of(crew, low, nbytes, writes, int(lanes[addresses.argmin()]))
    if not allocation.holds(high, nbytes):
        return _split(
            crew, space, addresses, lanes, nbytes, writes, addresses + nbytes <= allocation.base + allocation.size
        )
    offsets = addresses - allocation.base
    allocation.touch(offsets)
    crew.grid.bytes_moved += nbytes * len(offsets)
    return [Target("global", allocation.base, allocation.data, offsets, lanes)]


def allocation_of(crew: Crew, address: int, nbytes: int, writes: bool, lane: int) -> Allocation:
    allocation = crew.grid.allocation_near(address)
    if allocation and allocation.holds(address, nbytes) and (allocation.writable or not writes):
        return allocation
    if allocation is None:
        where = "which is in no allocation: a wild, freed or uninitialised pointer"
    elif allocation.holds(address, nbytes):
        where = "which is among the kernel's parameters"
    else:
        where = f"which is byte {address - allocation.base} of an allocation of {allocation.size} bytes"
    verb = "writes" if writes else "reads"
    raise Fault("bounds", f"Out of bounds: this {verb} {nbytes} bytes at {address % 2**64:#x}, {where}.", lane=lane)


def shared_offset(crew: Crew, address: int, nbytes: int, in_cluster: bool, lane: int) -> int:
    """Where one thread's shared address lies in the cluster's array."""
    grid, own = crew.grid, crew.block.rank
    rank, offset = divmod(address % 2**32, 2**RANK_SHIFT)
    if rank >= crew.cluster.size or (rank not in (0, own) and not in_cluster):
        owner = "its cluster" if in_cluster else "its own block"
        raise Fault("bounds", f"Out of bounds: the shared address {address % 2**32:#x} is not in {owner}.", lane=lane)
    if offset < SHARED_START or offset + nbytes > grid.shared_end:
        start, size = grid.program.dynamic_shared_start, grid.dynamic_shared_bytes
        part = "dynamic shared memory"
        if not size:
            start, size, part = SHARED_START, grid.shared_end - SHARED_START, "shared memory"
        raise Fault(
            "bounds", f"Out of bounds: {nbytes} bytes at byte {offset - start} of {part}, which has {size}.", lane=lane
        )
    return (rank if in_cluster else own) * grid.shared_stride + offset


def misaligned(what: str, address: int, alignment: int, lane: int) -> Fault:
    message = f"Misaligned address: {what} is at {address % 2**64:#x}, which is not a multiple of {alignment}."
    return Fault("alignment", message, lane=lane)


def _shared(crew: Crew, addresses: np.ndarray, lanes: np.ndarray, nbytes: int, in_cluster: bool) -> np.ndarray:
    low, high = int(addresses.argmin()), int(addresses.argmax())
    first, last = int(addresses[low]), int(addresses[high])
    if first >> RANK_SHIFT != last >> RANK_SHIFT:
        pairs = zip(addresses.tolist(), lanes.tolist(), strict=True)
        offsets = np.array([shared_offset(crew, address, nbytes, in_cluster, lane) for address, lane in pairs])
    else:
        shared_offset(crew, last, nbytes, in_cluster, int(lanes[high]))
        offsets = addresses + (shared_offset(crew, first, nbytes, in_cluster, int(lanes[low])) - first)
    if in_cluster and crew.cluster.size > 1:
        _note_visits(crew, offsets // crew.grid.shared_stride, lanes)
    return offsets


def _note_visits(crew: Crew, ranks: np.ndarray, lanes: np.ndarray) -> None:
    visitors = zip(ranks.tolist(), crew.warp_of_lane[lanes].tolist(), strict=True)
    for (rank, warp), lane in dict(zip(visitors, lanes.tolist(), strict=True)).items():
        if rank != crew.block.rank:
            crew.cluster.blocks[rank].visit({warp: int(crew.clocks.table[warp, warp]) + crew.origin(lane)})


def _local(crew: Crew, addresses: np.ndarray, lanes: np.ndarray, nbytes: int) -> np.ndarray:
    size = crew.program.local_bytes
    for at in np.flatnonzero((addresses < 0) | (addresses > size - nbytes))[:1]:
        message = f"Out of bounds: {nbytes} bytes at byte {addresses[at]} of local memory, which has {size}."
        raise Fault("bounds", message, lane=int(lanes[at]))
    return lanes * crew.program.local_stride + addresses


def _split(
    crew: Crew, space: str, addresses: np.ndarray, lanes: np.ndarray, nbytes: int, writes: bool, first: np.ndarray
) -> list[Target]:
    targets = []
    for part in (np.flatnonzero(first), np.flatnonzero(~first)):
        for target in locate(crew, space, addresses[part], lanes[part], nbytes, writes):
            target.chosen = part[target.chosen]
            targets.append(target)
    return targets
