"""The driver's streams, events and memory on the host. Nothing runs: it tracks which work each stream is behind."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

from cuda.bindings import driver as cu

from nbkern.plan.card import H100
from nbkern.runtime import gpu

OK, FULL = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
CONTEXT, MEMORY_BYTES = 77, 2**20


class SimulatedDriver:
    def __init__(self, monkeypatch, has_pools=True, version=13000):
        self.has_pools, self.version = has_pools, version
        self.capturing, self.done = set(), set()
        self.sizes = {}  # of what is allocated, by address
        self.freed_behind = {}  # the work that each free waited for, by address
        self.host_waits = 0
        self._behind, self._numbers = defaultdict(set), itertools.count(1)
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(cu, name, getattr(self, name))
        monkeypatch.setattr(gpu, "_get_context", lambda: (OK, CONTEXT))
        monkeypatch.setattr(gpu, "Event", lambda: SimpleNamespace(handle=set()))
        monkeypatch.setattr(gpu, "read_card", lambda ordinal: H100)
        monkeypatch.setattr(gpu, "read_memory_bytes", lambda ordinal: MEMORY_BYTES)
        monkeypatch.setattr(gpu.os, "register_at_fork", lambda **_: None)
        self.gpu = gpu.Gpu(0)

    def behind(self, stream):
        assert stream != 0, "with one of cuda.bindings' settings, that is a different stream in each thread"
        return self._behind[stream]

    def queue(self, stream):
        """A new piece of work."""
        self.behind(stream).add(work := next(self._numbers))
        return work

    def destroy(self, stream):
        """Its work goes on, and its handle is free for another stream."""
        self._behind[object()] = self._behind.pop(stream)

    def _all_work(self):
        assert not self.capturing, "that spoils the capture"
        return set().union(*self._behind.values())

    def _finish(self, work):
        self.done |= work
        self.host_waits += 1
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        assert attribute == cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        return OK, int(self.has_pools)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, CONTEXT

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuStreamIsCapturing(self, stream):
        self.behind(stream)
        return OK, cu.CUstreamCaptureStatus(int(stream in self.capturing))

    def cuEventRecord(self, event, stream):
        event |= self.behind(stream)
        return (OK,)

    def cuCtxRecordEvent(self, context, event):
        assert self.version >= 12050
        event |= self._all_work()
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        assert stream not in self.capturing, "a capture cannot wait for work outside it"
        self.behind(stream).update(event)
        return (OK,)

    def cuEventSynchronize(self, event):
        return self._finish(event)

    def cuStreamSynchronize(self, stream):
        return self._finish(self.behind(stream))

    def cuCtxSynchronize(self):
        return self._finish(self._all_work())

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.queue(stream)
        return (OK,)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def cuMemAlloc(self, size):
        if sum(self.sizes.values()) + size > MEMORY_BYTES:
            return FULL, None
        self.sizes[address := next(self._numbers) * MEMORY_BYTES] = size
        return OK, address

    def cuMemFree(self, address, behind=frozenset()):
        del self.sizes[address]
        self.freed_behind[address] = self.done | behind
        return (OK,)

    def cuMemPoolCreate(self, properties):
        return (OK, "pool") if self.has_pools else (cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)

    def cuMemPoolSetAttribute(self, pool, *_):
        return (OK,)

    cuMemPoolTrimTo = cuMemPoolSetAttribute

    def cuMemAllocFromPoolAsync(self, size, pool, stream):
        self.behind(stream)
        return self.cuMemAlloc(size)

    def cuMemFreeAsync(self, address, stream):
        assert self.has_pools
        return self.cuMemFree(address, self.behind(stream))
