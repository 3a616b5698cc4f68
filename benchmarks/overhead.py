"""What a call costs beside its kernel: host time, the first call of a process, and memory."""

import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import nbkern
from benchmarks import fresh, harness
from benchmarks.figures import Figure, Figures

BURST = 100  # calls between waits: too few to fill the launch queue, which would make the host wait for the GPU
BURSTS = 400  # a host's speed can swing by half from one burst to the next
FIRST_CALL_TARGETS = {"empty": 4.0, "warm": 0.3}  # seconds
LINEAR = "nbkern.linear(a, b, bias)"
MEMORY_CALLS = 10_000
MEMORY_STEP = 1_000
FLAT_MIB = 2.0  # of growth over the second half of the calls; the first half fills the bounded caches


Measured = tuple[Figures, Mapping[str, Any]]  # with the details


def repeated_calls() -> dict[str, Callable[[], torch.Tensor]]:
    """Each checked once."""
    a, b, c = (torch.randn(256, 256, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    calls = {
        "torch.mm(a, b)": lambda: torch.mm(a, b),
        "nbkern.matmul(a, b)": lambda: nbkern.matmul(a, b),
        "torch.mm(a, b, out=c)": lambda: torch.mm(a, b, out=c),
        "nbkern.matmul(a, b, out=c)": lambda: nbkern.matmul(a, b, out=c),
    }
    for call in calls.values():
        c.fill_(float("nan"))
        torch.testing.assert_close(call().double(), a.double() @ b.double(), rtol=2**-7, atol=0.1)
    bias = torch.randn(256, dtype=torch.bfloat16, device="cuda")
    calls[LINEAR] = lambda: nbkern.linear(a, b, bias, activation="relu")
    expected = torch.addmm(bias.double(), a.double(), b.double().T).relu()
    torch.testing.assert_close(calls[LINEAR]().double(), expected, rtol=2**-7, atol=0.1)
    return calls


def host_microseconds(calls: Mapping[str, Callable[[], Any]], burst: int, bursts: int) -> dict[str, list[float]]:
    """For each call of each burst. The contenders take shuffled turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(bursts):
        for name, call in random.sample(list(calls.items()), len(calls)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            samples[name].append((time.perf_counter() - start) / burst * 1e6)
    return samples


def host_time() -> Measured:
    samples = host_microseconds(repeated_calls(), BURST, BURSTS)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    print("Host time of a repeated call, median (quartiles):")
    for name, times in samples.items():
        low, _, high = statistics.quantiles(times, n=4)
        print(f"  {name:<28}{medians[name]:6.1f} µs ({low:.1f} to {high:.1f})", flush=True)
    found = {f"{LINEAR} over matmul": Figure(medians[LINEAR] / medians["nbkern.matmul(a, b)"], "times")}
    for arguments in ("(a, b)", "(a, b, out=c)"):
        theirs, ours = medians[f"torch.mm{arguments}"], medians[f"nbkern.matmul{arguments}"]
        found[f"matmul{arguments}"] = Figure(theirs / ours, target=1.0, peer="torch.mm", microseconds=ours)
    return found, medians


def first_call() -> Measured:
    print("First call in a new process:")
    found, results = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for cache, target in FIRST_CALL_TARGETS.items():  # the first fills the folder for the second
            phases = results[cache] = fresh.call("benchmarks.first_call.phases", cache, kernel_cache=folder)
            found[f"{cache} cache"] = Figure(phases["import nbkern"] + phases["call"], "s", target)
            print(f"  {cache} cache: " + ", ".join(f"{name} {it:.3f}" for name, it in phases.items()), flush=True)
    return found, results


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory() -> Measured:
    largest = 1024
    a, b = (torch.randn(largest * largest, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    sizes = random.Random(0)
    readings: dict[str, list[float]] = {"host": [], "GPU": []}
    for call in range(1, MEMORY_CALLS + 1):
        step = 1 if call % 4 == 0 else 8  # one call in four has rows that TMA cannot take, and needs scratch memory
        m, n, k = (sizes.randrange(8, largest + 1, step) for _ in range(3))
        nbkern.matmul(a[: m * k].view(m, k), b[: k * n].view(k, n))
        if call % MEMORY_STEP == 0:
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            readings["host"].append(resident_mib())
            readings["GPU"].append((total - free) / 2**20)
    print(f"MiB in use after each {MEMORY_STEP:,} of {MEMORY_CALLS:,} calls of changing shapes:")
    found = {}
    for name, values in readings.items():
        print(f"  {name:<5}" + " ".join(f"{value:.1f}" for value in values))
        growth = values[-1] - values[len(values) // 2 - 1]
        found[f"{name} memory's growth over the second half"] = Figure(growth, "MiB", FLAT_MIB)
    return found, readings


SUITES = {"host-time": host_time, "first-call": first_call, "memory": memory}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [repeated_calls] if suite == "host-time" else []


def main() -> None:
    parser = harness.argument_parser(__doc__, SUITES)
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        found, details = SUITES[name]()
        harness.publish(path, facts, found, details=details)


if __name__ == "__main__":
    main()
