"""Operands for array arithmetic, and NumPy as its judge."""

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(it) for it in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]


def corner_values(dtype):
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        ends = [float(it) for it in (info.max, -info.max, info.smallest_subnormal)]
        return np.array([0.0, -0.0, 1, -1, 0.5, 2.5, -3, 7, np.inf, -np.inf, np.nan, *ends]).astype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array([it for it in (0, 1, 2, 7, 12, 65, -1, -2, -9, info.min, info.max) if it >= info.min], dtype)


def drawn_values(rng, shape, dtype, corners=0.1):
    """Small numbers, with this share of corner values among them."""
    plain = rng.standard_normal(shape) * 4
    plain = plain > 0 if dtype.kind == "b" else np.abs(plain) if dtype.kind == "u" else plain
    rare = rng.choice(corner_values(dtype), shape)
    return np.where(rng.random(shape) < corners, rare, np.asarray(plain).astype(dtype))


def placed(values, layout="contiguous"):
    return Guarded.holding(values, layout).array


def assert_as_numpy(device, found, expected, units=0, note=""):
    """Floats may differ by so many units of the last place."""
    assert place_of(found) == device
    found, expected = nbkern.to_host(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
    if expected.dtype not in FLOATS:
        np.testing.assert_array_equal(found, expected, note)
        return
    info = ml_dtypes.finfo(expected.dtype)
    slack = {"rtol": units * float(info.eps), "atol": units * float(info.smallest_subnormal)}
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), **slack, err_msg=note)


def on_host(function, *values, **keywords):
    with np.errstate(all="ignore"):
        return function(*values, **keywords)
