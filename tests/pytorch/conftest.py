"""The folder is not named `torch`: `tests` is on the path, so that would be imported where PyTorch is missing."""

from collections import defaultdict

import pytest

import nbkern

OPERATIONS = (
    "matmul",
    "linear",
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    "conv_backward",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "deformable_attention",
    "deformable_attention_backward",
)


def pytest_terminal_summary(terminalreporter, config):
    """Counts the outcomes that the families of Transformers have recorded."""
    outcomes = defaultdict(list)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("skipped"):
        if outcome := dict(getattr(report, "user_properties", ())).get("outcome"):
            outcomes[outcome].append(report.nodeid.rpartition("[")[2].rstrip("]"))
    for outcome, names in sorted(outcomes.items()):
        listed = f": {', '.join(sorted(names))}" if config.getoption("verbose") > 0 else ""
        terminalreporter.write_line(f"{len(names):>4} {outcome}{listed}")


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
    gradients = pytest.importorskip("nbkern.torch.layers").linear_gradients
    monkeypatch.setattr("nbkern.torch.layers.linear_gradients", watched("linear_gradients", gradients))
    return taken


@pytest.fixture
def deterministic():
    """`torch.use_deterministic_algorithms`, undone after the test."""
    torch = pytest.importorskip("torch")
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def compile_afresh(monkeypatch, tmp_path):
    """PyTorch's own caches do not notice a change to an operation's gradient."""
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    return lambda function, **keywords: torch.compile(function, fullgraph=True, **keywords)


@pytest.fixture
def small_calls(monkeypatch):
    """A swapped layer takes a call of any size."""
    for name in ("PRODUCTS", "CONVOLVED", "NORMALIZED", "ROWS", "FP8_USES"):
        monkeypatch.setattr(f"nbkern.torch.swapping.guards.FEWEST_{name}", 0)
