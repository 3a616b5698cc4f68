"""The sweeps' draws, cases and summaries. Only their timing needs a GPU."""

import collections
import functools
import math
import statistics

import pytest

from benchmarks import __main__ as whole
from benchmarks import draws, figures, shapes
from benchmarks.figures import Figure

torch = pytest.importorskip("torch")
from benchmarks import attention, attention_backward, deformable, harness, linear_backward, matmul, sweeps, timing  # noqa: E402

PRODUCTS = draws.PRODUCTS, draws.LINEARS, draws.FP8, draws.SOFTMAXES, draws.PROLOGUES


@pytest.mark.parametrize("draw", [*(it.drawn for it in PRODUCTS), draws.attentions, draws.pyramids])
def test_a_seed_gives_the_same_distinct_draws_and_another_gives_others(draw):
    drawn = draw(40, 1)
    assert len(set(drawn)) == 40 and draw(10, 1) == drawn[:10] and not set(drawn) & set(draw(40, 2))


@pytest.mark.parametrize("ranges", PRODUCTS, ids=lambda it: it.name)
def test_products_keep_to_their_ranges_and_take_each_layout_equally(ranges):
    drawn = ranges.drawn(200, sweeps.PUBLISHED_SEED)
    assert collections.Counter(it[-1] for it in drawn) == dict.fromkeys(ranges.layouts, 200 // len(ranges.layouts))
    for sizes, (least, most) in zip(list(zip(*drawn, strict=True))[1:4], (ranges.m, ranges.n, ranges.k), strict=True):
        assert least <= min(sizes) < 2 * least and most / 2 < max(sizes) <= most
        assert not any(size % ranges.multiple for size in sizes)


def test_a_size_is_log_uniform():
    dice = draws.Dice(0)
    octaves = collections.Counter(int(math.log2(dice.size(64, 16376, 8))) for _ in range(8000))
    assert sorted(octaves) == list(range(6, 14)) and all(850 < count < 1150 for count in octaves.values())


def test_attention_keeps_to_its_ranges():
    drawn = draws.attentions(60, sweeps.PUBLISHED_SEED)
    assert all(64 <= it.keys <= 32768 and 32 <= it.dim <= 256 and it.heads % it.key_heads == 0 for it in drawn)
    assert [it.queries == it.keys for it in drawn if it.is_causal] == [True] * 30
    assert min(it.keys for it in drawn) < 128 and max(it.keys for it in drawn) > 16384


def test_the_whole_run_has_every_sweep():
    assert {suite.part for suite in whole.SUITES if suite.benchmark == "sweeps"} == set(sweeps.SWEEPS)


@pytest.mark.parametrize("name", sweeps.SWEEPS)
def test_each_case_has_a_name_of_its_own_and_one_peer(name, monkeypatch):
    for module in (attention, attention_backward):
        monkeypatch.setattr(module.Call, "inputs", lambda *_: [])
        monkeypatch.setattr(module.Call, "output", lambda _: None)
    monkeypatch.setattr(timing, "fastest", lambda contenders, _: list(contenders)[1])
    cases = [trial.case() for trial in sweeps.trials(name)]
    assert len({case.name for case in cases}) == sweeps.SWEEPS[name].count
    assert all(list(case.contenders)[1:] == ["nbkern"] and case.target is None for case in cases)


@pytest.fixture
def small(on_cpu, monkeypatch):
    """Sizes that the emulator can take, and peers that the CPU has."""

    def products(ranges, *_):
        return [(1, 48, 144, 272, ranges.layouts[-1])]

    def scaled_mm(a, b, scale_a, scale_b, out, **_):
        return out.copy_((a.float() * scale_a) @ (b.float() * scale_b))

    def deformops(call, peer, *arrays, out):
        return deformable.by_grid_sample(call.levels, *(it.float() for it in arrays)).half()

    calls = [draws.Attention(2, 4, 2, 72, 72, 48, True, "bshd"), draws.Attention(1, 2, 2, 64, 88, 32, False, "bhsd")]
    pyramid = draws.Pyramid(1, None, ((7, 5), (4, 3), (2, 2)), 4, 16, 2, 2.0)
    monkeypatch.setattr(draws.Products, "drawn", products)
    monkeypatch.setattr(draws, "attentions", lambda *_: calls)
    monkeypatch.setattr(draws, "pyramids", lambda *_: [pyramid])
    monkeypatch.setattr(sweeps, "LARGE_BLOCKS", (48, 144, 272))
    monkeypatch.setattr(attention_backward, "CHECKED_SCORES", 3000)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(deformable.Call, "theirs", deformops)
    return on_cpu


@pytest.mark.full
@pytest.mark.parametrize("name", sweeps.SWEEPS)
def test_both_sides_of_each_sweep_agree_with_its_reference(name, small, tmp_path):
    small["nbkern"] = 0.5e-3
    assert sweeps.main(["--suites", name, "--seed", "3", "--json", str(tmp_path / "sweeps.json")]) == 0
    environment, found = figures.read(tmp_path / f"sweeps-{name}.json")
    assert {it.value for it in found.values() if it.peer} == {2.0} and environment["sweeps' seed"] == "3"


def copies(on_cpu, ratios, failing=None):
    """Cases in which nbkern is said to be so many times as fast."""

    def peer(place, x, out):
        if place == failing:
            raise RuntimeError("no kernel for it")
        return x + 1

    for place, ratio in enumerate(ratios):
        on_cpu["nbkern"] = 1e-3 / ratio
        contenders = {"peer": functools.partial(peer, place), "nbkern": lambda x, out: x + 1}
        yield harness.Case(
            f"case {place}", lambda: [torch.randn(9)], lambda: torch.empty(9), lambda x: x + 1, contenders
        )


def test_the_summary_has_the_mean_the_tenth_percentile_and_the_worst_cases(on_cpu, tmp_path, capsys):
    ratios = [0.8 + (place * 5 % 21) / 40 for place in range(21)]
    assert harness.run(copies(on_cpu, ratios), mean_target=1.0, least_target=0.92, json_path=tmp_path / "s.json") == 0
    found = figures.gather(tmp_path, ["s"])[1]
    assert found["s/geometric mean"] == Figure(pytest.approx(statistics.geometric_mean(ratios), 1e-4), target=1.0)
    assert found["s/tenth percentile"] == Figure(0.85) and found["s/least"] == Figure(0.8, target=0.92)
    for head, *worst in (capsys.readouterr().out.splitlines()[-6:], list(figures.summary(found))[:-1]):
        assert "target 1 met; tenth percentile 0.850; least 0.800, target 0.92 MISSED" in head
        assert [line.partition(":")[0] for line in worst] == [f"  case {place}" for place in (0, 17, 13, 9, 5)]


def test_a_peer_that_fails_once_costs_no_other_case_and_leaves_no_mean_to_publish(on_cpu, tmp_path, capsys):
    assert harness.run(copies(on_cpu, [2.0] * 3, failing=1), json_path=tmp_path / "s.json") == 1
    assert list(figures.read(tmp_path / "s.json")[1]) == ["case 0", "case 2"]
    printed = capsys.readouterr().out
    assert "NOT MEASURED: no kernel for it" in printed and "FAILED in 1 of 3 cases; geometric mean 2.000" in printed


def test_the_layouts_are_those_that_a_case_s_arrays_have(on_cpu):
    for trial, layout in zip(sweeps.trials("products", 0, 4), shapes.LAYOUTS, strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "randn", lambda *shape, **_: torch.empty(shape, device="meta"))
            arrays = trial.case().make_inputs()
        assert [it.stride(-1) != 1 for it in arrays] == [form.endswith(".T") for form in layout.split("@")]


@pytest.mark.full
def test_a_complex_product_is_checked_by_its_parts(on_cpu):
    assert harness.run([matmul.complex_case(48)]) == 0


@pytest.mark.full
def test_a_layer_s_gradients_and_its_two_products_agree_with_their_references(on_cpu):
    assert harness.run([linear_backward.case(80, 48, 40)]) == 0
