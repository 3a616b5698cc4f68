"""Random matrices, and their products checked against float64."""

import numpy as np

from nbkern.runtime.dtypes import as_dtype

ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}


def random_matrices(seed=0, m=24, k=40, n=16, dtype="float16"):
    generator = np.random.default_rng(seed)
    stored = as_dtype(dtype, "dtype").numpy
    return generator.standard_normal((m, k)).astype(stored), generator.standard_normal((k, n)).astype(stored)


def assert_product(result, a, b):
    """Within one rounding to the result's type, plus a float32 sum's error."""
    a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
    expected = a @ b
    assert result.shape == expected.shape
    bound = ROUNDING[result.dtype.name] * (np.abs(expected) + 2.0**-14) + 2.0**-18 * (np.abs(a) @ np.abs(b))
    error = np.abs(np.asarray(result).astype(np.float64) - expected)
    assert np.all(error <= bound), f"{np.sum(~(error <= bound))} wrong elements; the largest error is {np.max(error)}"
