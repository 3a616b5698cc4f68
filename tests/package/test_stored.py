"""What users have stored must open in every later release. So the file beside this one is never made again."""

import pickle
from pathlib import Path

import numpy as np

import nbkern


def test_a_pickled_weight_and_array(device):
    stored = pickle.loads(Path(__file__).with_name("stored.pickle").read_bytes())
    codes, scales = np.arange(128).reshape(2, 64) * 7 % 16, np.array([[0.5, 2], [1, 0.25]])
    assert stored["weight"].shape == (64, 2)
    np.testing.assert_array_equal(
        nbkern.to_host(stored["weight"].T.unpack(np.float16)), (codes - 8) * scales.repeat(32, 1)
    )
    np.testing.assert_array_equal(nbkern.to_host(stored["array"]), np.float16([[0, 1, 2], [3, 4, 5]]), strict=True)
