"""The packed weights' cases. Only their timing, and cuSPARSELt, need a GPU."""

import pytest

from benchmarks import figures

pytest.importorskip("torch")
from benchmarks import packed

pytestmark = pytest.mark.full


@pytest.mark.parametrize("suite", packed.SUITES)
def test_every_contender_agrees_with_the_reference(suite, on_cpu, monkeypatch, tmp_path):
    small = {"WEIGHTS": [(128, 128)], "SQUARES": [], "EXPERTS": 4, "CHOSEN": 1, "EXPERT": (64, 64)}
    for name, value in small.items():
        monkeypatch.setattr(packed, name, value)
    on_cpu["nbkern"] = 0.5e-3
    assert packed.main(["--suites", suite, "--json", str(tmp_path / "packed.json")]) == 0
    found = figures.read(tmp_path / f"packed-{suite}.json")[1]
    assert {found[case.name].value for case in packed.cases(suite, 0)} == {2.0}
