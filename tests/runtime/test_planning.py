"""What the planner is told, and when it is asked again."""

import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import Guarded

import nbkern
from nbkern.launch import call, entry, plans
from nbkern.launch.memo import Memo
from nbkern.plan import dtypes
from nbkern.plan.layout import Layout

SQUARE = np.zeros((8, 8), np.float16)


@pytest.fixture
def full_calls(monkeypatch):
    made = []
    monkeypatch.setattr(entry, "Call", lambda *args: made.append(None) or call.Call(*args))
    return made


def test_device_layouts_reach_the_planner_as_they_are_and_host_ones_packed(probe):
    odd = Guarded((3, 5), "float16", "misaligned").array[::-1]
    probe(odd, Guarded((3, 5), "float32", "byte_swapped").array, np.empty((5, 6), ">f2").T[::2])
    probe(SQUARE[::2].T, [1, 2])
    first, second = probe.requests
    assert first.inputs == (
        Layout((3, 5), (-10, 2), dtypes.float16, 1),
        Layout((3, 5), (20, 4), dtypes.float32, 16, True),
    )
    assert first.out == Layout.contiguous((3, 5), dtypes.float16)
    assert second.inputs == (Layout((8, 4), (2, 16), dtypes.float16), Layout((2,), (8,), dtypes.int64))


def test_new_arrays_of_known_layouts_take_the_short_way(probe, full_calls):
    for _ in range(3):
        probe(nbkern.to_device(SQUARE), nbkern.to_device(SQUARE))
    assert len(full_calls) == len(probe.requests) == 1


def test_host_arrays_reuse_the_plan(probe):
    for _ in range(3):
        probe(SQUARE.copy(), SQUARE.copy())
    assert len(probe.requests) == 1


def test_whatever_could_change_the_plan_is_planned_anew(probe, monkeypatch):
    wide = nbkern.to_device(np.zeros((8, 16), np.float16))
    a = wide[:, :8]
    for other in (a, wide[:, 8:], wide[:, 1:9], wide[:, ::2], wide[:7, :8], nbkern.to_device(SQUARE.view(np.int16))):
        probe(a, other)
    assert len(probe.requests) == 5  # the second differs from the first in its address alone
    with nbkern.options(arch="sm80"):
        probe(a, a)
    monkeypatch.setenv("NBKERN_ARCH", "portable")
    probe(a, a)
    assert [request.arch for request in probe.requests[5:]] == ["sm80", "portable"]


@pytest.mark.parametrize("put", [np.asarray, nbkern.to_device])
@pytest.mark.parametrize("settings", [(1, True, 1.0), (0.0, -0.0), ((1, 2), (True, 2)), ([1], [1])])
def test_settings_that_are_equal_but_not_the_same_reach_the_planner(probe, put, settings):
    a = put(SQUARE)
    for setting in settings:
        probe(a, a, setting=setting)
    assert [repr(request.settings[0]) for request in probe.requests] == list(map(repr, settings))


def test_overlap_is_found_at_every_call(probe, monkeypatch):
    whole, b, used = nbkern.to_device(np.zeros((24, 8), np.float16)), nbkern.to_device(SQUARE), []
    monkeypatch.setattr(plans, "load", lambda *_: ((lambda *_, told=probe.requests[-1]: used.append(told), None),))
    for start in (0, 0, 1, 8, 15, 16, 8, 0):
        probe(b, whole[8:16], whole[start : start + 8])
    assert [request.out_overlaps_input for request in used] == [False, False, True, True, True, False, True, False]


def test_no_array_is_kept_after_its_call(probe):
    arrays = [nbkern.to_device(SQUARE), SQUARE.copy()]
    arrays += [probe(arrays[0], arrays[0]), probe(arrays[1], arrays[0]), probe(arrays[1], arrays[1])]
    references = [weakref.ref(array) for array in arrays]
    gc.disable()
    try:
        arrays.clear()
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()


def test_the_memo_drops_its_oldest_entry():
    memo = Memo(3)
    for key in (0, 1, 2, 1, 3):
        memo.put(key, -key)
    assert [memo.get(key) for key in range(4)] == [None, -1, -2, -3]


def test_threads_may_fill_a_memo_together():
    class Yielding(int):
        """As a key that holds a config or a card, which Python code compares."""

        __hash__ = int.__hash__

        def __eq__(self, other):
            time.sleep(1e-5)
            return int(self) == int(other)

    def fill(seed):
        for key in random.Random(seed).choices(range(5), k=300):
            memo.put(Yielding(key), key)

    memo = Memo(3)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert len(memo) == 3 and all(memo.get(key) == key for key in memo)


def test_the_kind_of_the_result_is_outs_then_the_first_device_operands(probe):
    on_device = nbkern.to_device(SQUARE)
    assert type(probe(SQUARE, SQUARE)) is np.ndarray
    assert type(probe(SQUARE, on_device)) is nbkern.DeviceArray
    assert type(probe(on_device, on_device, SQUARE.copy())) is np.ndarray
    assert type(probe(2.0, SQUARE)) is np.float64
    torch = pytest.importorskip("torch")
    assert type(probe(SQUARE, torch.zeros(2))) is torch.Tensor
    assert type(probe(torch.zeros(2), on_device)) is nbkern.DeviceArray
