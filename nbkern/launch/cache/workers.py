"""Compiles kernels side by side. Numba compiles one at a time, so each takes a process.

The workers are forks. They inherit users' functions, closures and notebook cells, which could not be pickled, and they
import no `__main__`. They never touch the GPU.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import signal
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

from nbkern.launch import cache
from nbkern.launch.cache import Build
from nbkern.plan.image import KernelImage

_PR_SET_PDEATHSIG = 1

_inherited: Sequence[Build] = ()  # in a worker


def compile_side_by_side(builds: Sequence[Build]) -> Iterator[None]:
    """Yields as each kernel enters the cache. A kernel that does not compile raises as it would in a call."""
    count = min(len(os.sched_getaffinity(0)), len(builds))
    left = dict(enumerate(builds))
    if count > 1 and not multiprocessing.current_process().daemon:  # which may have no children
        for place in _compile_in_workers(builds, count):
            del left[place]
            yield
    for build in left.values():
        cache.get_image(*build)
        yield


def _compile_in_workers(builds: Sequence[Build], count: int) -> Iterator[int]:
    """Gives the places of those that worked."""
    cache.load_compiler()  # once, for all of them
    keepers = [cache.keeper(*build) for build in builds]
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (builds, os.getpid()))
    try:
        with warnings.catch_warnings():  # Python and JAX warn of their threads, which a worker never meets
            warnings.filterwarnings("ignore", ".*fork")
            places = {pool.submit(_compile, place): place for place in range(len(builds))}
        for done in as_completed(places):
            if done.exception() is None:
                keepers[places[done]](done.result())
                yield places[done]
    finally:
        pool.shutdown(cancel_futures=True)


def _start(builds: Sequence[Build], parent: int) -> None:
    global _inherited
    _inherited = builds
    gc.freeze()  # the parent's garbage may own memory or events on the GPU
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took effect
        os._exit(1)


def _compile(place: int) -> KernelImage:
    return cache.get_image(*_inherited[place])
