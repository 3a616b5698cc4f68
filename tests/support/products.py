"""Random matrices for a small product."""

import numpy as np

from nbkern.runtime.dtypes import as_dtype


def random_matrices(seed=0, m=24, k=40, n=16, dtype="float16"):
    generator = np.random.default_rng(seed)
    stored = as_dtype(dtype, "dtype").numpy
    return generator.standard_normal((m, k)).astype(stored), generator.standard_normal((k, n)).astype(stored)
