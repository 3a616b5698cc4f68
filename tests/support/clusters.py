"""Dask workers in processes of their own, on loopback. They can import this module."""

import contextlib
import os
import signal
import threading

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin

from nbkern.runtime.allocation import Allocation


@contextlib.contextmanager
def cluster(workers, threads=1):
    local = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=workers, threads_per_worker=threads, **local) as started, Client(started) as client:
        yield client


def generated(shape, chunk, seed=0):
    """Small integers, whose sums are exact. Each chunk is made on a worker."""
    return da.random.default_rng(seed).integers(-3, 4, shape, chunks=chunk).astype(np.float16)


def killing_once(chunk, note, at, block_id=None):
    """The first worker to come to the block `at` writes its process id, and dies."""
    if block_id == at and not note.exists():
        note.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


class Peaks(WorkerPlugin):
    """The most bytes that a worker has held in chunks, and in DeviceArrays."""

    name = "peaks"

    def setup(self, worker):
        self.worker, self.held, self.on_device = worker, 0, 0
        sizes, lock, allocate, free = {}, threading.RLock(), Allocation.__init__, Allocation.__del__

        def allocated(allocation, device, size, stream):
            allocate(allocation, device, size, stream)
            with lock:
                sizes[id(allocation)] = size
                self.on_device = max(self.on_device, sum(sizes.copy().values()))

        Allocation.__init__ = allocated
        Allocation.__del__ = lambda allocation: (sizes.pop(id(allocation), 0), free(allocation))

    def transition(self, *_, **__):
        self.held = max(self.held, self.worker.state.nbytes)

    @staticmethod
    def take(dask_worker):
        own = dask_worker.plugins["peaks"]
        found, own.held, own.on_device = (own.held, own.on_device), 0, 0
        return found
