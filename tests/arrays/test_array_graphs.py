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


@pytest.mark.parametrize("read", [bool, float, lambda x: x.item(), lambda x: nbkern.synchronize()])
def test_waiting_for_a_value_is_refused(device, read):
    with pytest.raises(ValueError, match="cannot be captured"):
        nbkern.capture(read, placed(np.array(1.0)))
