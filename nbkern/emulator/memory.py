"""Global memory: allocations with unmapped gaps between them."""

from __future__ import annotations

import bisect
import threading

import numpy as np

from nbkern.plan.arithmetic import ceil_div, round_up

POISON = 0xFF  # a NaN in every floating-point type
ALIGNMENT = 256
FIRST_ADDRESS = 0x7F00_0000_0000
GAP = 1 << 24
PAGE_BITS = 18


class Allocation:
    """A run of mapped bytes. Each page is poisoned when it is first touched, so an untouched one costs nothing."""

    def __init__(self, base: int, size: int, writable: bool = True) -> None:
        self.base, self.size, self.writable = base, size, writable
        self.data = np.empty(round_up(size, ALIGNMENT), np.uint8)
        self._fresh = set(range(ceil_div(size, 1 << PAGE_BITS)))
        self._lock = threading.Lock()

    @classmethod
    def holding(cls, base: int, content: bytes, writable: bool) -> Allocation:
        allocation = cls(base, len(content), writable)
        allocation.view(0, len(content))[:] = np.frombuffer(content, np.uint8)
        return allocation

    def holds(self, address: int, nbytes: int) -> bool:
        return self.base <= address and address + nbytes <= self.base + self.size

    def view(self, offset: int, nbytes: int) -> np.ndarray:
        if self._fresh and nbytes:
            self._poison(set(range(offset >> PAGE_BITS, ((offset + nbytes - 1) >> PAGE_BITS) + 1)))
        return self.data[offset : offset + nbytes]

    def touch(self, offsets: np.ndarray) -> None:
        """Call before using `data` at these offsets."""
        if self._fresh:
            self._poison(set((offsets >> PAGE_BITS).ravel().tolist()))

    def _poison(self, pages: set[int]) -> None:
        with self._lock:
            for page in pages & self._fresh:
                self.data[page << PAGE_BITS : (page + 1) << PAGE_BITS] = POISON
                self._fresh.remove(page)


class Memory:
    """An emulated card's global memory. Addresses are never reused, so a stale pointer always faults.

    The garbage collector may free an allocation in the middle of any method, which no lock could prevent. So freeing
    only drops an entry, and the list of bases is replaced, never changed.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._allocations: dict[int, Allocation] = {}
        self._bases: list[int] = []  # in order; some may have been freed
        self._next = FIRST_ADDRESS

    def allocate(self, nbytes: int) -> int:
        with self._lock:
            allocation = Allocation(self._next, nbytes)
            self._next += allocation.data.size + GAP
            self._allocations[allocation.base] = allocation
            self._bases = list(self._allocations)
        return allocation.base

    def free(self, address: int) -> None:
        if self._allocations.pop(address, None) is None:
            raise ValueError(f"{address:#x} is not the start of an allocation")

    def view(self, address: int, nbytes: int) -> np.ndarray:
        """The bytes themselves, writable. They must lie within one allocation."""
        allocation = self.nearest(address)
        if allocation is None or nbytes < 0 or not allocation.holds(address, nbytes):
            raise ValueError(f"the {nbytes} bytes at {address:#x} are not within one allocation")
        return allocation.view(address - allocation.base, nbytes)

    def nearest(self, address: int) -> Allocation | None:
        """The allocation that holds the address, or that it misses by less than half a gap."""
        bases = self._bases
        index = bisect.bisect_right(bases, address + GAP // 2)
        allocation = self._allocations.get(bases[index - 1]) if index else None
        return allocation if allocation and address < allocation.base + allocation.size + GAP // 2 else None
