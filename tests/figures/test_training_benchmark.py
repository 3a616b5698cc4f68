from dataclasses import replace

import pytest

import nbkern

torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
training = pytest.importorskip("benchmarks.training")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 256}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.full
@pytest.mark.parametrize(
    ("suite", "names"),
    [("llama", {"sdpa", "memory"}), ("fp8", {"bfloat16"}), ("text", {"losses apart", "losses apart in FP8"})],
)
def test_a_tiny_model_on_the_cpu(monkeypatch, suite, names):
    task = replace(training.TASKS[suite], sizes=SIZES, batch=(1, 8))
    for name, value in {"DEVICE": "cpu", "STEPS": 3, "TEXT_STEPS": 3, "TASKS": {"llama": task, suite: task}}.items():
        monkeypatch.setattr(training, name, value)
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    with nbkern.options(device="emulator", arch="portable"):
        found = training.measure(suite)
    assert names <= found.keys()
    assert suite != "text" or not found["losses apart"].is_missed
