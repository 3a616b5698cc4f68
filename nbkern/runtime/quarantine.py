"""Memory that was exported, from the time that its last owner drops it until it is safe to use again.

A consumer lets go of an array once it has queued its reads, on streams that we are not told of or that may be gone by
now. So the memory is freed behind all the work of the whole GPU. Asking for that spoils any capture under way, so it is
done seldom, for many arrays at once, and not during a capture that we know of.

That is at the next allocation once there are 1,024 of them, they fill a sixty-fourth of the GPU's memory or the GPU is
full, and at once when they fill a sixteenth. The host does not wait, unless the driver is older than CUDA 12.5.
"""

from __future__ import annotations

import sys
import threading

from nbkern.runtime.device import Device
from nbkern.runtime.streams import DEFAULT_STREAM

_MOST_ARRAYS = 1024


class Quarantine:
    def __init__(self, device: Device, most_bytes: int) -> None:
        self._device, self._most_bytes = device, most_bytes
        self._lock = threading.RLock()  # the garbage collector may add at any point
        self._sizes: dict[int, int] = {}  # by address
        self.bytes = 0
        self.is_due = False  # whether the next allocation should release it: its stream shows if a capture is under way

    def add(self, address: int, size: int) -> None:
        with self._lock:
            self._sizes[address] = size
            self.bytes += size
            self.is_due = 4 * self.bytes > self._most_bytes or len(self._sizes) >= _MOST_ARRAYS
        if self.bytes > self._most_bytes:  # too much to keep until an allocation that may never come
            self.release(DEFAULT_STREAM)

    def release(self, stream: int) -> bool:
        """Returns whether anything was freed. `stream` is the one that the thread is working on."""
        device = self._device
        with device.current():
            if not self._sizes or any(map(device.is_capturing, {stream, DEFAULT_STREAM, *_current_streams(device)})):
                return False
            with self._lock:
                covered = list(self._sizes)  # an array that is dropped later may be read after the event
                if not device.order_all_before(DEFAULT_STREAM, waits=False):
                    return False  # they stay for the next time, as they do if it fails
                leaving = {address: self._sizes.pop(address) for address in covered if address in self._sizes}
                self.bytes, self.is_due = sum(self._sizes.values()), False
            for address in leaving:
                device.free(address, DEFAULT_STREAM)
        return True


def _current_streams(device: Device) -> list[int]:
    """The driver cannot tell whether any stream is being captured, so the frameworks are asked for theirs."""
    torch, cupy, streams = sys.modules.get("torch"), sys.modules.get("cupy"), []
    if torch and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(device.ordinal).cuda_stream)
        if shared := torch.cuda.graph.default_capture_stream:  # on which any thread may be capturing
            streams.append(shared.cuda_stream)
    if cupy:
        streams.append(cupy.cuda.get_current_stream(device.ordinal).ptr)
    return streams
