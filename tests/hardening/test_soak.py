import itertools

import numpy as np
import pytest
from support import catalog, soak
from support.replay import Recipe

import nbkern


@pytest.mark.full
def test_random_calls_from_four_threads_are_right_and_memory_stays_flat(device):
    sizes = {} if device == "gpu" else {"calls": 0, "shapes": 1}  # each kind once, in each way
    assert not (faults := soak.soak(device, catalog.KINDS, **sizes)), "\n".join(faults)


@pytest.mark.full
@pytest.mark.parametrize(("trouble", "fault"), [(None, None), ("bits", "bits differ"), ("leak", "bytes on the device")])
def test_the_soak_finds_what_is_planted(device, monkeypatch, trouble, fault):
    x, calls, kept = np.arange(4, dtype=np.float32), itertools.count(), []

    def add(x, stream=None):
        kept.append(nbkern.empty(1024) if trouble == "leak" else None)
        return nbkern.to_device(x) + (2.0 if trouble == "bits" and next(calls) == 50 else 1.0)

    case = catalog.Case(Recipe("", add, {"x": x}), lambda got: np.testing.assert_array_equal(got, x + 1))
    monkeypatch.setitem(catalog.KINDS, "planted", lambda rng: case)
    faults = soak.soak(device, ["planted"], calls=200, shapes=1)
    assert [fault in it for it in faults] == [True] * bool(trouble), faults
