"""What a call needs from a GPU or the emulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkern.plan.card import Card
from nbkern.plan.image import KernelImage
from nbkern.plan.program import Pointer, TensorMap, Work
from nbkern.runtime.streams import DEFAULT_STREAM

Bytes = NDArray[np.uint8]  # one-dimensional and contiguous


class PackedLaunch(NamedTuple):
    """A launch, less its addresses: the parameter block with its numbers in place, and the holes by offset."""

    image: KernelImage
    blocks: int
    parameters: bytes
    pointers: tuple[tuple[int, Pointer], ...]
    tensor_maps: tuple[tuple[int, TensorMap], ...]
    work: Work


Launcher = Callable[[PackedLaunch, list[int], int], None]  # it takes the address of each buffer, and a stream too


class Device(ABC):
    """Streams are integer handles. All but `enter`, `current` and the frees need the device to be current.

    The defaults suit a device that has no contexts and finishes each piece of work at once.
    """

    card: Card
    ordinal: int | None  # None for the emulator
    has_clock = False  # for `time`
    departures = 0  # how often a DeviceArray has been used on another stream than the default one

    @abstractmethod
    def allocate(self, size: int, stream: int) -> int:
        """The address of `size` > 0 bytes, aligned to 256, that work on `stream` may use. Raises MemoryError."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None:
        """Gives memory back once the work now on `stream` is done."""

    @abstractmethod
    def upload(self, address: int, source: Bytes, stream: int) -> None:
        """Returns when the copy is done."""

    @abstractmethod
    def download(self, target: Bytes, address: int, stream: int) -> None:
        """Returns when the copy is done."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Queues a copy within the device."""

    @abstractmethod
    def clear(self, address: int, size: int, stream: int) -> None:
        """Queues the writing of zeros."""

    @abstractmethod
    def launcher(self, launch: PackedLaunch) -> Launcher:
        """Loads the kernel. The result takes this launch or one that differs only in numbers, from any thread."""

    def as_graph(self, queue: Callable[[int], None]) -> Callable[[int], None]:
        """A function that queues on a stream, in one step, the work that `queue` would."""
        return queue

    def time(self, works: Sequence[Callable[[int], None]], before: Callable[[int], None], stream: int) -> list[float]:
        """Queues each piece of work after `before`, which is not timed, and waits for the seconds that each takes."""
        raise NotImplementedError

    def check_affordable(self, launches: Sequence[Work]) -> None:
        """Refuses work that would take this device too long."""
        return None

    def enter(self) -> bool:
        """Makes the device current in this thread. Returns whether `leave` must follow."""
        return False

    def leave(self) -> None:
        return None

    def is_capturing(self, stream: int) -> bool:
        return False

    def allocate_for_graph(self, size: int, content: Bytes | None = None) -> int:
        """Memory that a graph being captured may use at any later replay, so it is never freed."""
        raise NotImplementedError

    def free_at_once(self, address: int) -> bool:
        """As `free` on the default stream, if that can be done without touching the stream. Returns whether it was."""
        return False

    def free_exported(self, address: int, size: int) -> None:
        """Gives back memory that work already queued on any stream may still use."""
        self.free(address, DEFAULT_STREAM)

    def free_bytes(self) -> int | None:
        """About how much more `allocate` could give now, if that is known."""
        return None

    def new_stream(self) -> int:
        """A stream that waits for no other."""
        return DEFAULT_STREAM

    def new_pinned(self, size: int) -> Bytes:
        """Host memory that is copied at the bus's full speed, and lasts as long as the process."""
        return np.empty(size, np.uint8)

    def is_pinned(self, host_address: int) -> bool:
        return False

    def record(self, stream: int) -> object:
        """An event that stands for the work now on `stream`."""
        return None

    def wait(self, stream: int, event: object) -> None:
        """Holds later work on `stream` back until the event has happened."""
        return None

    def wait_on_host(self, event: object) -> None:
        """Returns when the event has happened."""
        return None

    def hold(self, owner: object, stream: int) -> None:
        """Keeps `owner` alive until the work now on `stream` is done."""
        return None

    def synchronize(self, stream: int) -> None:
        return None

    def order(self, earlier: int, later: int) -> None:
        """Holds the stream `later` back until the work now on `earlier` is done."""
        if earlier != later:
            self.wait(later, self.record(earlier))

    def order_all_before(self, later: int, waits: bool = True) -> bool:
        """Holds the stream `later` back until the work now on every stream is done. No stream may be capturing.

        It waits for other threads' `nbkern.capture` or, without `waits`, returns False during one.
        """
        return True

    def current(self) -> AbstractContextManager[None]:
        return _Current(self)

    def scratch(self, size: int, stream: int) -> AbstractContextManager[int]:
        """Memory for the work that the block queues on `stream`."""
        return _Scratch(self, size, stream)


# Classes, since a generator's context takes a microsecond more.


@dataclass(slots=True)
class _Current:
    device: Device
    has_entered: bool = False

    def __enter__(self) -> None:
        self.has_entered = self.device.enter()

    def __exit__(self, *_: object) -> None:
        if self.has_entered:
            self.device.leave()


@dataclass(slots=True)
class _Scratch:
    device: Device
    size: int
    stream: int
    address: int = 0

    def __enter__(self) -> int:
        self.address = self.device.allocate(self.size, self.stream)
        return self.address

    def __exit__(self, *_: object) -> None:
        self.device.free(self.address, self.stream)
