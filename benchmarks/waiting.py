"""How long Llama-8B's four products wait for the compiler at changing row counts, in a new process with no cache.

The suite two-cores is not part of a whole run. It needs no GPU: it waits for `explain`, on the emulator.
"""

import argparse
import gc
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nbkern
from benchmarks import figures, fresh
from benchmarks.figures import Figure, Figures

WEIGHTS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
COUNTS, MOST_ROWS, EARLY = 1000, 8192, 20
WAIT = 0.2  # seconds: a call that takes longer has waited. Loading a kernel takes far less, and compiling one more
TARGETS = {"cold": (8.0, 0.0), "precompiled": (0.0, 0.0), "two-cores": (None, None)}  # seconds in all, and late


def row_counts() -> list[int]:
    return random.Random(0).sample(range(1, MOST_ROWS + 1), COUNTS)


def operands(make: Callable[[int, int], Any]) -> list[tuple[Any, Any]]:
    return [(make(MOST_ROWS, inputs), make(outputs, inputs)) for outputs, inputs in WEIGHTS]


def seconds_of(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def collector_pauses() -> list[float]:
    """Gathers the long ones from now on. Beside PyTorch, a full collection takes long enough to count as a wait."""
    pauses, start = [], 0.0

    def note(phase: str, _: Any) -> None:
        nonlocal start
        if phase == "start":
            start = time.perf_counter()
        elif (seconds := time.perf_counter() - start) > WAIT / 2:
            pauses.append(seconds)

    gc.callbacks.append(note)
    return pauses


def on_gpu(precompiles: bool) -> dict[str, Any]:
    import torch

    pairs = operands(lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device="cuda"))
    torch.empty(2**32, dtype=torch.uint8, device="cuda")  # the allocator keeps it, so no result waits for cudaMalloc
    sets, found = [[(x[:rows], weight) for x, weight in pairs] for rows in row_counts()], {"calls": []}
    if precompiles:
        found["precompile"] = seconds_of(nbkern.precompile, nbkern.linear, (it for layer in sets for it in layer))
    pauses = collector_pauses()
    for layer in sets:
        torch.cuda.synchronize()
        found["calls"].append([seconds_of(nbkern.linear, *it) for it in layer])
    found["full collections of garbage"] = sum(pauses, 0.0)
    for x, weight in (it for layer in sets[-EARLY:] for it in layer):
        expected = x[-16:].double() @ weight[-256:].double().T
        torch.testing.assert_close(nbkern.linear(x, weight)[-16:, -256:].double(), expected, rtol=2**-7, atol=0.5)
    return found


def on_two_cores() -> dict[str, Any]:
    import ml_dtypes
    import numpy as np

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with nbkern.options(device="emulator"):
        pairs = operands(lambda *shape: nbkern.to_device(np.zeros(shape, ml_dtypes.bfloat16)))
        calls = [[seconds_of(nbkern.explain, nbkern.linear, x[:rows], w) for x, w in pairs] for rows in row_counts()]
    return {"calls": calls}


def waited(layers: Sequence[Sequence[float]]) -> float:
    return sum((seconds for layer in layers for seconds in layer if seconds > WAIT), 0.0)


def measure(suite: str) -> Figures:
    function, *arguments = ("on_two_cores",) if suite == "two-cores" else ("on_gpu", suite == "precompiled")
    with tempfile.TemporaryDirectory() as folder:
        measured = fresh.call(f"benchmarks.waiting.{function}", *arguments, kernel_cache=folder)
    calls, (in_all, late) = measured.pop("calls"), TARGETS[suite]
    waits = (f"{seconds:.1f} s at {place}" for place, it in enumerate(calls, 1) for seconds in it if seconds > WAIT)
    print("Waits, by the row count's place:", ", ".join(waits) or "none")
    return {
        **{name: Figure(seconds, "s") for name, seconds in measured.items()},
        "waiting in all": Figure(waited(calls), "s", in_all),
        f"waiting after {EARLY} row counts": Figure(waited(calls[EARLY:]), "s", late),
        f"longest call after {EARLY} row counts": Figure(max(map(max, calls[EARLY:])), "s"),
        "host time of all calls": Figure(sum(map(sum, calls)), "s"),
    }


def rehearsals(_: str) -> list[Any]:
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--suites", nargs="+", choices=TARGETS, default=["cold", "precompiled"])
    chosen, facts = parser.parse_args(), {"cores": str(len(os.sched_getaffinity(0)))}
    print(figures.describe(facts))
    for suite in chosen.suites:
        print(f"\n{suite}", flush=True)
        found = figures.show(measure(suite))
        if chosen.json:
            figures.write(chosen.json.with_stem(f"{chosen.json.stem}-{suite}"), facts, found)


if __name__ == "__main__":
    main()
