"""Runs a program under Nsight Compute's `ncu`, and reads the hardware counters of its launches."""

import csv
import os
import shutil
import subprocess
from collections.abc import Sequence

from benchmarks.fresh import ROOT

NO_PERMISSION = "ERR_NVGPUCTRPERM"


def profile(command: Sequence[str], kernels: Sequence[str], metrics: Sequence[str]) -> list[dict[str, float]]:
    """The metrics of each launch. Of the kernels so named, the command must launch just these, in this order."""
    if shutil.which("ncu") is None:
        raise SystemExit("ncu is not on the PATH. It comes with Nsight Compute, in the CUDA toolkit.")
    wanted = "--kernel-name", f"regex:^({'|'.join(dict.fromkeys(kernels))})$", "--metrics", ",".join(metrics)
    form = "--csv", "--page", "raw", "--print-units", "base"
    done = subprocess.run(
        ["ncu", "--clock-control", "none", *wanted, *form, *command],  # by default it changes the card's clocks
        cwd=ROOT,
        env={**os.environ, "LC_ALL": "C"},  # for the decimal point
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout, flush=True)
    lines = done.stdout.splitlines()
    if NO_PERMISSION in done.stdout:
        raise SystemExit(f"ncu lacks permission to read this GPU's counters ({NO_PERMISSION}).")
    if done.returncode:
        errors = [line for line in lines if line.startswith("==ERROR==")]
        raise SystemExit(" ".join([f"ncu ended with status {done.returncode}.", *errors[:2]]))
    launches = [row for row in csv.DictReader(line for line in lines if line.startswith('"')) if row["ID"]]  # no units
    if (seen := [launch["Kernel Name"] for launch in launches]) != list(kernels):
        raise SystemExit(f"ncu saw the launches {seen}, and not {list(kernels)}.")
    return [{metric: _number(launch, metric) for metric in metrics} for launch in launches]


def _number(launch: dict[str, str], metric: str) -> float:
    try:
        return float(launch[metric].replace(",", ""))
    except (KeyError, ValueError):
        raise SystemExit(f"ncu gave no {metric} for {launch['Kernel Name']}.") from None
