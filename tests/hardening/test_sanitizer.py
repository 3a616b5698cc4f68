import inspect
from pathlib import Path

import pytest
from support import catalog, sanitizer
from support.sanitizer import read_findings

import nbkern
from nbkern.launch import long_way

KERNELS = Path(nbkern.__file__).parent / "kernels"
CLEAN = "========= COMPUTE-SANITIZER\nstarting: first\nfinished\n========= ERROR SUMMARY: 0 errors\n"
RACE = """\
========= Error: Race reported between Write access at gemm+0x{0}0 in sm80.py:30
=========     and Read access at gemm+0x4f0 in sm80.py:41 [{0} hazards]
=========
"""


@pytest.fixture(scope="module")
def planned():
    """The operations and the kernels' builders of the catalog's calls. Nothing is compiled."""
    operations, builders = set(), set()

    def note(call, *programs):
        operations.add(call.operation.name)
        builders.update(launch.kernel.builder for program in programs for launch in program.launches)

    def note_panels(call, plan):
        note(call, *(program for step in plan.steps.values() for program in step.programs))

    with pytest.MonkeyPatch.context() as patch, nbkern.options(device="emulator"):
        patch.setattr(long_way, "build_report", note)
        patch.setattr(long_way, "build_panels_report", note_panels)
        for name in catalog.KINDS:
            recipe = catalog.draw(name).recipe
            nbkern.explain(recipe.run, recipe.placed())
    return operations, builders


def test_the_catalog_reaches_every_kernel_and_operation(planned):
    operations, builders = planned
    files = (path.relative_to(KERNELS) for path in KERNELS.rglob("*.py") if "\ndef build(" in path.read_text())
    assert builders == {f"nbkern.kernels.{'.'.join(path.with_suffix('').parts)}:build" for path in files}
    public = {name: getattr(nbkern, name) for name in nbkern.__all__}
    functions = {name: it for name, it in public.items() if inspect.isfunction(it)}
    queued = {name for name, it in functions.items() if "stream" in inspect.signature(it).parameters}
    others = {"elementwise", "reduce", "take", "pack_weight", "unpack", "to_codes"}
    others |= {"grouped_outer", "mixture_of_experts_backward"}
    others |= {"norm_backward", "linear_cross_entropy", "linear_cross_entropy_backward"}
    assert operations == queued - {"empty", "zeros"} | others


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


@pytest.mark.full
def test_the_processes_run_on_the_emulator_under_a_stand_in(tmp_path, capsys):
    """The emulator checks addresses too, and the stand-in puts its report in the tool's words."""
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        '#!/bin/bash\n"${@: -4}" 2>&1 | sed "s/.*Out of bounds.*/========= Invalid __global__ read/I"\n'
        'echo "========= ERROR SUMMARY: 0 errors"\n'
    )
    stand_in.chmod(0o700)
    assert sanitizer.sanitize(stand_in, "emulator", ["matmul", "epilogue"], ["memcheck"]) == []
    assert "memcheck: 2 of 2 calls, 0 findings" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.full
def test_every_kernel_family_is_clean():
    if not (program := sanitizer.find_tool()):
        pytest.skip("compute-sanitizer is not installed")
    assert not len(sanitizer.sanitize(program, "gpu", catalog.KINDS))
