import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support.deformable import assert_results
from support.deformable_reference import Problem

EXAMPLE = Path(__file__).parents[2] / "examples" / "deformable_attention.py"


@pytest.mark.full
def test_the_example_is_right_and_draws_a_picture(device, tmp_path, monkeypatch):
    image, path = pytest.importorskip("matplotlib.image"), tmp_path / "picture.png"
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(path)])
    made = runpy.run_path(str(EXAMPLE))
    operands = (made[name] for name in ("value", "LEVELS", "locations", "weights"))
    assert_results([made["result"]], Problem(*operands, np.zeros_like(made["result"])))
    assert np.ptp(image.imread(path)[..., :3], axis=-1).mean() > 0.1  # much of it is coloured
