"""Random calls of every operation, from four threads on four streams."""

import contextlib
import contextvars
import random
import sys
import threading
import time
import traceback
from dataclasses import dataclass

import pytest
from support import catalog
from support.arrays import place_of
from support.memory import bytes_in_use, python_blocks, resident_bytes
from support.replay import warm
from support.streams import new_stream

import nbkern

THREADS = 4
# Arrays on the thread's own stream; arrays that stay on the default one, whose calls take the short way; NumPy's.
PLACES = {"own stream": 8, "default stream": 1, "host": 1}


@dataclass(frozen=True)
class Size:
    calls: int
    shapes: int  # of each kind
    checks_one_in: int
    patience: float  # seconds for which a thread may make no progress


SIZES = {"gpu": Size(20_000, 5, 40, 30), "emulator": Size(len(catalog.KINDS), 1, 1, 300)}


class Subject:
    """A case with its arrays in each place. All threads share them."""

    def __init__(self, case):
        self.case = case
        self.arrays = {place: case.recipe.placed(on_host=place == "host") for place in PLACES}

    def call(self, device, place, stream, is_checked):
        results = self.case.recipe.run(self.arrays[place], stream=stream if place == "own stream" else None)
        assert all(place_of(result) == device for result in results if isinstance(result, nbkern.DeviceArray))
        if is_checked:
            self.case.check(*map(nbkern.to_host, results))
        return results


def draw_calls(subjects, size):
    """For each thread, a list of (subject, place, is_checked). Every subject comes equally often."""
    rng = random.Random(0)
    order = [subjects[at % len(subjects)] for at in range(size.calls)]
    rng.shuffle(order)
    places = rng.choices(list(PLACES), list(PLACES.values()), k=size.calls)
    calls = [(*pair, rng.randrange(size.checks_one_in) == 0) for pair in zip(order, places, strict=True)]
    return [calls[first::THREADS] for first in range(THREADS)]


def distinct(calls_by_thread):
    """Each thread's calls without their repeats. One call of each subject is checked."""
    seen = set()

    def is_first(subject):
        return subject not in seen and not seen.add(subject)

    pairs = (dict.fromkeys(call[:2] for call in calls) for calls in calls_by_thread)
    return [[(subject, place, is_first(subject)) for subject, place in own] for own in pairs]


def run_in_threads(device, streams, calls_by_thread, patience):
    """The calling thread is the watchdog."""
    latest, faults, start = {}, [], threading.Barrier(THREADS)

    def work(stream, calls):
        start.wait()
        for subject, place, is_checked in calls:
            latest[threading.get_ident()] = time.monotonic(), subject, place
            try:
                results = subject.call(device, place, stream, is_checked)
            except BaseException as error:
                faults.append(f"{subject.case.recipe} on the {place}: {type(error).__name__}: {error}")
                if len(faults) > 20:
                    return
        nbkern.to_host(results[0])

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(work, *own), daemon=True)
        for own in zip(streams, calls_by_thread, strict=True)
    ]
    for thread in threads:
        thread.start()
    while running := [thread for thread in threads if thread.is_alive()]:
        running[0].join(0.2)
        for ident, (since, subject, place) in list(latest.items()):
            if time.monotonic() - since > patience and (frame := sys._current_frames().get(ident)):
                stack = "".join(traceback.format_stack(frame, 6))
                pytest.fail(f"A thread hangs at or before {subject.case.recipe} on the {place}:\n{stack}")
    assert not faults, "\n".join(dict.fromkeys(fault[:600] for fault in faults))


@pytest.mark.full
def test_random_calls_from_four_threads_are_right_and_memory_stays_flat(device):
    size, start = SIZES[device], time.monotonic()
    groups = [[catalog.draw(name, seed) for seed in range(size.shapes)] for name in catalog.KINDS]
    warm([[case.recipe for case in group] for group in groups], from_host=True)
    print(f"\nCompiled after {time.monotonic() - start:.0f} s.", flush=True)
    calls = draw_calls([Subject(case) for group in groups for case in group], size)
    with contextlib.ExitStack() as held:
        streams = [held.enter_context(new_stream()) if device == "gpu" else 2 + at for at in range(THREADS)]
        run_in_threads(device, streams, distinct(calls), size.patience)
        run_in_threads(device, streams, calls, size.patience)
        # The float64 references take tens of megabytes of their own, so memory is watched without them.
        before = bytes_in_use(device), python_blocks(), resident_bytes()
        run_in_threads(device, streams, [[(*call[:2], False) for call in own] for own in calls], size.patience)
        after = bytes_in_use(device), python_blocks(), resident_bytes()
    on_device, blocks, resident = (new - old for old, new in zip(before, after, strict=True))
    checked = sum(is_checked for own in calls for _, _, is_checked in own)
    print(
        f"Twice {size.calls:,} calls, {checked} checked, after {time.monotonic() - start:.0f} s. "
        f"Growth: {on_device:,} bytes on the device, {blocks:,} Python blocks, {resident:,} resident bytes."
    )
    assert on_device <= 0
    assert blocks < 5000  # a quarter of an object for each call on the GPU
    assert resident < 64 * 2**20
