"""The folder is not named `torch`: `tests` is on the path, so that would be imported where PyTorch is missing."""

from collections import defaultdict

import pytest

import nbkern

OPERATIONS = (
    "matmul",
    "linear",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "deformable_attention",
    "deformable_attention_backward",
)


@pytest.fixture
def place(device):
    """PyTorch's device for the test's tensors."""
    return "cuda" if device == "gpu" else "cpu"


@pytest.fixture
def paths(device, monkeypatch):
    """The paths that each of nbkern's operations has taken, in any thread. Each call must be on the chosen device."""
    taken = defaultdict(set)

    def watched(name, operation):
        def call(*operands, **keywords):
            report = nbkern.explain(operation, *operands, **keywords)
            assert report.device == device
            taken[name].add(report.path)
            return operation(*operands, **keywords)

        return call

    for name in OPERATIONS:
        monkeypatch.setattr(nbkern, name, watched(name, getattr(nbkern, name)))
    return taken


@pytest.fixture
def deterministic():
    """`torch.use_deterministic_algorithms`, undone after the test."""
    torch = pytest.importorskip("torch")
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)
