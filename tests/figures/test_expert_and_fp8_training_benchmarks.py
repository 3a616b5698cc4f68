"""The benchmarks of experts' gradients and of FP8 training, at tiny sizes. Only their timing needs a GPU."""

import pytest

from benchmarks import figures

pytest.importorskip("torch")
pytest.importorskip("transformers")
from benchmarks import expert_training, fp8_training
from benchmarks.experts import Model

pytestmark = pytest.mark.full

TINY = {
    expert_training: {"TOKENS": (20, 40), "COUNT": 1, "LAYERS": {"tiny": Model(3, 2, 32, 16)}},
    fp8_training: {"LAYERS": {"tiny": (32, 64)}, "TOKENS": 48, "DRAWN_TOKENS": (20, 40)},
}


@pytest.mark.parametrize(
    ("benchmark", "suite"),
    [(it, suite) for it in (expert_training, fp8_training) for suite in it.SUITES],
)
def test_the_contenders_agree(benchmark, suite, on_cpu, monkeypatch, tmp_path):
    for module, constants in TINY.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
    assert benchmark.main(["--suites", suite, "--json", str(tmp_path / "found.json")]) == 0
    assert figures.read(tmp_path / f"found-{suite}.json")[1]
