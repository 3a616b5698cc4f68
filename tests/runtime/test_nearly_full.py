"""A device with no room for the scratch that only speeds a call up still runs the call."""

import numpy as np
import pytest
from support.checking import assert_product
from support.products import random_matrices

import nbkern
from nbkern.plan.arithmetic import round_up


@pytest.mark.parametrize("way", ["device arrays", "host arrays", "staged host arrays"])
def test_a_call_does_without_it(device, meter, request, way):
    if "staged" in way:
        request.getfixturevalue("small_buffers")
    x, weight = random_matrices(m=24, k=4000, n=16)
    given = [np.ascontiguousarray(it) if "host" in way else nbkern.to_device(it.copy()) for it in (x, weight.T)]
    report = nbkern.explain(nbkern.linear, *given)
    assert report.scratch
    meter.capacity = meter.used + sum(round_up(it, 256) for it in (*report.uploads.values(), 24 * 16 * 2))
    assert_product(nbkern.to_host(nbkern.linear(*given)), x, weight)
