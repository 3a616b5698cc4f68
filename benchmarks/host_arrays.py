"""NumPy in, NumPy out: nbkern.matmul against CuPy's asnumpy(asarray(a) @ asarray(b)), on the host's clock.

Every call makes a fresh result. Ratios are CuPy's time over nbkern's. Other work on the machine's cores lowers them.
"""

import functools
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import cupy
import numpy as np

import nbkern
from benchmarks import harness
from benchmarks.figures import Figure, Figures
from nbkern.launch.panels import split
from nbkern.runtime import staging

TARGET, TARGET_SIZE, SMALL_SIZE = 2.0, 8192, 128
DTYPES = "float16", "float32"
MIB = 2**20

_limits = itertools.count(2**50)  # never reached; plans are kept by their limit, so each variant gets its own

Product = Callable[[Any, Any], Any]


def with_cupy(a: Any, b: Any) -> Any:
    return cupy.asnumpy(cupy.asarray(a) @ cupy.asarray(b))


def tuned(module: Any, name: str, value: Any) -> Product:
    limit = next(_limits)

    def product(a: Any, b: Any) -> Any:
        with mock.patch.object(module, name, value), nbkern.options(memory_limit=limit):
            return nbkern.matmul(a, b)

    return product


def variants() -> dict[str, Product]:
    """Each changes one setting."""
    now = staging.pool
    usual = {"copiers": now.copiers.count, "touchers": now.touchers.count, "buffer_bytes": now.buffer_bytes}
    changes = {"copiers": (4, 12, 16), "touchers": (1, 8), "buffer_bytes": (2 * MIB, 4 * MIB, 16 * MIB)}
    found = {
        f"{name}={value:,}": tuned(staging, "pool", staging.Pool(**usual | {name: value}))
        for name, values in changes.items()
        for value in values
    }
    found["no first touch"] = tuned(staging.Staging, "touch", lambda *_: None)
    return found | {f"panels of {size} MiB": tuned(split, "PANEL_BYTES", size * MIB) for size in (64, 256, 1024)}


def unstaged(a: Any, b: Any) -> Any:
    usual, staging.STAGED_BYTES = staging.STAGED_BYTES, 2**62
    try:
        return nbkern.matmul(a, b)
    finally:
        staging.STAGED_BYTES = usual


def measure(size: int, dtype: str, contenders: Mapping[str, Product], rounds: int) -> dict[str, list[float]]:
    """Checks each contender's whole result against float64, then gives the seconds of its calls."""
    generator = np.random.default_rng(0)
    a, b = ((generator.random((size, size), np.float32) - 0.5).astype(dtype) for _ in "ab")
    expected = cupy.asarray(a).astype(np.float64) @ cupy.asarray(b).astype(np.float64)
    tolerance = max(2 * float(np.finfo(dtype).eps), 1e-4) * float(abs(expected).max())
    for name, product in contenders.items():
        worst = float(abs(cupy.asarray(product(a, b)) - expected).max())
        if not worst <= tolerance:
            raise SystemExit(f"{name} is WRONG at {dtype} {size}: an error of {worst:.3g}, over {tolerance:.3g}")
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            start = time.perf_counter()
            result = contenders[name](a, b)
            seconds[name].append(time.perf_counter() - start)
            del result  # freeing it is timed for neither
    return seconds


def report(
    found: Figures, details: dict[str, Any], size: int, dtype: str, contenders: Mapping[str, Product], rounds: int
) -> None:
    case = f"{dtype} {size}³"
    details[case] = seconds = measure(size, dtype, {"CuPy": with_cupy, "nbkern": nbkern.matmul, **contenders}, rounds)
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = statistics.median(seconds["CuPy"]) / median
        print(f"{case:<16}{name:<26}{median * 1e3:>10.2f}{min(times) * 1e3:>10.2f}{ratio:>8.2f}", flush=True)
        if name == "nbkern":
            target = TARGET if size == TARGET_SIZE else None
            found[case] = Figure(ratio, target=target, peer="CuPy", microseconds=median * 1e6)


def rehearsals(_: None) -> list[harness.Rehearsal]:
    def rehearse(size: int, dtype: str) -> None:
        nbkern.matmul(*np.zeros((2, size, size), dtype))

    cases = [*itertools.product([TARGET_SIZE], DTYPES), (SMALL_SIZE, "float32")]
    return [functools.partial(rehearse, *case) for case in cases]


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--size", type=int, default=TARGET_SIZE)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sweep", action="store_true", help="also vary the staging's settings, and try small sizes")
    chosen = parser.parse_args()
    facts, found, details = harness.environment(), {}, {}
    print(f"CuPy {cupy.__version__}, NumPy {np.__version__}, {len(os.sched_getaffinity(0))} cores")
    print(f"{'case':<16}{'contender':<26}{'median ms':>10}{'least ms':>10}{'ratio':>8}")
    run, others = functools.partial(report, found, details), variants() if chosen.sweep else {}
    for dtype in chosen.dtypes:
        run(chosen.size, dtype, others, chosen.rounds)
    if not chosen.sweep:
        run(SMALL_SIZE, "float32", {}, 3 * chosen.rounds)
    for size in (SMALL_SIZE, 512, 1024, 1536, 2048) if chosen.sweep else ():
        staged = tuned(staging, "STAGED_BYTES", 0)
        run(size, "float32", {"never staged": unstaged, "always staged": staged}, 3 * chosen.rounds)
    harness.publish(chosen.json, facts, found, seconds=details)


if __name__ == "__main__":
    main()
