"""The benchmark's draws and cases. Only their timing needs a GPU."""

import pytest

from benchmarks import draws, figures

pytest.importorskip("torch")
from benchmarks import mlp

pytestmark = pytest.mark.full


def test_the_hidden_width_is_the_largest_of_three_in_range():
    dice = draws.Dice(0)
    calls = [mlp.narrow(dice) for _ in range(200)]
    assert all(min(it.inputs, it.outputs) >= 64 and max(it.inputs, it.outputs) <= it.hidden <= 256 for it in calls)
    assert {it.inputs < it.outputs for it in calls} == {True, False}


@pytest.mark.parametrize("suite", mlp.SUITES)
def test_every_contender_agrees_with_the_reference(suite, on_cpu, monkeypatch, tmp_path):
    for name, value in {"ROWS": 300, "WIDTHS": (48, 64), "COUNT": 2}.items():
        monkeypatch.setattr(mlp, name, value)
    on_cpu["nbkern"] = 0.5e-3
    assert mlp.main(["--suites", suite, "--json", str(tmp_path / "mlp.json")]) == 0
    found = figures.read(tmp_path / f"mlp-{suite}.json")[1]
    assert [it.value for it in found.values() if it.peer == "two linears"] == [2.0, 2.0]
