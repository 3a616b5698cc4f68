"""Processes of torch.distributed, joined by gloo on loopback. They are slow to start, so many tests share them."""

import datetime
import fcntl
import functools
import importlib.util
import math
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import pytest

import nbkern
from nbkern.launch import cache
from support.processes import environment

TIMEOUT = 280  # seconds for a test, which may compile its kernels


def on_each_rank(body):
    """The test runs in each process of the fixture that it takes first, and gets their mesh in its place."""

    @functools.wraps(body)
    def test(**arguments):
        arguments.pop(body.__code__.co_varnames[0]).run(body, arguments)

    return test


def variables_for(device):
    """The emulator takes the kernels that are quickest to compile, and a GPU its own."""
    arch = {"NBKERN_ARCH": "portable"} if device == "emulator" else {}
    return environment(NBKERN_DEVICE=device, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **arch)


class Ranks:
    def __init__(self, shape, device):
        self._shape, self._device, self._workers = shape, device, {}

    def run(self, body, arguments):
        if not self._workers:
            self._start()
        for pipe in self._workers:
            pipe.send((body.__code__.co_filename, body.__name__, arguments))
        waiting, failures, deadline = list(self._workers), [], time.monotonic() + TIMEOUT
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                if failure := _answer(pipe):
                    failures.append(failure)
                    deadline = min(deadline, time.monotonic() + 3)  # the others may be waiting for this one
        if waiting or failures:
            self.stop()
            pytest.fail(failures[0] if failures else f"No answer in {TIMEOUT} s.", pytrace=False)

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(math.prod(self._shape)):
            ours, theirs = Pipe()
            with theirs:
                call = f"serve({theirs.fileno()}, {rank}, {self._shape}, {self._folder.name!r})"
                command = [sys.executable, "-c", f"from support.ranks import serve; {call}"]
                self._workers[ours] = subprocess.Popen(
                    command, env=variables_for(self._device), pass_fds=[theirs.fileno()]
                )

    def stop(self):
        for pipe, process in self._workers.items():
            process.kill()
            process.wait(30)
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = {}


def _answer(pipe):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return "A process has died."


@functools.cache
def _tests_in(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _in_turn(compile_kernel, folder, *arguments):
    """The processes need the same kernels at the same time. So one compiles each, and the others find it on disk."""
    with open(f"{folder}/compiling", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return compile_kernel(*arguments)


def serve(descriptor, rank, shape, folder):
    """The mesh is on the CPU, where gloo has every collective. nbkern still runs its kernels on a GPU, if asked."""
    import torch.distributed as dist

    cache._find_or_compile = functools.partial(_in_turn, cache._find_or_compile, folder)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, math.prod(shape), rank)
    mesh, pipe = dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :]), Connection(descriptor)
    while pipe.poll(3600):
        path, name, arguments = pipe.recv()
        try:
            with nbkern.options(sms=4):
                getattr(_tests_in(path), name).__wrapped__(mesh, **arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are no Exceptions
            pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")
