import pytest

from nbkern.launch.call import Operation, run
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program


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
        return Program(request.out or Layout.contiguous(first.shape, first.dtype), (), (), "none")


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
