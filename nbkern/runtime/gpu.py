"""A GPU, through the driver and its primary context: the one that PyTorch, CuPy, JAX and Numba share.

The driver never gets 0 for a stream, since a setting of cuda.bindings makes that a different stream in each thread.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from nbkern.plan.card import Card
from nbkern.plan.image import KernelImage
from nbkern.runtime import driver, gpu_memory
from nbkern.runtime.clusters import DriverClusters
from nbkern.runtime.device import Bytes, Device, Launcher, PackedLaunch
from nbkern.runtime.driver import check, outside_capture
from nbkern.runtime.gpu_graph import GpuGraph, between_captures
from nbkern.runtime.gpu_launcher import GpuLauncher
from nbkern.runtime.quarantine import Quarantine
from nbkern.runtime.streams import DEFAULT_STREAM, LEGACY_STREAM

_POOL_KEEPS = 1 / 16  # of the GPU's memory, when unused; the rest goes back for other frameworks to take
_SPARE_BYTES = 256 * 2**20

_get_context = cu.cuCtxGetCurrent


def read_attribute(ordinal: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(attribute, check(cu.cuDeviceGet(ordinal)))))


def read_card(ordinal: int) -> Card:
    """Needs no context, so it takes none of the GPU's memory."""
    handle, attribute = check(cu.cuDeviceGet(ordinal)), functools.partial(read_attribute, ordinal)
    return Card(
        name=check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        clusters=DriverClusters(ordinal),
    )


def read_memory_bytes(ordinal: int) -> int:
    return int(check(cu.cuDeviceTotalMem(check(cu.cuDeviceGet(ordinal)))))


class Event:
    def __init__(self, flags: Any = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING) -> None:
        self.handle = check(cu.cuEventCreate(flags))

    def has_happened(self) -> bool:
        with outside_capture():
            return bool(cu.cuEventQuery(self.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)

    def __del__(self, destroy: Any = cu.cuEventDestroy) -> None:
        if hasattr(self, "handle"):
            destroy(self.handle)


class Gpu(Device):
    ordinal: int
    has_clock = True

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.card = read_card(ordinal)
        self.memory_bytes = read_memory_bytes(ordinal)
        with outside_capture():
            self._context = int(check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(ordinal)))))
        self._lock = threading.RLock()
        self._functions: dict[bytes, Any] = {}  # never unloaded: a captured graph may launch one at any time
        self._held: list[tuple[Event, object]] = []
        self._kept_bytes = int(self.memory_bytes * _POOL_KEEPS)
        self._quarantine = Quarantine(self, self._kept_bytes)
        self._spares = gpu_memory.Spares(min(_SPARE_BYTES, self._kept_bytes // 4))
        os.register_at_fork(after_in_child=self._forget_context)

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.card.name})"

    def enter(self) -> bool:
        if int(_get_context()[1] or 0) == self._context:
            return False
        driver.refuse_after_fork()
        check(cu.cuCtxPushCurrent(self._context))
        return True

    def leave(self) -> None:
        cu.cuCtxPopCurrent()

    def _forget_context(self) -> None:
        """No thread has this context, so `enter` takes its slow branch and notices the fork."""
        self._context = -1

    @functools.cached_property
    def _memory(self) -> gpu_memory.Memory:
        if read_attribute(self.ordinal, "MEMORY_POOLS_SUPPORTED"):
            return gpu_memory.Pool(self.ordinal, self._kept_bytes)
        return gpu_memory.Cache(self, self._kept_bytes)

    def allocate(self, size: int, stream: int) -> int:
        if self._held:
            self._release_held()
        if self._quarantine.is_due:
            self._quarantine.release(stream)
        if stream == DEFAULT_STREAM:
            if address := self._spares.take(size):
                return address
            if self._spares.is_crowded:  # with sizes that are no longer asked for
                self._free_spares()
        if size <= self.memory_bytes:  # else the pool would take all that is free before it gave up
            with outside_capture():
                with self._lock:
                    memory = self._memory
                if address := memory.allocate(size, stream or LEGACY_STREAM):
                    self._spares.note(address, size)
                    return address
            if self._quarantine.release(stream) or self._free_spares():
                return self.allocate(size, stream)
        raise MemoryError(f"{self} has no room for {size:,} more bytes; its memory is {self.memory_bytes:,} in all.")

    def allocate_for_graph(self, size: int, content: Bytes | None = None) -> int:
        with outside_capture():
            address = int(self._with_room(cu.cuMemAlloc, size))
            if content is not None:
                aside = self.new_stream()
                try:
                    self.upload(address, content, aside)
                finally:
                    cu.cuStreamDestroy(aside)
        return address

    def free(self, address: int, stream: int) -> None:
        if not self._spares.keep(address, is_reusable=stream == DEFAULT_STREAM):
            with self.current(), outside_capture():
                self._memory.free(address, stream or LEGACY_STREAM)

    def free_at_once(self, address: int) -> bool:
        return self._spares.keep(address)

    def _free_spares(self) -> bool:
        """Returns whether there were any. Touching the default stream could spoil a capture, so they then stay."""
        addresses = [] if self.is_capturing(DEFAULT_STREAM) else self._spares.drain()
        with outside_capture():
            for address in addresses:
                self._memory.free(address, LEGACY_STREAM)
        return bool(addresses)

    def _with_room(self, call: Callable[[Any], tuple[Any, ...]], argument: Any) -> Any:
        """For a call that needs memory from outside the pool. If there is none, all that lies idle goes back."""
        result = call(argument)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY and not self.is_capturing(DEFAULT_STREAM):
            self._quarantine.release(DEFAULT_STREAM)
            self._free_spares()
            check(cu.cuStreamSynchronize(LEGACY_STREAM))  # a pool keeps what the host has not seen to be free
            self._memory.trim()
            result = call(argument)
        return check(result)

    def free_exported(self, address: int, size: int) -> None:
        self._quarantine.add(address, size)

    def free_bytes(self) -> int:
        with outside_capture(), self._lock:
            status, free, _ = cu.cuMemGetInfo()
            return int(check((status, free))) + self._memory.idle_bytes() + self._quarantine.bytes + self._spares.bytes

    def new_stream(self) -> int:
        with outside_capture():
            return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def new_pinned(self, size: int) -> Bytes:
        with outside_capture():
            status, address = cu.cuMemHostAlloc(size, 0)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:  # the system pins no more; pageable memory is only slower
            return super().new_pinned(size)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(check((status, address)))))

    def is_pinned(self, host_address: int) -> bool:
        with outside_capture():
            return not cu.cuMemHostGetFlags(host_address)[0]

    def upload(self, address: int, source: Bytes, stream: int) -> None:
        self._copy_and_wait(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.size, stream or LEGACY_STREAM)

    def download(self, target: Bytes, address: int, stream: int) -> None:
        self._copy_and_wait(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.size, stream or LEGACY_STREAM)

    def _copy_and_wait(self, copy: Any, target: int, source: int, size: int, stream: int) -> None:
        with outside_capture():
            check(copy(target, source, size, stream))
            check(cu.cuStreamSynchronize(stream))  # the driver may use the host's memory until then
        self._release_held()

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        check(cu.cuMemcpyDtoDAsync(target, source, size, stream or LEGACY_STREAM))

    def clear(self, address: int, size: int, stream: int) -> None:
        check(cu.cuMemsetD8Async(address, 0, size, stream or LEGACY_STREAM))

    def launcher(self, launch: PackedLaunch) -> Launcher:
        return GpuLauncher(self.function(launch.image), launch, self.card).launch

    def function(self, image: KernelImage) -> Any:
        with self._lock:
            if image.cubin not in self._functions:
                with outside_capture():
                    module = self._with_room(cu.cuModuleLoadData, image.cubin)
                    function = check(cu.cuModuleGetFunction(module, image.name.encode()))
                    self._functions[image.cubin] = function
            function = self._functions[image.cubin]
            # Images that differ only in their dynamic shared memory have the same cubin.
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if image.shared_bytes > check(cu.cuFuncGetAttribute(limit, function)):
                check(cu.cuFuncSetAttribute(function, limit, image.shared_bytes))
            return function

    def as_graph(self, queue: Callable[[int], None]) -> Callable[[int], None]:
        aside = self.new_stream()
        try:
            return GpuGraph(queue, aside).launch
        finally:
            cu.cuStreamDestroy(aside)

    def time(self, works: Sequence[Callable[[int], None]], before: Callable[[int], None], stream: int) -> list[float]:
        pairs = [[Event(cu.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(2)] for _ in works]
        for work, (start, end) in zip(works, pairs, strict=True):
            before(stream)
            before(stream)  # so that the host stays ahead, and none of its time lies between the events
            check(cu.cuEventRecord(start.handle, stream or LEGACY_STREAM))
            work(stream)
            check(cu.cuEventRecord(end.handle, stream or LEGACY_STREAM))
        self.synchronize(stream)
        with outside_capture():
            return [check(cu.cuEventElapsedTime(start.handle, end.handle)) / 1e3 for start, end in pairs]

    def is_capturing(self, stream: int) -> bool:
        status, state = cu.cuStreamIsCapturing(stream or LEGACY_STREAM)
        if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:  # the default stream, while a blocking one is
            return True
        return bool(check((status, state)) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def record(self, stream: int) -> Event:
        event = Event()
        check(cu.cuEventRecord(event.handle, stream or LEGACY_STREAM))
        return event

    def order_all_before(self, later: int, waits: bool = True) -> bool:
        with between_captures(waits) as is_time, outside_capture():
            if not is_time:
                return False
            if driver.version() < (12, 5):  # which brought events for a whole context
                check(cu.cuCtxSynchronize())
                return True
            event = Event()
            check(cu.cuCtxRecordEvent(self._context, event.handle))
        self.wait(later, event)
        return True

    def wait(self, stream: int, event: Any) -> None:
        check(cu.cuStreamWaitEvent(stream or LEGACY_STREAM, event.handle, 0))

    def wait_on_host(self, event: Any) -> None:
        with outside_capture():
            check(cu.cuEventSynchronize(event.handle))

    def hold(self, owner: object, stream: int) -> None:
        self._release_held()
        event = self.record(stream)
        with self._lock:
            self._held.append((event, owner))

    def synchronize(self, stream: int) -> None:
        with outside_capture():
            check(cu.cuStreamSynchronize(stream or LEGACY_STREAM))
        self._release_held()

    def _release_held(self) -> None:
        if self._held:
            with self._lock:
                before = self._held  # owners' destructors run when this name goes, outside the lock
                self._held = [entry for entry in before if not entry[0].has_happened()]
