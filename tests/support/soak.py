"""Random calls of every operation, from four threads:  PYTHONPATH=tests python -m support.soak

Every result is judged. The first of a call is held against float64, and the later ones against the first.
"""

import argparse
import collections
import contextlib
import contextvars
import gc
import math
import random
import re
import sys
import threading
import time
import traceback

import numpy as np

import nbkern
from nbkern.runtime.streams import DEFAULT_STREAM
from support import catalog
from support.arrays import place_of
from support.memory import bytes_in_use, python_blocks, resident_bytes
from support.replay import warm
from support.streams import new_stream

CALLS, THREADS = 200_000, 4
SHAPES = 4  # of each kind; a trace binds the fourth
# Calls on the default stream take the short way, so their arrays never leave it.
PLACES = ("default stream", "own stream", "host")
WAYS = {"default stream": 58, "own stream": 12, "host": 4, "capture": 3, "replay": 23}  # in a hundred calls
_ROUNDS = 10  # memory is watched over the later half
_BURST = 8  # calls that a thread queues before it waits for any, and graphs that it keeps
# They read a value on the host, or keep an operand there.
_NOT_CAPTURED = re.compile(r"pack_weight.*|from_.*|to_codes|matmul, in panels")


class Subject:
    """A case with its arrays in each place. All threads share them."""

    def __init__(self, case):
        self.case, self.fault, self._right = case, None, {}
        self.is_captured = not _NOT_CAPTURED.fullmatch(case.recipe.name)
        self._arrays = {place: case.recipe.placed(on_host=place == "host") for place in PLACES}

    def call(self, place, stream=None):
        return self.case.recipe.run(self._arrays[place], stream=stream)

    def judge(self, place, results):
        """Host arrays get other strides on the device, and so perhaps other bits."""
        got = [nbkern.to_host(it) for it in results]
        if (right := self._right.get(place == "host")) is None:
            if not any(_same_bits(got, other) for other in list(self._right.values())):
                self.case.check(*got)
            self._right[place == "host"] = got
        elif self.case.repeats_its_bits:
            assert _same_bits(got, right), "its bits differ from an earlier call's"
        elif not _same_bits(got, right):
            for new, old in zip(map(np.float32, got), map(np.float32, right), strict=True):
                assert np.abs(new - old).max() <= 2**-7 * np.abs(old).max(), "it is far from an earlier call's result"

    @contextlib.contextmanager
    def blamed(self, way):
        """A subject that fails is called no more, so that one run finds all that do."""
        try:
            yield
        except BaseException as error:  # pytest's failures are no Exception
            self.fault = self.fault or f"{self.case.recipe}, {way}: {type(error).__name__}: {error}"[:600]


def _same_bits(first, second):
    return all(one.tobytes() == other.tobytes() for one, other in zip(first, second, strict=True))


class Caller:
    """What one thread does."""

    def __init__(self, device, stream, subjects, seed):
        self._device, self._stream, self._rng = device, stream, random.Random(seed)
        self._subjects, self._captured = subjects, [it for it in subjects if it.is_captured]
        self._graphs = collections.deque(maxlen=_BURST)
        self.counts, self.latest = collections.Counter(), None

    def drawn(self, count):
        ways = self._rng.choices(list(WAYS), list(WAYS.values()), k=count)
        return [(self._rng.choice(self._captured if way not in PLACES else self._subjects), way) for way in ways]

    def make(self, calls, deadline):
        for first in range(0, len(calls), _BURST):
            if time.monotonic() < deadline:
                self._burst(calls[first : first + _BURST])
        self._graphs.clear()

    def _burst(self, calls):
        queued, replayed = [], []
        for subject, way in calls:
            graph = None
            if way == "replay" and self._graphs:
                subject, graph = self._graphs.popleft()
            elif way == "replay":
                way = "capture"
            if subject.fault:
                continue
            self.latest = time.monotonic(), subject, way
            with subject.blamed(way):
                if way in PLACES:
                    queued.append((subject, way, subject.call(way, self._stream if way == "own stream" else None)))
                else:
                    graph = graph or nbkern.capture(subject.call, self._rng.choice(PLACES[:2]))
                    queued.append((subject, way, graph(stream=self._rng.choice((None, self._stream)))))
                    replayed.append((subject, graph))
        for subject, way, results in queued:
            self.latest = time.monotonic(), subject, way
            with subject.blamed(way):
                assert all(place_of(it) == self._device for it in results if isinstance(it, nbkern.DeviceArray))
                subject.judge(way, results)
                self.counts[way] += 1
                for result in () if way in PLACES else results:
                    _wipe(result)
        self._graphs += replayed


def _wipe(array):
    """So that a replay which does nothing is wrong."""
    device, (first, end) = array._allocation.device, array._layout.span
    with device.current():
        if end > first:
            device.clear(array._address + first, end - first, DEFAULT_STREAM)


def _in_threads(callers, calls_by_thread, deadline, patience):
    """The calling thread is the watchdog."""
    threads = {
        threading.Thread(target=contextvars.copy_context().run, args=(it.make, calls, deadline), daemon=True): it
        for it, calls in zip(callers, calls_by_thread, strict=True)
    }
    for thread, caller in threads.items():
        caller.latest = None
        thread.start()
    while running := [thread for thread in threads if thread.is_alive()]:
        running[0].join(0.2)
        for thread in running:
            since, subject, way = threads[thread].latest or (math.inf, None, None)
            if time.monotonic() - since > patience and (frame := sys._current_frames().get(thread.ident)):
                stack = "".join(traceback.format_stack(frame, 8))
                raise TimeoutError(f"A thread hangs at or before {subject.case.recipe}, {way}:\n{stack}")


def soak(device, names, calls=CALLS, shapes=SHAPES, seconds=math.inf):
    """Prints its progress, and gives the faults. It starts no further call `seconds` after compiling."""
    cases, start = [catalog.draw(name, seed) for name in names for seed in range(shapes)], time.monotonic()
    warm([case.recipe for case in cases], from_host=True)
    print(f"\nCompiled after {time.monotonic() - start:.0f} s.", flush=True)
    start, subjects, memory = time.monotonic(), list(map(Subject, cases)), []
    with contextlib.ExitStack() as held:
        streams = [held.enter_context(new_stream()) if device == "gpu" else 2 + at for at in range(THREADS)]
        callers = [Caller(device, stream, subjects, seed) for seed, stream in enumerate(streams)]

        def make(calls_by_thread):
            _in_threads(callers, calls_by_thread, start + seconds, patience=30 if device == "gpu" else 300)
            counts = sum((it.counts for it in callers), collections.Counter())
            memory.append((bytes_in_use(device), python_blocks(), resident_bytes()))
            sizes = "{:,} bytes on the device, {:,} Python blocks, {:,} resident bytes".format(*memory[-1])
            print(f"{counts.total():,} calls after {time.monotonic() - start:.0f} s: {sizes}", flush=True)
            return counts

        each_once = [(it, way) for way in (*PLACES, "capture") for it in subjects if way in PLACES or it.is_captured]
        counts, left = make([each_once[first::THREADS] for first in range(THREADS)]), max(calls - len(each_once), 0)
        gc.freeze()  # or each look at the memory would walk all the cases and plans
        for _ in range(_ROUNDS if left else 0):
            if time.monotonic() < start + seconds:
                counts = make([it.drawn(math.ceil(left / _ROUNDS / THREADS)) for it in callers])
    print(f"Right, of {len(names)} kinds:", ", ".join(f"{counts[way]:,} {way}" for way in WAYS))

    faults = [it.fault for it in subjects if it.fault]
    if counts.total() < calls and not faults:
        faults.append(f"Only {counts.total():,} calls were made in the time given.")
    # The pool may round the spare blocks up. Python's swing by thousands, with the events that arrays hold.
    limits = {"bytes on the device": 2**17, "Python blocks": 25_000, "resident bytes": 64 * 2**20}
    for (what, limit), old, new in zip(limits.items(), memory[len(memory) // 2], memory[-1], strict=True):
        faults += [f"The later half of the calls took {new - old:,} more {what}."] * (new - old > limit)
    return faults


def main():
    parser = argparse.ArgumentParser(description="Makes random calls of every operation, from four threads.")
    parser.add_argument("--only", default="", help="a regular expression for the names in support/catalog.py")
    parser.add_argument("--calls", type=int, default=CALLS)
    parser.add_argument("--seconds", type=float, default=math.inf, help="that the calls may take, after compiling")
    given = parser.parse_args()
    if not (names := [name for name in catalog.KINDS if re.search(given.only, name)]):
        parser.error(f"no call's name matches {given.only!r}")
    with nbkern.options(device="gpu"):
        faults = soak("gpu", names, given.calls, seconds=given.seconds)
    print(*faults[:40], f"{len(faults)} faults.", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
