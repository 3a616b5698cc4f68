"""The memory behind a DeviceArray, and the order of the work that uses it.

Its home is the default stream: it is freed, downloaded and exported there, at no cost to calls that stay there. Work
on another stream leaves an event behind, so that no stream's handle is kept beyond the call that was given it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable

from nbkern.errors import Error
from nbkern.runtime.device import Device
from nbkern.runtime.streams import DEFAULT_STREAM

_MOST_READERS = 16

_lock = threading.RLock()  # the garbage collector may free one allocation while this thread orders another
_postponed: deque[tuple[Device, int, list[object]]] = deque()


class Allocation:
    __slots__ = ("_is_exported", "_is_ours", "_readers", "_size", "_writer", "address", "device", "is_away")

    def __init__(self, device: Device, size: int, stream: int) -> None:
        self._is_ours = self._is_exported = False
        self._size = size
        self._writer: object = None
        self._readers: dict[int, object] = {}
        self.device = device
        self.is_away = False  # whether the default stream has events to wait for
        if not size:
            self.address = 0
        elif stream != DEFAULT_STREAM and device.is_capturing(stream):
            self.address = device.allocate_for_graph(size)
        else:
            self.address = device.allocate(size, stream)
            self._is_ours = True
            if stream != DEFAULT_STREAM:
                self.after_use(stream, writes=True)

    def before_use(self, stream: int, writes: bool) -> None:
        if stream == DEFAULT_STREAM:
            self.bring_home()
            return
        self.device.order(DEFAULT_STREAM, stream)
        with _lock:
            for event in self._events(with_readers=writes):
                self.device.wait(stream, event)

    def after_use(self, stream: int, writes: bool) -> None:
        if stream == DEFAULT_STREAM:
            return
        with _lock:
            # The handle may have meant another stream then: another thread's own, or one since destroyed.
            if not writes and stream in self._readers:
                self.device.wait(stream, self._readers[stream])
            if (event := self.device.record(stream)) is None:
                return
            if len(self._readers) >= _MOST_READERS:
                self.bring_home()
            if writes:
                self._writer, self._readers = event, {}
            else:
                self._readers[stream] = event
            self.is_away = True
            self.device.departures += 1

    def export(self, stream: int | None) -> None:
        """Lets another framework use the memory on any stream, and puts the one that it names behind our work."""
        self._is_exported = True
        if stream is None:
            return
        with self.device.current():
            if self.device.is_capturing(stream):  # a capture cannot wait for work outside it
                self._is_ours = False  # and its graph may be replayed at any time
            else:
                self.before_use(stream, writes=True)

    def bring_home(self) -> None:
        """Puts the default stream behind all work on this memory."""
        if self.is_away:
            with self.device.current(), _lock:
                for event in self._events(with_readers=True):
                    self.device.wait(DEFAULT_STREAM, event)
                self._writer, self._readers, self.is_away = None, {}, False

    def _events(self, with_readers: bool) -> list[object]:
        written = [] if self._writer is None else [self._writer]
        return [*written, *self._readers.values()] if with_readers else written

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._is_ours and not is_finalizing():
            if not (self.is_away or self._is_exported or _postponed) and self.device.free_at_once(self.address):
                return
            # After a fault or a fork the memory is gone anyway, and the next call says why.
            with contextlib.suppress(Error):
                if self._is_exported:
                    self.device.free_exported(self.address, self._size)
                else:
                    _postponed.append((self.device, self.address, self._events(with_readers=True)))
                    _free_postponed()


def _free_postponed() -> None:
    """Touching the default stream while a blocking stream is captured would spoil the capture, so those frees wait."""
    for _ in range(len(_postponed)):
        try:
            device, address, events = entry = _postponed.popleft()
        except IndexError:  # another thread took it
            return
        with device.current():
            if device.is_capturing(DEFAULT_STREAM):
                _postponed.append(entry)
                continue
            for event in events:
                device.wait(DEFAULT_STREAM, event)
            device.free(address, DEFAULT_STREAM)
