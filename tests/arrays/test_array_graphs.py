"""Array arithmetic inside `capture`."""

import numpy as np
import pytest
from support.arithmetic import assert_as_numpy, placed

import nbkern


def test_a_replay_starts_from_fresh_zeros_and_the_arrays_present_contents(device):
    def step(x):
        total = nbkern.zeros(x.shape)
        total += x[[2, 1, 0]]
        x[0] = 1
        return total.sum(0)

    values = np.arange(48, dtype=np.float32).reshape(3, 16)
    graph = nbkern.capture(step, placed(values))
    assert_as_numpy(device, graph(), values.sum(0))
    assert_as_numpy(device, graph(), values[1:].sum(0) + 1)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_an_assigned_list_is_frozen_with_every_bit(device, dtype):
    x = placed(np.zeros(2, dtype))
    nbkern.capture(x.__setitem__, ..., [2**62 + 1, 1.5])()
    assert_as_numpy(device, x, np.array([2**62 + 1, 1], dtype))


@pytest.mark.parametrize("read", [bool, float, lambda x: x.item(), lambda x: nbkern.synchronize()])
def test_waiting_for_a_value_is_refused(device, read):
    with pytest.raises(ValueError, match=r"(Reading a value .*|synchronize) cannot be captured"):
        nbkern.capture(read, placed(np.array(1.0)))
