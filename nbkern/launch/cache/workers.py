"""Compiles kernels side by side. Numba compiles one at a time, so each takes a process.

The workers are forks. They inherit users' functions, closures and notebook cells, which could not be pickled, and they
import no `__main__`. They never touch the GPU.

They end with their work or with the process, and leave Ctrl-C to it. Processes that share a cache folder, as
`torchrun`'s ranks do, take turns by the file `nbkern-workers.lock`.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import cast

from nbkern.launch import cache
from nbkern.launch.cache import Build
from nbkern.runtime.cores import cores_for_compiling

_PR_SET_PDEATHSIG = 1
_MOST_SECONDS = 120  # in the background, where nobody would notice a fork that inherited a taken lock


def compile_side_by_side(builds: Mapping[bytes, Build]) -> Iterator[None]:
    """Yields as each kernel enters the cache. A kernel that does not compile raises as it would in a call."""
    with ExitStack() as held:
        with suppress(OSError):  # a folder that cannot be written shares nothing
            held.enter_context(_turn(1 + zlib.crc32(b"".join(sorted(builds)))))  # every rank may want the same
        left = dict(enumerate(builds.values()))
        for place in _compile_in_workers(list(left.values()), cores_for_compiling()):
            del left[place]
            yield
        for build in left.values():
            cache.get_image(*build)
            yield


def compile_in_background(builds: Sequence[Build], cores: int) -> Thread | None:
    """Gives a thread that lives as long as the work. Whatever fails is left to the call that needs it."""
    parent = os.getpid()
    try:
        with _forking():
            if not (child := os.fork()):
                try:
                    _start(parent)
                    _work_in_background(builds, cores)
                finally:
                    os._exit(0)
        (reaper := Thread(target=_reap, args=(child,), name="nbkern compiling", daemon=True)).start()
    except (OSError, RuntimeError):  # no more processes or threads, or Python is exiting
        return None
    return reaper


def _work_in_background(builds: Sequence[Build], cores: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in os.listdir("/proc/self/fd"):  # or a pipe, socket or lock that the parent closes would stay open
        os.dup2(nothing, int(descriptor))
    sys.stdout = sys.stderr = None  # a notebook's would show their unflushed text twice
    os.nice(10)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    with _turn(0):
        signal.alarm(_MOST_SECONDS)
        tempfile.tempdir = str(cache.folder() / "nbkern-workers.tmp")  # those that die with their parent leave files
        shutil.rmtree(tempfile.tempdir, ignore_errors=True)
        os.mkdir(tempfile.tempdir)
        list(_compile_in_workers(builds, cores, fewest=1))
        os.rmdir(tempfile.tempdir)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):  # the program may reap all its children
        os.waitpid(child, 0)


@contextmanager
def _turn(number: int) -> Iterator[None]:
    """Of the processes that share the cache, one at a time holds each number."""
    cache.folder().mkdir(parents=True, exist_ok=True)
    with open(cache.folder() / "nbkern-workers.lock", "a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, number)
        yield


def _compile_in_workers(builds: Sequence[Build], cores: int, fewest: int = 2) -> Iterator[int]:
    """Gives the places of those that worked."""
    missing = [place for place, build in enumerate(builds) if cache.key_if_missing(*build)]
    if (count := min(cores, len(missing))) < fewest:
        return
    cache.load_compiler()  # once, for all of them
    keepers = {place: cache.keeper(*builds[place]) for place in missing}
    with ExitStack() as held:
        free: list[Connection] = []
        with suppress(OSError), _forking():  # the system has no more processes, so fewer do the work
            while len(free) < count:
                free.append(_new_worker(builds, held))
        busy: dict[Connection, int] = {}
        while busy or (free and missing):
            if free and missing:
                with suppress(OSError):  # it has died
                    (worker := free.pop()).send(missing[0])
                    busy[worker] = missing.pop(0)
                continue
            place = busy.pop(worker := cast(Connection, wait(busy)[0]))
            try:
                image = worker.recv()
            except (EOFError, OSError):
                continue
            free.append(worker)
            if image:
                keepers[place](image)
                yield place


def _new_worker(builds: Sequence[Build], held: ExitStack) -> Connection:
    """Each has a pipe of its own. A pool's shared one would hang for ever on half an answer from a killed worker."""
    ours, theirs = map(held.enter_context, multiprocessing.Pipe())
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(os.getpid(), builds, theirs))
    process.start()
    held.callback(process.join)
    held.callback(process.kill)
    theirs.close()
    return ours


def _serve(parent: int, builds: Sequence[Build], pipe: Connection) -> None:
    _start(parent)
    while True:
        build, image = builds[pipe.recv()], None
        with suppress(Exception):  # the parent meets it again, and raises it
            image = cache.get_image(*build)
        pipe.send(image)


@contextmanager
def _forking() -> Iterator[None]:
    """The forks start with signals blocked: the parent answers Ctrl-C, and only it may run the program's handlers."""
    process = multiprocessing.current_process()
    mask, is_daemon = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()), process.daemon
    try:
        process.daemon = False  # multiprocessing denies a daemon children lest they outlive it, which these cannot
        with warnings.catch_warnings():  # Python and JAX warn of their threads, which a worker never meets
            warnings.filterwarnings("ignore", ".*fork")
            yield
    finally:
        process.daemon = is_daemon
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(parent: int) -> None:
    cache.leave_warning_to_parent()
    gc.freeze()  # the parent's garbage may own memory or events on the GPU
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took effect
        os._exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
