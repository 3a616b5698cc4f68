"""A float32 product of Dask arrays in host chunks, on two workers with one GPU, against the same graph with CuPy.

The clock runs from the call until the workers hold every chunk of the result, in host memory. The operands' chunks are
either on both workers, or on one each, from where Dask must first send them. Ratios are CuPy's time over nbkern's.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, futures_of, wait

import nbkern
from benchmarks.figures import Figure, Figures

TARGET, SIZE, CHUNK, WORKERS = 1.5, 32768, 8192, 2
SAMPLES = 64  # rows, and as many columns
TOLERANCE = 2e-5  # of the largest sum. TF32 would err by ten times that

Product = Callable[[da.Array, da.Array], da.Array]


def with_cupy(a: da.Array, b: da.Array) -> da.Array:
    return da.blockwise(_cupy_block, "ij", a, "ik", b, "kj", meta=a._meta)


def _cupy_block(row: Sequence[Any], column: Sequence[Any]) -> Any:
    """The sum stays on the GPU. Each thread has a stream, so that its transfers overlap the others' products."""
    import cupy

    with cupy.cuda.Stream.ptds:
        products = (cupy.asarray(a) @ cupy.asarray(b) for a, b in zip(row, column, strict=True))
        total = next(products)
        for product in products:
            total += product
        return cupy.asnumpy(total)


CONTENDERS: Mapping[str, Product] = {"CuPy": with_cupy, "nbkern": nbkern.matmul}


def measure(client: Client, size: int, chunk: int, rounds: int) -> tuple[Figures, dict[str, Any]]:
    """The figures, and the seconds of each run. Every result is checked."""
    generator = da.random.default_rng(0)
    a, b = client.persist([generator.random((size, size), np.float32, chunks=chunk) - np.float32(0.5) for _ in "ab"])
    sample = slice(None, None, size // SAMPLES + 1)
    rows, columns = dask.compute(a[sample], b[:, sample])
    expected = rows.astype(np.float64) @ columns.astype(np.float64)

    def run(name: str, copies: int) -> float:
        client.replicate(futures_of([a, b]), copies)
        start = time.perf_counter()
        wait(c := CONTENDERS[name](a, b).persist())
        seconds = time.perf_counter() - start
        error = np.abs(c[sample, sample].compute() - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} is WRONG: an error of {error:.3g}, over {TOLERANCE:.3g}")
        print(f"{name:<8}{copies} of each chunk{seconds:>8.2f} s   error {error:.1e}", flush=True)
        _forget(client, c)
        return seconds

    for name in CONTENDERS:  # kernels, pools and pinned buffers
        run(name, WORKERS)
    found, details = {}, {}
    for case, copies, count in (("chunks on both workers", WORKERS, rounds), ("chunks on one worker each", 1, 1)):
        times = [{name: run(name, copies) for name in CONTENDERS} for _ in range(count)]
        theirs, ours = (statistics.median(it[name] for it in times) for name in CONTENDERS)
        found[case] = Figure(theirs / ours, target=TARGET, peer="CuPy", microseconds=ours * 1e6)
        details[case] = times
    return found, details


def _forget(client: Client, array: da.Array) -> None:
    """Or the next run would find its result there."""
    keys = {it.key for it in futures_of(array)}
    client.cancel(array)
    while keys & client.who_has().keys():
        time.sleep(0.01)


def rehearsals(_: None) -> list[Callable[[], None]]:
    def one_task() -> None:
        chunks = [nbkern.empty((CHUNK, CHUNK))] * (SIZE // CHUNK)
        nbkern.matmul(np.concatenate(chunks, 1), np.concatenate(chunks, 0))

    return [lambda: nbkern.precompile(one_task, [()])]


def main() -> None:
    from benchmarks import harness  # which imports PyTorch, and the workers import this module

    parser = harness.argument_parser(__doc__)
    parser.add_argument("--size", type=int, default=SIZE)
    parser.add_argument("--chunk", type=int, default=CHUNK)
    parser.add_argument("--threads", type=int, default=4, help="of each worker")
    parser.add_argument("--rounds", type=int, default=3)
    chosen = parser.parse_args()
    facts = harness.environment() | {"Dask": dask.__version__}
    multiprocessing.current_process().daemon = False  # as it is in a whole run, where it could then start no workers
    local = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with (
        dask.config.set({"distributed.scheduler.active-memory-manager.start": False}),  # it would drop the copies
        LocalCluster(n_workers=WORKERS, threads_per_worker=chosen.threads, **local) as cluster,
        Client(cluster) as client,
        nbkern.options(device="gpu"),
    ):
        found, details = measure(client, chosen.size, chosen.chunk, chosen.rounds)
    harness.publish(chosen.json, facts, found, seconds=details)


if __name__ == "__main__":
    main()
