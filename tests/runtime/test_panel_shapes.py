"""Seeded random calls under random limits."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import assert_product, random_array

import nbkern


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(12, 80))])
def test_any_shapes_layouts_and_places_under_any_limit(device, meter, small_buffers, seed):
    rng = np.random.default_rng(seed)
    batch = rng.integers(1, 4, rng.integers(3))
    m, n, k = rng.integers(2, 5), rng.integers(2, 14), rng.integers(100, 200)
    if seed % 2:
        m, k = k, m
    a_batch, b_batch = (np.where(rng.random(len(batch)) < 0.3, 1, batch)[rng.integers(2) :] for _ in "ab")
    a, b = (random_array(rng, tuple(map(int, shape)), "f4") for shape in ((*a_batch, m, k), (*b_batch, k, n)))

    on_host = [index != rng.integers(6) for index in range(3)]
    on_host[int(seed % 2 == 0)] = True  # a large one
    layouts = [str(rng.choice(LAYOUTS if is_host else LAYOUTS[:8])) for is_host in on_host]
    left, right = (Guarded.holding(x, layouts[at], on_host=on_host[at]) for at, x in enumerate((a, b)))
    out = Guarded((a @ b).shape, "float32", layouts[2], on_host=on_host[2])
    host_bytes = sum(x.nbytes for x, is_host in zip((a, b, a @ b), on_host, strict=True) if is_host)
    limit, before = max(2_600, int(host_bytes * rng.uniform(0.4, 0.9))), meter.used

    with nbkern.options(memory_limit=limit):
        nbkern.matmul(left.array, right.array, out.array)
    assert meter.peak - before <= limit and meter.used == before
    assert_product(out.read(), a, b)
    left.assert_untouched()
    right.assert_untouched()
