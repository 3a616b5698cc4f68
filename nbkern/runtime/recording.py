"""What `capture` gathers: work for later, and the memory that it will use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, cast

from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device import Device
from nbkern.runtime.devices import place_name
from nbkern.runtime.streams import DEFAULT_STREAM

Step = Callable[[int, int], None]  # it queues its work, given the scratch memory's address and a stream


class Recording:
    def __init__(self) -> None:
        self.device: Device | None = None
        self.steps: list[Step] = []
        self.scratch_bytes = 0  # the steps take turns at it
        self.allocations: set[Allocation] = set()
        self.owners: dict[int, object] = {}  # of other frameworks' memory, by identity
        self.stream_sources: dict[Hashable, Callable[[], int]] = {}  # of those frameworks
        self._is_open = True
        self._idle: defaultdict[int, list[Allocation]] = defaultdict(list)  # by size

    def use(self, device: Device) -> None:
        if not self._is_open:
            raise ValueError("This call belongs to a capture that has ended; make all its calls before it returns.")
        if self.device and self.device.ordinal != device.ordinal:
            raise ValueError(
                f"This call is on {place_name(device.ordinal)}, and the capture's earlier ones are on "
                f"{place_name(self.device.ordinal)}; a graph runs on one device."
            )
        self.device = self.device or device

    def close(self) -> None:
        self._is_open = False
        for blocks in self._idle.values():  # a result that outlives the graph would keep them
            blocks.clear()

    def keep(self, owner: object) -> None:
        """Keeps some memory as long as the graph, unless it is lent by this recording."""
        if isinstance(owner, _Lease):
            self.allocations.add(owner.block)
            if owner.idle is not self._idle[owner.size]:
                self.owners[id(owner)] = owner
        elif isinstance(owner, Allocation):
            self.allocations.add(owner)
        else:
            self.owners[id(owner)] = owner

    def new_block(self, device: Device, size: int) -> Allocation:
        """Zeros, since an array may be looked at before the first replay."""
        self.allocations.add(block := Allocation(device, size, DEFAULT_STREAM))
        if size:
            device.clear(block.address, size, DEFAULT_STREAM)
        return block

    def lend(self, device: Device, size: int) -> Allocation:
        """For a new DeviceArray. Once the captured function drops that, a later one takes its memory."""
        idle = self._idle[size]
        return cast(Allocation, _Lease(idle.pop() if idle else self.new_block(device, size), size, idle))


class _Lease:
    """Stands for its block, and tells when the last array in it has gone."""

    __slots__ = ("block", "device", "idle", "size")

    def __init__(self, block: Allocation, size: int, idle: list[Allocation]) -> None:
        self.block, self.device, self.size, self.idle = block, block.device, size, idle

    @property
    def is_away(self) -> bool:  # every call asks, and `__getattr__` is slow
        return self.block.is_away

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)

    def __del__(self) -> None:
        self.idle.append(self.block)
