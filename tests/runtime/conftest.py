import threading

import pytest

from nbkern.launch.entry import Operation, run
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program
from nbkern.runtime import staging
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options


class Probe:
    """An operation that launches nothing and keeps each request that its planner gets."""

    def __init__(self):
        self.requests = []
        self._operation = Operation("probe", ("a", "b"), self._plan)

    def __call__(self, a, b, out=None, *, setting=None, stream=None):
        return run(self._operation, (a, b), out, (setting,), stream)

    def _plan(self, request):
        self.requests.append(request)
        first = request.inputs[0]
        return Program((request.out or Layout.contiguous(first.shape, first.dtype),), (), (), "none")


@pytest.fixture
def probe(device):
    return Probe()


@pytest.fixture
def forbid_device_work(monkeypatch):
    """Call it, and any later allocation or upload fails the test."""

    def forbid():
        from nbkern.runtime.emulated import EmulatedDevice
        from nbkern.runtime.gpu import Gpu

        for kind in (EmulatedDevice, Gpu):
            for method in ("allocate", "upload"):
                monkeypatch.setattr(kind, method, lambda *_, method=method: pytest.fail(f"{method} was called"))

    return forbid


class Meter:
    """The device memory taken since it was set up. An allocation that would pass `capacity` fails."""

    def __init__(self):
        self.live, self.peak, self.capacity = {}, 0, 2**60

    @property
    def used(self):
        return sum(self.live.values())


@pytest.fixture
def device_type(device):
    return type(choose_device(current_options(), {})[0])


@pytest.fixture
def meter(device_type, monkeypatch):
    meter, lock, allocate, free = Meter(), threading.RLock(), device_type.allocate, device_type.free

    def metered_allocate(self, size, stream):
        with lock:
            if meter.used + size > meter.capacity:
                raise MemoryError
            meter.live[address := allocate(self, size, stream)] = size
            meter.peak = max(meter.peak, meter.used)
            return address

    def metered_free(self, address, stream):
        with lock:
            meter.live.pop(address, None)
            free(self, address, stream)

    monkeypatch.setattr(device_type, "allocate", metered_allocate)
    monkeypatch.setattr(device_type, "free", metered_free)
    monkeypatch.setattr(device_type, "free_at_once", lambda *_: False)
    monkeypatch.setattr(device_type, "free_bytes", lambda self: meter.capacity - meter.used)
    return meter


_SMALL_POOL = staging.Pool(copiers=3, touchers=2, buffer_bytes=1024)


@pytest.fixture
def small_buffers(monkeypatch):
    """Arrays of a few kilobytes then go through the staging threads, in many pieces."""
    monkeypatch.setattr(staging, "pool", _SMALL_POOL)
    monkeypatch.setattr(staging, "STAGED_BYTES", 512)
    return _SMALL_POOL
