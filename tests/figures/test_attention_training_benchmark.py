"""The benchmark's cases. Only their timing needs a GPU."""

import functools
import sys
from dataclasses import replace

import pytest

from benchmarks import figures

torch = pytest.importorskip("torch")
from benchmarks import attention, attention_training  # noqa: E402

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("suite", "is_causal"), [*((it, False) for it in attention_training.SUITES), ("alibi", True)])
def test_every_contender_agrees_with_the_reference(suite, is_causal, on_cpu, monkeypatch, tmp_path):
    step = attention_training.SUITES[suite][-1]
    small = replace(step, forward=replace(step.forward, batch=2, heads=1, queries=128, dim=64, is_causal=is_causal))
    monkeypatch.setitem(attention_training.SUITES, suite, [small])
    monkeypatch.setattr(attention, "BACK_ENDS", {"math": attention.SDPBackend.MATH})
    # On the CPU, only FlexAttention's unfused form has a backward pass.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(sys, "argv", ["", "--suites", suite, "--json", str(tmp_path / "steps.json")])
    on_cpu["nbkern"] = 0.5e-3
    assert attention_training.main() == 0
    found = figures.read(tmp_path / f"steps-{suite}.json")[1]
    assert found[small.forward.name].value == 2 and not any(it.is_missed for it in found.values())
