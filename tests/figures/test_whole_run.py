"""`python -m benchmarks`, on small stand-ins for the benchmarks, which need a GPU."""

import importlib
import os
import sys

import pytest

from benchmarks import __main__ as whole
from benchmarks import figures
from benchmarks.figures import Figure

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

STAND_IN = """
import argparse, functools, json, os, time
from pathlib import Path

def note(text):
    with open(Path(__file__).with_name("notes"), "a") as file:
        return file.write(text + "\\n")  # a rehearsal may give anything

def rehearsals(suite, seed=""):
    return [functools.partial(note, f"rehearse {__name__} {suite}{seed} {index}") for index in range(5)]

def main():
    parser = argparse.ArgumentParser()
    for option in ("--json", "--suites", "--seconds", "--seed"):
        parser.add_argument(option)
    chosen = parser.parse_args()
    note(f"begin {chosen.suites}{chosen.seed or ''}")
    print("timing for", chosen.seconds)
    if chosen.suites == "raises":
        raise RuntimeError("the peer refuses")
    if chosen.suites == "dies":
        os._exit(3)
    while chosen.suites == "waits" and "end b" not in Path(__file__).with_name("notes").read_text():
        time.sleep(0.01)
    time.sleep(600 if chosen.suites == "hangs" else 0.02)
    found = {"case": {"value": 1.5, "target": 1.6}, "time": {"value": 2.0, "unit": "s", "target": 3.0}}
    path = Path(chosen.json)
    path.with_stem(f"{path.stem}-{chosen.suites}").write_text(json.dumps({"environment": {}, "figures": found}))
    note(f"end {chosen.suites}")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("one", "two"):
        (tmp_path / f"{name}.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))

    def run(names, *arguments, **fields):
        """The exit status, and what the stand-ins noted. The keywords give each benchmark's further fields."""
        parts = (name.split("-") for name in names.split())
        suites = [whole.Suite(benchmark, part, **fields.get(benchmark, {})) for benchmark, part in parts]
        (tmp_path / "notes").write_text("")
        status = whole.main(["--out", str(tmp_path / "out"), *arguments], suites, shared="json")
        return status, (tmp_path / "notes").read_text().splitlines()

    return run


def test_all_is_compiled_once_and_then_one_suite_is_timed_at_a_time(run, tmp_path, capsys):
    status, notes = run("one-a one-b two-c", "--seconds", "0.25")
    assert status == 0
    assert sorted(notes[:15]) == [f"rehearse {suite} {i}" for suite in ("one a", "one b", "two c") for i in range(5)]
    assert notes[15:] == [f"{edge} {suite}" for suite in "abc" for edge in ("begin", "end")]
    assert "timing for 0.25" in (tmp_path / "out" / "two.log").read_text()
    assert figures.read(tmp_path / "out" / "figures.json")[1]["two-c/case"] == Figure(1.5, target=1.6)
    printed = capsys.readouterr().out
    assert "case: 1.500, target 1.6 MISSED" in printed and "time: 2 s, target 3 met" in printed


def test_a_benchmark_without_the_gpu_runs_beside_the_next_unless_that_is_timed_by_the_host(run):
    status, notes = run("one-waits two-b", "--no-warm", "--time-limit", "60", one={"uses_gpu": False})
    assert status == 0 and notes[-2:] == ["end b", "end waits"]
    in_turn = run("one-a two-b", "--no-warm", one={"uses_gpu": False}, two={"is_host_timed": True})
    assert in_turn == (0, ["begin a", "end a", "begin b", "end b"])


def test_a_seed_goes_to_the_benchmarks_that_take_one(run):
    _, notes = run("one-a two-b", "--seed", "7", one={"takes_seed": True})
    assert {"rehearse one a7 0", "begin a7", "rehearse two b 0", "begin b"} <= set(notes)


def test_the_steps_can_be_run_apart(run, tmp_path):
    assert {note.split()[0] for note in run("one-a two-b", "--warm-only")[1]} == {"rehearse"}
    assert run("one-a two-b", "--no-warm", "two") == (0, ["begin b", "end b"])
    assert run("one-a two-b", "--summary-only") == (1, [])
    assert run("one-a two-b", "--no-warm", "one-a") == (0, ["begin a", "end a"])
    assert run("one-a two-b", "--summary-only") == (0, [])
    assert len(figures.read(tmp_path / "out" / "figures.json")[1]) == 4


@pytest.mark.parametrize(("fault", "lost"), [("raises", ""), ("dies", ", one-b"), ("hangs", ", one-b")])
def test_a_failure_costs_no_other_benchmark_and_leaves_no_old_figure(run, tmp_path, capsys, fault, lost):
    (tmp_path / "out").mkdir()
    figures.write(tmp_path / "out" / f"one-{fault}.json", {}, {"case": Figure(9.0)})
    status, notes = run(f"one-{fault} one-b two-c", "--no-warm", "--time-limit", "2" if fault == "hangs" else "60")
    printed = capsys.readouterr().out
    assert status == 1 and f"begin {fault}" in notes and "one FAILED" in printed
    assert ("RuntimeError: the peer refuses" in printed) == (fault == "raises")
    assert fault == "hangs" or notes[-1] == "end c"
    assert f"NO FIGURES from one-{fault}{lost}" in printed and "begin c" in notes


@pytest.mark.parametrize(
    ("earlier", "status", "words"),
    [
        ({"one-a/case": Figure(1.546), "one-a/time": Figure(9.0, "s")}, 0, "0 of 1 ratios"),
        ({"one-a/case": Figure(1.547)}, 1, "one-a/case: 1.547 to 1.500 (-3.0%)"),
        ({"one-a/other": Figure(1.0)}, 1, "NOT MEASURED in one-a: other"),
    ],
)
def test_a_loss_of_over_three_percent_is_listed(run, tmp_path, capsys, earlier, status, words):
    figures.write(tmp_path / "earlier.json", {"card": "some"}, earlier)
    assert run("one-a", "--no-warm", "--against", str(tmp_path / "earlier.json"))[0] == status
    assert words in capsys.readouterr().out


def test_a_loss_by_the_host_s_clock_is_listed_apart_and_still_fails(run, tmp_path, capsys):
    figures.write(tmp_path / "earlier.json", {}, {"one-a/case": Figure(1.5), "two-b/case": Figure(2.0)})
    status, _ = run("one-a two-b", "--against", str(tmp_path / "earlier.json"), two={"is_host_timed": True})
    on_gpu, on_host, loss = capsys.readouterr().out.splitlines()[-3:]
    assert status == 1 and on_gpu.startswith("0 of 1 ratios timed on the GPU")
    assert on_host.startswith("1 of 1 ratios timed by the host's clock") and "two-b/case: 2.000 to 1.500" in loss


@pytest.mark.parametrize("arguments", [["four"], ["--seconds", "0"], ["--against", __file__], ["--against", "absent"]])
def test_bad_arguments_are_refused_before_anything_starts(run, tmp_path, arguments):
    with pytest.raises(SystemExit, match="2"):
        run("one-a", *arguments)
    assert not (tmp_path / "out").exists()


def test_a_figure_that_is_not_a_number_misses_its_target_and_counts_as_lost():
    nan = float("nan")
    assert Figure(nan, target=1.0).is_missed and Figure(nan, "s", 1.0).is_missed
    assert list(figures.losses({"a/b": Figure(1.0)}, {"a/b": Figure(nan)})) == ["a/b"]


def test_each_published_figure_is_measured_by_the_command():
    assert {*map(figures.suite_of, figures.read(figures.PUBLISHED)[1])} <= {suite.name for suite in whole.SUITES}


@pytest.mark.full
@pytest.mark.parametrize("suite", whole.SUITES, ids=lambda suite: suite.name)
def test_each_benchmark_takes_the_command_s_arguments(suite, monkeypatch, capsys):
    for package in ("torch", {"host_arrays": "cupy", "dask": "distributed"}.get(suite.benchmark, "torch")):
        pytest.importorskip(package)
    module = importlib.import_module(suite.module)
    monkeypatch.setattr(sys, "argv", [suite.module, "--help"])
    with pytest.raises(SystemExit):
        module.main()
    usage = capsys.readouterr().out
    assert callable(module.rehearsals) and ("--seconds" in usage) == suite.takes_seconds
    assert "--seed" in usage or not suite.takes_seed
    assert suite.part in usage.replace("{", ",").replace("}", ",").split(",") if suite.part else "--suites" not in usage


def test_the_benchmarks_can_list_their_cases():
    """Nothing else runs their code without a GPU, so one could go on naming what another has lost."""
    pytest.importorskip("distributed")
    pytest.importorskip("torch")
    left_out = "scaled-grouped", "scaled-moe", "scaled-few", "paged-ragged", "elementwise", "host_arrays"  # need a GPU
    suites = [it for it in whole.SUITES if not it.name.startswith(left_out)]
    listed = [call for it in suites for call in importlib.import_module(it.module).rehearsals(it.part)]
    assert len(listed) > 1000 and all(map(callable, listed))
