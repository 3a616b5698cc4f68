"""The processes of a whole run. They are forked from one that has imported PyTorch and never uses the GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MOST_WORKERS = 16

_forking = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Suite:
    """Its module has `main()`, and `rehearsals(suite)`: calls that between them need all of the suite's kernels."""

    module: str
    part: str | None = None  # for the module's --suites, if it has several
    takes_seconds: bool = True
    takes_seed: bool = False
    seed: int | None = None  # for its --seed and its `rehearsals`, in place of its own
    is_host_timed: bool = False
    uses_gpu: bool = True
    slow_imports: tuple[str, ...] = ()

    @property
    def benchmark(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.benchmark, self.part)))


def warm(suites: Sequence[Suite], log: Path, time_limit: float) -> bool:
    """Fills the kernel cache from all cores at once. After a failure, a kernel is only compiled later."""
    log.write_text("")
    taken = _forking.Array("i", len(suites))  # rehearsals of each suite, or -1 once all are
    count = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    # Each begins at another suite, since neighbouring cases often need the same kernel.
    firsts = (worker * len(suites) // count for worker in range(count))
    workers = [_start(log, _rehearse, suites, first, taken) for first in firsts]
    deadline = time.monotonic() + time_limit
    return all([_finish(worker, deadline - time.monotonic()) for worker in workers])


class Benchmark:
    """A process for some suites of one module. It imports what they need at once, and then waits for its turn."""

    def __init__(self, suites: Sequence[Suite], folder: Path, seconds: float | None) -> None:
        self.name = suites[0].benchmark
        self.uses_gpu = any(suite.uses_gpu for suite in suites)
        self.is_host_timed = any(suite.is_host_timed for suite in suites)
        self.log = folder / f"{self.name}.log"
        self.log.write_text("")
        self._turn, self._give_turn = _forking.Pipe(duplex=False)
        self._process = _start(self.log, self._measure, suites, folder, seconds)

    def start(self) -> None:
        self._give_turn.send(None)

    def finish(self, time_limit: float) -> bool:
        """Whether all went well. The process is gone when this returns."""
        return _finish(self._process, time_limit)

    def _measure(self, suites: Sequence[Suite], folder: Path, seconds: float | None) -> bool:
        module = importlib.import_module(suites[0].module)
        for name in suites[0].slow_imports:
            importlib.import_module(name)
        parent = os.getppid()
        while not self._turn.poll(1.0):
            if os.getppid() != parent:
                return False

        def measure(suite: Suite) -> Any:
            sys.argv = [suite.module, "--json", str(folder / f"{self.name}.json")]
            sys.argv += ["--suites", suite.part] if suite.part else []
            sys.argv += ["--seconds", str(seconds)] if seconds and suite.takes_seconds else []
            sys.argv += [] if suite.seed is None else ["--seed", str(suite.seed)]
            return module.main()

        return all([_attempt(suite.name, functools.partial(measure, suite)) for suite in suites])


def _rehearse(suites: Sequence[Suite], first: int, taken: Any) -> bool:
    os.environ["NBKERN_COMPILE_CORES"] = "3"  # too few for work in the background: the other cores are busy

    def rehearse(at: int) -> bool:
        seed = () if suites[at].seed is None else (suites[at].seed,)
        calls = list(importlib.import_module(suites[at].module).rehearsals(suites[at].part, *seed))

        def make(index: int) -> None:
            calls[index]()  # what it gives is no exit status

        indices = claims(at, len(calls))
        return not all([_attempt(f"{suites[at].name} {index}", functools.partial(make, index)) for index in indices])

    def claims(at: int, count: int) -> Iterable[int]:
        while True:
            with taken.get_lock():
                if (index := taken[at]) < 0 or not count:
                    return
                taken[at] = index + 1 if index + 1 < count else -1
            yield index

    order = (at for at in (*range(first, len(suites)), *range(first)) if taken[at] >= 0)
    return all([_attempt(suites[at].name, functools.partial(rehearse, at)) for at in order])


def _attempt(title: str, action: Callable[[], Any]) -> bool:
    """Whether it ended with no exception and no exit status."""
    start, failed, reason = time.monotonic(), True, ""
    try:
        failed = bool(action())
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reason = f": {error}" if isinstance(error, SystemExit) else f": {type(error).__name__}: {error}"
    print(f"{title} {'FAILED' if failed else 'ended'} after {time.monotonic() - start:.1f} s{reason}\n", flush=True)
    return not failed


def reasons_in(log: Path) -> list[str]:
    """The first line of each distinct exception that ended an attempt."""
    text = log.read_text(encoding="utf-8", errors="replace")
    return list(dict.fromkeys(re.findall(r" FAILED after [\d.]+ s: (.+)", text)))


def _start(log: Path, work: Callable[..., bool], *arguments: Any) -> Any:
    def logged() -> None:
        with log.open("a", buffering=1, encoding="utf-8") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
            with contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
                raise SystemExit(not _attempt("The process", lambda: not work(*arguments)))

    process = _forking.Process(target=logged, daemon=True)
    process.start()
    return process


def _finish(process: Any, time_limit: float) -> bool:
    process.join(max(time_limit, 0))
    if process.is_alive():
        process.kill()
        process.join()
    return process.exitcode == 0
