"""`nbkern.capture`: the host time of a replay, and memory over many captures that are dropped."""

import gc
import statistics
from typing import Any

import numpy as np
import torch

import nbkern
from benchmarks import harness, overhead
from benchmarks.figures import Figure, Figures

TARGET = 10.0  # µs
WIDTH, LAYERS, CAPTURES = 256, 32, 10_000
BURST, BURSTS = 10, 200


def model(layers: int) -> tuple[Any, list[Any]]:
    """Each layer rolls the columns by one."""
    x = np.random.default_rng(0).standard_normal((8, WIDTH)).astype(np.float16)
    roll = np.roll(np.eye(WIDTH, dtype=np.float16), 1, axis=0)
    return nbkern.to_device(x), [nbkern.to_device(roll) for _ in range(layers)]


def step(x: Any, weights: list[Any]) -> Any:
    for weight in weights:
        x = nbkern.linear(x, weight)
    return x


def check(result: Any, x: Any, weights: list[Any]) -> None:
    np.testing.assert_array_equal(nbkern.to_host(result), np.roll(nbkern.to_host(x), len(weights), axis=1))


def replay() -> Figures:
    operands = model(LAYERS)
    graph = nbkern.capture(step, *operands)
    calls = {f"a replay of {LAYERS} products": graph, "the same, uncaptured": lambda: step(*operands)}
    samples = overhead.host_microseconds(calls, BURST, BURSTS)
    check(graph(), *operands)
    return {
        name: Figure(statistics.median(samples[name]), "µs", TARGET if it is graph else None)
        for name, it in calls.items()
    }


def memory() -> Figures:
    operands, readings = model(2), []
    for _ in range(2):
        for _ in range(CAPTURES // 2):
            result = nbkern.capture(step, *operands)()
        check(result, *operands)
        gc.collect()
        readings.append((overhead.resident_mib(), -torch.cuda.mem_get_info()[0] / 2**20))
    return {
        f"{place} growth over the second half": Figure(after - before, "MiB", overhead.FLAT_MIB)
        for place, before, after in zip(("host", "device"), *readings, strict=True)
    }


SUITES = {"replay": replay, "memory": memory}


def rehearsals(_: str) -> list[harness.Rehearsal]:
    return [lambda: step(*model(1))]


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        harness.publish(path, facts, SUITES[name]())


if __name__ == "__main__":
    main()
