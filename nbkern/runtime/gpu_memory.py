"""A GPU's stream-ordered memory: the driver's pool or, where it has none, a cache of plain allocations.

Their methods need the GPU to be current, and take streams as the driver does.
"""

from __future__ import annotations

import threading
from typing import Any, Protocol

from cuda.bindings import driver as cu

from nbkern.plan.arithmetic import round_up
from nbkern.runtime.device import Device
from nbkern.runtime.driver import check

_PAGE = 2 * 2**20
_SMALLEST = 512
_MOST_IDLE = 256


class Memory(Protocol):
    def allocate(self, size: int, stream: int) -> int | None:
        """None if the GPU is full."""

    def free(self, address: int, stream: int) -> None: ...

    def idle_bytes(self) -> int:
        """Those taken from the driver, and not in use."""

    def trim(self) -> None:
        """Gives those back."""


class Pool:
    """Our own, because the settings of the GPU's default pool belong to the whole process."""

    def __init__(self, ordinal: int, kept_bytes: int) -> None:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self.handle = check(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cu.cuMemPoolSetAttribute(self.handle, threshold, cu.cuuint64_t(kept_bytes)))

    def allocate(self, size: int, stream: int) -> int | None:
        status, address = cu.cuMemAllocFromPoolAsync(size, self.handle, stream)
        if status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return int(check((status, address)))
        self.trim()
        return None

    def trim(self) -> None:
        cu.cuMemPoolTrimTo(self.handle, 0)

    def free(self, address: int, stream: int) -> None:
        check(cu.cuMemFreeAsync(address, stream))

    def idle_bytes(self) -> int:
        kinds = cu.CUmemPool_attribute
        reserved, used = (
            int(check(cu.cuMemPoolGetAttribute(self.handle, kind)))
            for kind in (kinds.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, kinds.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
        )
        return reserved - used


class Cache:
    """For a GPU with no pools, such as a fractional vGPU. The driver's own free would wait for the whole GPU.

    It has no lock, since the garbage collector may free in the middle of a method: whoever pops a block owns it.
    """

    def __init__(self, device: Device, kept_bytes: int) -> None:
        self._device, self._kept_bytes = device, kept_bytes
        self._sizes: dict[int, int] = {}  # of the blocks in use, by address
        self._idle: dict[int, tuple[int, Any]] = {}  # the size and the event of the last use, oldest first

    def allocate(self, size: int, stream: int) -> int | None:
        if self._device.is_capturing(stream):
            return self._new(size)  # the graph may be replayed at any time, so `free` leaves it
        size = round_up(size, _PAGE) if size > _PAGE else max(_SMALLEST, 1 << (size - 1).bit_length())
        address = self._reuse(size, stream) or self._new(size)
        if address:
            self._sizes[address] = size
        return address

    def free(self, address: int, stream: int) -> None:
        if size := self._sizes.pop(address, 0):
            self._idle[address] = size, self._device.record(stream)
            self.trim(self._kept_bytes)

    def idle_bytes(self) -> int:
        return sum(size for size, _ in self._idle.copy().values())

    def _reuse(self, size: int, stream: int) -> int | None:
        for address, (found, _) in self._idle.copy().items():
            if found == size and (block := self._idle.pop(address, None)):
                if block[0] == size:
                    self._device.wait(stream, block[1])
                    return address
                self._idle[address] = block  # the driver has since given the address to another block
        return None

    def _new(self, size: int) -> int | None:
        status, address = cu.cuMemAlloc(size)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            self.trim()
            status, address = cu.cuMemAlloc(size)
        return None if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else int(check((status, address)))

    def trim(self, kept_bytes: int = 0) -> None:
        for address in self._idle.copy():
            if len(self._idle) <= _MOST_IDLE and self.idle_bytes() <= kept_bytes:
                return
            if block := self._idle.pop(address, None):
                self._device.wait_on_host(block[1])
                check(cu.cuMemFree(address))


class Spares:
    """Small blocks that were freed on the default stream, for the next of their size there.

    That stream's order is all that they need, and the driver takes longer over an allocation than over a launch.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._sizes: dict[int, int] = {}  # of the blocks that may be kept, by address
        self._idle: dict[int, list[int]] = {}  # by size
        self._count = self.bytes = 0
        self._lock = threading.Lock()

    def note(self, address: int, size: int) -> None:
        if 4 * size <= self._most_bytes:
            self._sizes[address] = size

    def take(self, size: int) -> int | None:
        with self._lock:
            if not (addresses := self._idle.get(size)):
                return None
            address = addresses.pop()
            if not addresses:
                del self._idle[size]
            self._count, self.bytes, self._sizes[address] = self._count - 1, self.bytes - size, size
            return address

    def keep(self, address: int, is_reusable: bool = True) -> bool:
        """False if the caller must free it."""
        size = self._sizes.pop(address, 0)
        if not (size and is_reusable) or self.bytes + size > self._most_bytes or self._count >= _MOST_IDLE:
            return False
        if not self._lock.acquire(blocking=False):  # the garbage collector may free in the middle of `take`
            return False
        try:
            self._count, self.bytes = self._count + 1, self.bytes + size
            self._idle.setdefault(size, []).append(address)
        finally:
            self._lock.release()
        return True

    @property
    def is_crowded(self) -> bool:
        return 2 * self.bytes > self._most_bytes or 2 * self._count > _MOST_IDLE

    def drain(self) -> list[int]:
        found = []
        for size in list(self._idle):
            while address := self.take(size):
                found.append(address)
                del self._sizes[address]
        return found
