"""Reading hardware counters, from a stand-in for `ncu` that prints what the real one does."""

import json
import sys

import pytest

from benchmarks import fresh, ncu

KERNELS, METRICS = ["gemm_sm90", "deformable_gather", "gemm_sm90"], ["sm__busy.pct", "launch__grid_size"]
REPORT = """\
==WARNING== Note: Running with unmodified GPU clocks.
==PROF== Connected to process 7 (python)
null
==PROF== Disconnected from process 7
"ID","Kernel Name","Block Size","launch__grid_size","sm__busy.pct"
"","","","","%"
"0","gemm_sm90","(384, 1, 1)","132","83.79"
"1","deformable_gather","(128, 1, 1)","11,112","0.89"
"2","gemm_sm90","(288, 1, 1)","128","51.77"
"""


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def profile(printed, status=0):
        lines = (
            f"#!{sys.executable}",
            "import json, pathlib, sys",
            "pathlib.Path(__file__).with_name('arguments').write_text(json.dumps(sys.argv[1:]))",
            f"print({printed!r})",
            f"sys.exit({status})",
        )
        (tmp_path / "ncu").write_text("\n".join(lines))
        (tmp_path / "ncu").chmod(0o755)
        return ncu.profile(["program", "argument"], KERNELS, METRICS)

    return profile


def test_each_launch_has_its_own_readings_and_the_clocks_are_left_alone(profile, tmp_path):
    assert [[it[metric] for metric in METRICS] for it in profile(REPORT)] == [[83.79, 132], [0.89, 11112], [51.77, 128]]
    arguments = " ".join(json.loads((tmp_path / "arguments").read_text()))
    assert "--clock-control none" in arguments and arguments.endswith(" program argument")
    assert "regex:^(gemm_sm90|deformable_gather)$" in arguments and ",".join(METRICS) in arguments


@pytest.mark.parametrize(
    ("printed", "status", "words"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", 1, "lacks permission"),
        (REPORT + "==ERROR== The application returned an error code (3).", 3, "status 3.*returned an error code"),
        ("==WARNING== No kernels were profiled.", 0, r"saw the launches \[\]"),
        (REPORT.replace("deformable_gather", "gemm_sm90"), 0, "saw the launches"),
        (REPORT.replace("0.89", "n/a"), 0, "no sm__busy.pct for deformable_gather"),
        (REPORT.replace("launch__grid_size", "other"), 0, "no launch__grid_size"),
    ],
    ids=["permission", "program", "no launch", "other launch", "no value", "no metric"],
)
def test_a_bad_run_gives_its_reason_and_no_figure(profile, printed, status, words):
    with pytest.raises(SystemExit, match=words):
        profile(printed, status)


def test_a_missing_ncu_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="ncu is not on the PATH"):
        ncu.profile(["program"], KERNELS, METRICS)


def test_a_new_interpreter_gets_its_arguments_and_its_own_kernel_cache(tmp_path):
    assert fresh.call("os.getenv", "NBKERN_CACHE_DIR", kernel_cache=str(tmp_path)) == str(tmp_path)
