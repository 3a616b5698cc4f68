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

PROCESSES = {"memcheck": 3, "racecheck": 9, "synccheck": 3}  # and one for the planted overrun
SECONDS = 120
# nbkern checks each driver call's status itself, and some calls are questions whose answer is an error.
_FLAGS = ["--report-api-errors", "no", "--show-backtrace", "no", "--print-limit", "0"]
_FLAGS += ["--max-connections", "64"]  # by default, only ten runs of the tool can be under way at once
_TOOL_FLAGS = {"memcheck": ["--padding", "1024"], "racecheck": ["--racecheck-report", "analysis"], "synccheck": []}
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
            log.write(f"\nIt was stopped after {seconds:.0f} s.\n")
        log.seek(0)
        return log.read()


def find_tool():
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")


def sanitize(program, device, names, tools=tuple(PROCESSES), seconds=SECONDS):
    """Prints a summary, and gives the findings."""
    plain, planted = [catalog.draw(name).recipe for name in names], catalog.draw("matmul, portable").recipe
    # One lane releases a stage for its warp, and racecheck orders only that lane by it. With debug, all lanes do.
    in_debug = [replace(it, options=it.options | {"debug": True}) for it in plain]
    recipes, start = {tool: in_debug if tool == "racecheck" else plain for tool in tools}, time.monotonic()
    with nbkern.options(device=device):
        replay.warm([planted, *plain, *recipes.get("racecheck", ())])
    print(f"Compiled after {time.monotonic() - start:.0f} s.", flush=True)
    start = time.monotonic()

    def run(tool, job, *arguments):
        command, left = replay.command_for(folder, job, device, *arguments), start + seconds - time.monotonic()
        return _output_of([program, "--tool", tool, *_FLAGS, *_TOOL_FLAGS[tool], *command], left)

    def take_turns(tool):
        """A fault ends its process, so another goes on with the calls that are left."""
        outputs = [run(tool, replay.run_unclaimed, recipes[tool], claims[tool])]
        while replay.STARTING in outputs[-1] and unclaimed(tool) and time.monotonic() < start + seconds:
            outputs.append(run(tool, replay.run_unclaimed, recipes[tool], claims[tool]))
        return [it for output in outputs for it in read_findings(tool, output)], time.monotonic() - start

    def unclaimed(tool):
        return [it.name for it in plain[len(os.listdir(claims[tool])) :]]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1 + sum(PROCESSES.values())) as pool:
        overrun = pool.submit(run, "memcheck", replay.overrun, planted)
        claims = {tool: tempfile.mkdtemp(dir=folder) for tool in tools}
        jobs = {tool: [pool.submit(take_turns, tool) for _ in plain[: PROCESSES[tool]]] for tool in tools}
        findings = []
        for tool in tools:
            found, times = zip(*(job.result() for job in jobs[tool]), strict=True)
            findings += (finding for own in found for finding in own)
            count = f"{len(plain) - len(left := unclaimed(tool))} of {len(plain)} calls"
            print(f"{tool}: {count}, {sum(map(len, found))} findings, {max(times):.0f} s", flush=True)
            findings += [Finding(tool, left[0], f"No process reached {len(left)} calls.")] if left else []
        of_overrun = read_findings("memcheck", overrun.result())

    if not any(finding.text.startswith("Invalid __global__ read") for finding in of_overrun):
        said = "\n".join(finding.text for finding in of_overrun[:2])
        findings.append(Finding("memcheck", "", f"The tool missed a planted overrun, so it proves nothing.\n{said}"))
    _show(findings)
    return findings


def _show(findings, most=8):
    for tool in PROCESSES:
        by_gist = {}
        for finding in findings:
            if finding.tool == tool:
                by_gist.setdefault(finding.gist, []).append(finding)
        for same in list(by_gist.values())[:most]:
            print(f"\n{tool}, {len(same)} times, in {list(dict.fromkeys(it.call for it in same))}:")
            print("\n".join(line[:200] for line in same[0].text.splitlines()[:5]))
        if len(by_gist) > most:
            calls = {finding.call for same in list(by_gist.values())[most:] for finding in same}
            print(f"\n{tool}: {len(by_gist) - most} more distinct findings, in {sorted(calls)}")


def main():
    parser = argparse.ArgumentParser(description="Runs every kernel family under compute-sanitizer.")
    parser.add_argument("--tools", nargs="+", choices=PROCESSES, default=list(PROCESSES))
    parser.add_argument("--only", default="", help="a regular expression for the names in support/catalog.py")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="that the tools may take, after compiling")
    given = parser.parse_args()
    if not (program := find_tool()):
        parser.error("compute-sanitizer is neither on PATH nor in CUDA_HOME; it comes with the CUDA toolkit")
    if not (names := [name for name in catalog.KINDS if re.search(given.only, name)]):
        parser.error(f"no call's name matches {given.only!r}")
    return 1 if sanitize(program, "gpu", names, given.tools, given.seconds) else 0


if __name__ == "__main__":
    sys.exit(main())
