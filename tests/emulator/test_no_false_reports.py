"""The real kernels give no report and the same bits, at every stage count and under many orders of events."""

import pytest
from support.checking import assert_product
from support.products import random_matrices

import nbkern
from nbkern import GemmConfig

SEEDS = 20
# On two SMs each block takes several tiles, and the deepest ring wraps twice.
A, B = random_matrices(m=256, k=520, n=248)
KERNELS = {
    "multicast": ("sm90", {"tile": (128, 128, 64), "cluster": (2, 1), "ping_pong": False, "schedule": "tiles"}, 6),
    "ping-pong": ("sm90", {"tile": (64, 128, 64), "cluster": (1, 1), "ping_pong": True, "schedule": "tiles"}, 8),
    "stream-k": ("sm90", {"tile": (192, 96, 64), "cluster": (1, 1), "ping_pong": False, "schedule": "stream_k"}, 5),
    "cp.async": ("sm80", {"tile": (128, 128, 32), "schedule": "tiles"}, 6),
}


def check(kernel, stages, seeds, debug=False):
    arch, settings, _ = KERNELS[kernel]
    results = set()
    for seed in seeds:
        with nbkern.options(device="emulator", arch=arch, sms=2, seed=seed, debug=debug):
            result = nbkern.matmul(A, B, config=GemmConfig(stages=stages, swap=False, **settings))
        results.add(result.tobytes())
    assert len(results) == 1
    assert_product(result, A, B)


@pytest.mark.parametrize(("kernel", "stages"), [("multicast", 1), ("multicast", 3), ("ping-pong", 2), ("cp.async", 3)])
def test_a_few_seeds(kernel, stages):
    check(kernel, stages, range(1, 4))


def test_waits_that_time_out():
    check("multicast", 3, range(1, 3), debug=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kernel", "stages"), [(name, stages) for name, (*_, most) in KERNELS.items() for stages in range(1, most + 1)]
)
def test_every_stage_count(kernel, stages):
    check(kernel, stages, range(SEEDS))
