"""The gradient of a gathered operand."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.marks import full

import nbkern
from nbkern.ops.gemm.grouped.gathering import add_rows


@pytest.mark.parametrize(
    ("rows", "count", "width", "real", "index", "dtype"),
    [
        (21, 77, 1032, np.float32, np.int64, np.float32),
        full(1, 40, 3, np.float32, np.int32, np.float16),
        full(70, 33, 6, np.float64, np.int16, np.float64),
        full(5, 0, 4, np.float32, np.int64, np.float32),
        full(0, 5, 4, np.float32, np.int64, np.float32),
    ],
)
def test_terms_are_added_in_order_and_bad_indices_add_nothing(device, rows, count, width, real, index, dtype):
    random = np.random.default_rng(0)
    terms, indices = random.standard_normal((count, width)).astype(real), random.integers(-2, rows + 2, count, index)
    if index == np.int64:
        indices[::7] += 2**32
    is_good = (indices >= 0) & (indices < rows)
    terms[~is_good], expected = np.nan, np.zeros((rows, width), real)
    np.add.at(expected, indices[is_good], terms[is_good])
    given = [Guarded.holding(it).array for it in (terms, indices)]
    with nbkern.options(sms=2):
        got = nbkern.to_host(add_rows(*given, rows, dtype))
    np.testing.assert_array_equal(got, expected.astype(dtype), strict=True)
