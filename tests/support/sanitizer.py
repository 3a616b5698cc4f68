"""Runs every kernel family under compute-sanitizer:  PYTHONPATH=tests python -m support.sanitizer

The tool hangs under pytest-xdist, so each run of it is a plain process, which finds its kernels compiled.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import nbkern
from support import catalog, replay
from support.processes import environment

PROCESSES = {"memcheck": 2, "racecheck": 7, "synccheck": 2}  # and one for the planted overrun
# nbkern checks each driver call's status itself, and some calls are questions whose answer is an error.
_FLAGS = ["--report-api-errors", "no", "--show-backtrace", "no", "--print-limit", "0"]
_FLAGS += ["--max-connections", "64"]  # by default, only ten runs of the tool can be under way at once
_TOOL_FLAGS = {"memcheck": ["--padding", "1024"], "racecheck": ["--racecheck-report", "analysis"], "synccheck": []}
# Their warps read a stage with ordinary loads before one lane releases it, so racecheck takes them with debug=True.
_READ_BY_ALL_LANES = re.compile(r"backward(, varlen|, deterministic|, wide|, renormalized)?|deformable, (ragged )?tma")
_PREFIX = "========="
_NO_FINDING = re.compile(r"COMPUTE-SANITIZER|(ERROR|RACECHECK) SUMMARY")


@dataclass(frozen=True)
class Finding:
    tool: str
    call: str  # the latest that had started
    text: str

    @property
    def gist(self):
        """The same for each thread, address and count."""
        return re.sub(r"0x[0-9a-f]+|\(\d+,\d+,\d+\)|[\d,]+ (hazards|bytes)", "#", self.text)


def read_findings(tool, output):
    """A finding is an unindented line of the tool's with the indented ones below it."""
    blocks, call, counted = [], "", None
    for line in output.splitlines():
        text = line.removeprefix(_PREFIX).removeprefix(" ")
        if line.startswith(replay.STARTING):
            call = line.removeprefix(replay.STARTING)
        elif summary := re.search(r"SUMMARY: (\d+)", line):
            counted = int(summary[1])
        elif not line.startswith(_PREFIX) or not text.strip() or _NO_FINDING.match(text):
            continue
        elif text.startswith(" ") and blocks:
            blocks[-1][1].append(text)
        else:
            blocks.append((call, [text]))
    findings = [Finding(tool, call, "\n".join(lines)) for call, lines in blocks]
    if counted is None or (counted and not findings):
        findings.append(Finding(tool, call, "The tool gave no summary, or counted findings that it did not show."))
    if replay.FINISHED not in output.splitlines():
        own = [line for line in output.splitlines() if not line.startswith((_PREFIX, replay.STARTING))]
        findings.append(Finding(tool, call, "\n".join([f"The process did not get past {call!r}.", *own[-3:]])))
    return findings


def _output_of(command, seconds):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(command, env=environment(), stdout=log, stderr=log, start_new_session=True)
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)  # the tool and the process under it
            child.wait()
            log.write(f"\nIt was stopped after {seconds} s.\n")
        log.seek(0)
        return log.read()


def find_tool():
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")


def sanitize(program, device, names, tools=tuple(PROCESSES), seconds=65):
    """Prints a summary, and gives the findings."""
    recipes, planted = [catalog.draw(name).recipe for name in names], catalog.draw("matmul, portable").recipe
    in_debug = {
        it.name: replace(it, options=it.options | {"debug": True})
        for it in recipes
        if _READ_BY_ALL_LANES.fullmatch(it.name)
    }
    with nbkern.options(device=device):
        replay.warm([[recipe] for recipe in (*in_debug.values(), *recipes, planted)])

    def shares_of(tool):
        its = [in_debug.get(it.name, it) for it in recipes] if tool == "racecheck" else recipes
        return [its[at :: PROCESSES[tool]] for at in range(PROCESSES[tool])][: len(recipes)]

    def run(tool, job, argument):
        command, start = replay.command_for(folder, job, device, argument), time.monotonic()
        output = _output_of([program, "--tool", tool, *_FLAGS, *_TOOL_FLAGS[tool], *command], seconds)
        return read_findings(tool, output), output.count(replay.STARTING), time.monotonic() - start

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(12, len(os.sched_getaffinity(0)))) as pool:
        overrun = pool.submit(run, "memcheck", replay.overrun, planted)
        jobs = {tool: [pool.submit(run, tool, replay.run_each, share) for share in shares_of(tool)] for tool in tools}
        outcomes = {tool: [job.result() for job in jobs[tool]] for tool in tools}
        of_overrun = overrun.result()[0]

    findings = []
    if not any(finding.text.startswith("Invalid __global__ read") for finding in of_overrun):
        said = "\n".join(finding.text for finding in of_overrun[:2])
        findings.append(Finding("memcheck", "", f"The tool missed a planted overrun, so it proves nothing.\n{said}"))
    for tool, runs in outcomes.items():
        found, started, times = zip(*runs, strict=True)
        findings += (finding for own in found for finding in own)
        print(f"{tool}: {sum(started)} of {len(recipes)} calls, {sum(map(len, found))} findings, {max(times):.0f} s")
    _show(findings)
    return findings


def _show(findings, most=8):
    for tool in PROCESSES:
        by_gist = {}
        for finding in findings:
            if finding.tool == tool:
                by_gist.setdefault(finding.gist, []).append(finding)
        for same in list(by_gist.values())[:most]:
            print(f"\n{tool}, {len(same)} times, first in {same[0].call!r}:")
            print("\n".join(line[:200] for line in same[0].text.splitlines()[:5]))
        if len(by_gist) > most:
            calls = {finding.call for same in list(by_gist.values())[most:] for finding in same}
            print(f"\n{tool}: {len(by_gist) - most} more distinct findings, in {sorted(calls)}")


def main():
    parser = argparse.ArgumentParser(description="Runs every kernel family under compute-sanitizer.")
    parser.add_argument("--tools", nargs="+", choices=PROCESSES, default=list(PROCESSES))
    parser.add_argument("--only", default="", help="a regular expression for the names in support/catalog.py")
    parser.add_argument("--seconds", type=float, default=65, help="that each process may take")
    given = parser.parse_args()
    if not (program := find_tool()):
        parser.error("compute-sanitizer is neither on PATH nor in CUDA_HOME; it comes with the CUDA toolkit")
    if not (names := [name for name in catalog.KINDS if re.search(given.only, name)]):
        parser.error(f"no call's name matches {given.only!r}")
    return 1 if sanitize(program, "gpu", names, given.tools, given.seconds) else 0


if __name__ == "__main__":
    sys.exit(main())
