"""`python -m benchmarks.tune`, with made-up times."""

import dataclasses
import json

import pytest

import nbkern
from benchmarks import draws, shapes, tune
from nbkern.ops.gemm.rates import RATES
from nbkern.ops.gemm.variants import Variant
from nbkern.plan.card import H100

pytestmark = pytest.mark.full


def test_each_candidate_is_checked_timed_and_recorded_with_the_card(on_cpu, monkeypatch, tmp_path):
    shape = 1, 1032, 24, 16, "a.T@b.T"
    monkeypatch.setattr(shapes, "MODELS", {"one": [shape]})
    configs = [it.config for it in tune.ranked(shape, H100, nbkern.GemmConfig(), 1.4)[:2]]
    on_cpu[repr(configs[1])] = 2e-3
    assert tune.main(["measure", str(tmp_path / "times"), "--drawn", "0", "--most", "2"]) == 0
    (found,) = tune.read(tmp_path / "times")
    assert dataclasses.replace(found.card, clusters=H100.clusters) == H100
    assert found.card.resident_clusters(4, 1) == H100.resident_clusters(4, 1)
    assert [it.config for it, _ in found.choices] == configs
    assert list(found.times / found.peer) == [1, 2]


def test_a_rate_in_which_two_cards_differ_is_found_for_each(tmp_path, capsys):
    pytest.importorskip("scipy")
    truths = {"slow": 12.0, "quick": 20.0}
    for name, rate in truths.items():
        card = dataclasses.replace(H100, name=name, clusters=None)
        lines = [{"card": vars(card)}]
        for shape in draws.PRODUCTS.drawn(30, 1):
            choices = tune.ranked(shape, card, nbkern.GemmConfig(), 1.4)[:4]
            pairs = [(it, Variant(it.kernel, it.kernel.block.resident_on(card))) for it in choices]
            times = tune.Measured(card, 0, pairs, None).predicted(dataclasses.replace(RATES, memory_bytes=rate))
            timed = list(zip((vars(it.config) for it in choices), times, strict=True))
            lines.append({"shape": shape, "peer": times.min(), "timed": timed})
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
    assert tune.main(["fit", *(str(tmp_path / name) for name in truths), "--each", "memory_bytes"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("memory_bytes")]
    assert {name: float(value) for _, _, value, _, name in lines} == pytest.approx(truths, rel=0.03)
