"""Threads that take jobs in order.

ThreadPoolExecutor would refuse jobs once the main thread has ended, and would not survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

Job = Future[None]


class Workers:
    """They start with the first job, and stay."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: SimpleQueue[tuple[Job, Callable[[], None]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def submit(self, work: Callable[[], None]) -> Job:
        with self._lock, contextlib.suppress(RuntimeError):  # Python is exiting, or the system has no more threads
            while self._started < self.count:
                threading.Thread(target=self._serve, name=f"nbkern {self.name}", daemon=True).start()
                self._started += 1
        job: Job = Future()
        if self._started:
            self._queue.put((job, work))
        else:
            _do(job, work)
        return job

    def _serve(self) -> None:
        while True:
            _do(*self._queue.get())


def _do(job: Job, work: Callable[[], None]) -> None:
    if job.set_running_or_notify_cancel():
        try:
            work()
        except BaseException as error:
            job.set_exception(error)
        else:
            job.set_result(None)


def withdraw(jobs: list[Job]) -> None:
    """Returns when none of the jobs is running or ever will."""
    for job in [job for job in jobs if not job.cancel()]:
        job.exception()
