import runpy
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.parametrize("name", ["epilogue", "fused_layers", "mixture_of_experts", "nearest_neighbours"])
def test_an_example_passes_its_own_checks(device, capsys, name):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    assert "agree" in capsys.readouterr().out
