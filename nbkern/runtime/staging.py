"""Large transfers, in pieces that several threads pass through pinned buffers.

The driver copies pageable memory on one thread, at a small part of the bus's speed. Here each thread has one pinned
buffer and one stream for each device, so while some fill or empty their buffers, the others' are on the bus.

There are up to 8 such threads, with 8 MiB each, and up to 4 more fault in the pages of a new result meanwhile. Strided
and byte-swapped arrays are packed straight into the buffers, and a dense array that is pinned is copied in place.
"""

from __future__ import annotations

import functools
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from nbkern.plan.layout import Layout
from nbkern.runtime import transfers
from nbkern.runtime.device import Bytes, Device
from nbkern.runtime.geometry import dense_axes
from nbkern.runtime.interrupts import Interrupts
from nbkern.runtime.workers import Job, Workers, withdraw

STAGED_BYTES = 16 * 2**20  # below this, waking the threads costs more than they save

Transfer = Callable[[Device, int, NDArray[Any], Layout, int, Bytes | None], None]


class Pool:
    """The threads and their buffers, which all calls share."""

    def __init__(self, copiers: int, touchers: int, buffer_bytes: int) -> None:
        self.copiers, self.touchers = Workers("copier", copiers), Workers("toucher", touchers)
        self.buffer_bytes = buffer_bytes
        self._own = threading.local()

    def lane(self, device: Device) -> tuple[int, Bytes]:
        """This thread's stream and buffer."""
        lanes: dict[int | None, tuple[int, Bytes]] = vars(self._own).setdefault("lanes", {})
        if device.ordinal not in lanes:
            lanes[device.ordinal] = device.new_stream(), device.new_pinned(self.buffer_bytes)
        return lanes[device.ordinal]


_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
pool = Pool(copiers=max(2, min(8, _cores)), touchers=max(1, min(4, _cores // 4)), buffer_bytes=8 * 2**20)


class Staging:
    """One call's transfers. They follow no stream, so the device memory must be idle from their start to `wait`.

    Once the block is left, however that happens, no thread uses the arrays or the device memory.
    """

    def __init__(self, device: Device, interrupts: Interrupts) -> None:
        self._device, self._interrupts, self._pool = device, interrupts, pool
        self._jobs: dict[Job, None] = {}  # not yet waited for, in order
        self._touches: dict[Job, tuple[int, int]] = {}  # with the addresses that each covers

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *_: object) -> None:
        withdraw([*self._jobs, *self._touches])

    def touch(self, fresh: NDArray[Any]) -> None:
        """Starts to fault in the pages of a new array, which takes longer than filling them."""
        memory, size = fresh.ravel("K").view(np.uint8), self._pool.buffer_bytes
        for start in range(0, memory.size, size):
            part = memory[start : start + size]
            job = self._pool.touchers.submit(functools.partial(np.copyto, part[:: mmap.PAGESIZE], np.uint8(0)))
            self._touches[job] = byte_bounds(part)

    def upload(self, address: int, values: NDArray[Any], layout: Layout) -> list[Job]:
        return self._start(transfers.upload, address, *transfers.spanned(values, layout))

    def download(self, address: int, target: NDArray[Any], layout: Layout) -> list[Job]:
        low, high = byte_bounds(target)
        in_the_way = [job for job, (first, end) in self._touches.items() if first < high and low < end]
        withdraw(in_the_way)  # a late touch would overwrite the result
        for job in in_the_way:
            del self._touches[job]
        return self._start(transfers.download, address, target, layout)

    def wait(self, jobs: list[Job] | None = None) -> None:
        """By default, for every transfer."""
        for job in list(self._jobs) if jobs is None else jobs:
            self._interrupts.deliver()
            job.result()
            del self._jobs[job]

    def _start(self, transfer: Transfer, address: int, array: NDArray[Any], layout: Layout) -> list[Job]:
        if not layout.size:
            return []
        pool, (first, end) = self._pool, layout.span
        is_direct = transfers.bytes_in_place(array, layout) is not None and self._device.is_pinned(array.ctypes.data)

        def move(offset: int, piece: NDArray[Any]) -> None:
            with self._device.current():
                stream, buffer = pool.lane(self._device)
                piece_layout = replace(layout, shape=piece.shape)
                transfer(self._device, address + offset, piece, piece_layout, stream, None if is_direct else buffer)

        most = min(pool.buffer_bytes, max((end - first) // pool.copiers.count, pool.buffer_bytes // 8))
        jobs = []
        for offset, piece in _pieces(array, layout, most):
            self._interrupts.deliver()
            jobs.append(pool.copiers.submit(functools.partial(move, offset, piece)))
            self._jobs[jobs[-1]] = None
        return jobs


def transfer(device: Device, address: int, array: NDArray[Any], layout: Layout, stream: int, is_upload: bool) -> None:
    """Moves one array of any size, after the work now on `stream`, and waits. A download's array must be new."""
    is_dense = array.strides == layout.strides and array.flags.c_contiguous  # the span takes microseconds
    first, end = (0, array.nbytes) if is_dense else layout.span
    if end - first < STAGED_BYTES:
        (transfers.upload if is_upload else transfers.download)(device, address, array, layout, stream)
        return
    with Interrupts() as interrupts, Staging(device, interrupts) as staging:
        if not is_upload:
            staging.touch(array)
        device.synchronize(stream)
        staging.wait((staging.upload if is_upload else staging.download)(address, array, layout))


def _pieces(array: NDArray[Any], layout: Layout, most: int, offset: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
    """Views that each span `most` bytes or fewer in `layout`, with their offsets there."""
    layout = replace(layout, shape=array.shape)
    (first, end), axes = layout.span, dense_axes(layout)
    if end - first <= most or not axes:
        yield offset, array
        return
    length, stride = layout.shape[axes[0]], layout.strides[axes[0]]
    one_index = end - first - (length - 1) * abs(stride)
    step = max(0, most - one_index) // abs(stride) + 1
    for start in range(0, length, step):
        part = array[(slice(None),) * axes[0] + (slice(start, start + step),)]
        yield from _pieces(part, layout, most, offset + start * stride)
