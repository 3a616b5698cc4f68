"""The emulator's speed and memory on fp16 matmul, with every check on. It needs no GPU and no PyTorch."""

import argparse
import platform
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import nbkern
from benchmarks import figures, fresh
from benchmarks.figures import Figure

TARGET_SECONDS, TARGET_MIB = 3.0, 1024
SIZE, REPEATS = 256, 3


def time_product(m: int, k: int, n: int, config: nbkern.GemmConfig) -> float:
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    nbkern.explain(nbkern.matmul, a, b, config=config)  # compiles
    start = time.perf_counter()
    result = nbkern.matmul(a, b, config=config)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), rtol=2**-10, atol=2**-10)
    return seconds


def proc_field(file: str, name: str) -> str | None:
    lines = (line.partition(":") for line in Path("/proc", file).read_text().splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), None)


def measure(sms: int) -> dict[str, tuple[Any, ...]]:
    """The fields of each figure. For a new process with an empty kernel cache, so that the compiler's memory counts."""
    with nbkern.options(device="emulator", arch="sm90", sms=sms):
        config = nbkern.explain(nbkern.matmul, *[np.zeros((SIZE, SIZE), np.float16)] * 2).config
        first, *later = (time_product(SIZE, SIZE, SIZE, config) for _ in range(1 + REPEATS))
        peak_kib = int(proc_field("self/status", "VmHWM").split()[0])  # getrusage would count the parent's too
        return {
            "first call": (first, "s"),  # it decodes the PTX
            "later calls": (statistics.median(later), "s", TARGET_SECONDS),
            "ten times K": (time_product(SIZE, 10 * SIZE, SIZE, config), "s"),
            "ten times M": (time_product(10 * SIZE, SIZE, SIZE, config), "s"),
            "peak memory": (peak_kib / 1024, "MiB", TARGET_MIB),
        }


def rehearsals(_: None) -> list[Any]:
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--sms", nargs="+", type=int, default=[132, 4], help="of the emulated cards")
    chosen, found = parser.parse_args(), {}
    processor = proc_field("cpuinfo", "model name") or platform.machine()
    facts = {"processor": processor, "Python": platform.python_version(), "NumPy": np.__version__}
    print(figures.describe(facts))
    for sms in chosen.sms:
        with tempfile.TemporaryDirectory() as folder:
            its = fresh.call("benchmarks.emulator.measure", sms, kernel_cache=folder)
        found |= figures.show({f"{sms} SMs, {name}": Figure(*fields) for name, fields in its.items()})
    if chosen.json:
        figures.write(chosen.json, facts, found)


if __name__ == "__main__":
    main()
