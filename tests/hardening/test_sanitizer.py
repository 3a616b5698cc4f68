import os

import pytest
from support import catalog, replay, sanitizer
from support.replay import Recipe
from support.sanitizer import read_findings

CLEAN = "========= COMPUTE-SANITIZER\nstarting: first\nfinished\n========= ERROR SUMMARY: 0 errors\n"
RACE = """\
========= Error: Race reported between Write access at gemm+0x{0}0 in sm80.py:30
=========     and Read access at gemm+0x4f0 in sm80.py:41 [{0} hazards]
=========
"""


def test_findings_are_read_with_their_call():
    assert read_findings("memcheck", CLEAN) == []
    output = (
        f"starting: a\n{RACE.format(1)}starting: b\n{RACE.format(2)}finished\n========= RACECHECK SUMMARY: 2 hazards"
    )
    first, second = read_findings("racecheck", output)
    assert (first.call, second.call, first.gist) == ("a", "b", second.gist)


@pytest.mark.parametrize("change", [("finished", ""), ("SUMMARY", ""), ("0 errors", "3 errors")], ids=str)
def test_a_run_that_ends_early_or_counts_errors_is_not_clean(change):
    assert read_findings("memcheck", CLEAN.replace(*change))


@pytest.fixture
def stand_in(tmp_path):
    """The emulator checks addresses too, and the stand-in puts its report in the tool's words."""
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        '#!/bin/bash\n"${@: -4}" 2>&1 | sed "s/.*Out of bounds.*/========= Invalid __global__ read/I"\n'
        'echo "========= ERROR SUMMARY: 0 errors"\n'
    )
    stand_in.chmod(0o700)
    return stand_in


@pytest.mark.full
def test_the_processes_run_on_the_emulator_under_a_stand_in(stand_in, capsys):
    assert sanitizer.sanitize(stand_in, "emulator", ["matmul", "epilogue"], ["memcheck"]) == []
    assert "memcheck: 2 of 2 calls, 0 findings" in capsys.readouterr().out


@pytest.mark.full
def test_the_calls_after_one_that_ends_its_process_still_run(stand_in, monkeypatch, capsys):
    fatal = catalog.Case(Recipe("", os.abort, {}), None)
    monkeypatch.setitem(catalog.KINDS, "fatal", lambda rng: fatal)
    monkeypatch.setitem(sanitizer.PROCESSES, "racecheck", 1)
    monkeypatch.setattr(replay, "warm", lambda recipes: None)
    findings = sanitizer.sanitize(stand_in, "emulator", ["fatal", "take", "a captured step"], ["racecheck"])
    assert [it.call for it in findings] == ["fatal"]
    assert "racecheck: 3 of 3 calls, 1 findings" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.full
def test_every_kernel_family_is_clean():
    if not (program := sanitizer.find_tool()):
        pytest.skip("compute-sanitizer is not installed")
    assert not len(sanitizer.sanitize(program, "gpu", catalog.KINDS))
