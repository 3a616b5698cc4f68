from types import SimpleNamespace

import pytest


@pytest.fixture
def on_cpu(monkeypatch):
    """The benchmarks' tensors are made on the CPU, and a graph is a function that makes its last call again.

    Gives the seconds that a replay is said to take, by the contender's name; the others take a millisecond.
    """
    torch = pytest.importorskip("torch")
    import nbkern
    from benchmarks import harness, timing

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    def capture(contender, operands, passes):
        def call():
            result = contender(*operands[-1][0], out=operands[-1][1])
            return operands[-1][1] if result is None else result

        def replay():
            for kept, new in zip(harness.parts(first), harness.parts(call()), strict=True):
                kept.copy_(new)

        first = call()
        return SimpleNamespace(replay=replay), first

    seconds = {}
    card = SimpleNamespace(L2_cache_size=1, total_memory=2**30)
    for name, value in {"current_device": 0, "get_device_properties": card, "memory_reserved": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(harness, "environment", lambda: {"card": "none"})
    monkeypatch.setattr(timing, "stream", lambda: None)
    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "take_turns", lambda graphs, n: {it: [seconds.get(it, 1e-3)] * n for it in graphs})
    with OnCpu(), nbkern.options(device="emulator"):
        yield seconds
