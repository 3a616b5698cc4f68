"""Random matrices for a small product."""

import numpy as np

import nbkern
from nbkern.runtime.dtypes import as_dtype


def multiplied_each(a, b, c, d, **keywords):
    """`matmul_each` with each of its matrices by name."""
    return tuple(nbkern.matmul_each([a, c], [b, d], **keywords))


def random_matrices(seed=0, m=24, k=40, n=16, dtype="float16"):
    generator = np.random.default_rng(seed)
    stored = as_dtype(dtype, "dtype").numpy
    return generator.standard_normal((m, k)).astype(stored), generator.standard_normal((k, n)).astype(stored)
