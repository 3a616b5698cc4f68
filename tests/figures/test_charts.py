"""What the README's charts show of a file of figures."""

import pytest

from benchmarks import figures
from benchmarks.figures import Figure

pytest.importorskip("matplotlib")
from benchmarks import charts


def test_a_row_holds_every_case_of_its_peer_and_nothing_else():
    found = {
        "sweeps-products/one": Figure(1.2, peer="cuBLAS"),
        "sweeps-products/another": Figure(0.3, peer="cuBLAS"),
        "sweeps-products/least": Figure(0.3),
        "fusion-speed/softmax 1x1x1": Figure(4.0, peer="eager"),
        "fusion-slower/layernorm 1x1x1": Figure(0.9, peer="bare cuBLAS"),
        "fusion-slower/layernorm 1x1x1, against eager": Figure(0.25, peer="eager"),
        "attention-small/time in L2": Figure(5.0, "µs"),
    }
    assert [(row.peer, row.ratios, round(row.mean, 6)) for row in charts.rows(found)] == [
        ("cuBLAS", [1.2, 0.3], 0.6),
        ("eager PyTorch", [4.0, 0.25], 1.0),
    ]


def test_the_published_figures_are_drawn(tmp_path):
    environment, found = figures.read(figures.PUBLISHED)
    picture = charts.attention(environment["card"], found)
    theirs, ours = picture.axes[0].containers
    grid = [it.value for name, it in found.items() if name.startswith("attention-grid/") and it.peer]
    assert len(grid) == 18 and environment["card"] in picture.get_suptitle()
    assert [a.get_height() / b.get_height() for a, b in zip(ours, theirs, strict=True)] == pytest.approx(grid)
    charts.main(["--out", str(tmp_path)])
    assert {path.name for path in tmp_path.iterdir()} == {"speed.png", "attention.png"}
