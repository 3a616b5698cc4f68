"""Rounding to FP8 by looking numbers up among the codes. ml_dtypes does not saturate, and may round a float64 twice."""

import numpy as np


def magnitudes(dtype):
    """Those that are finite, in the order of their codes."""
    codes = np.arange(128, dtype=np.uint8).view(dtype)
    return codes[np.isfinite(codes)].astype(np.float64)


def ties(dtype):
    return np.convolve(magnitudes(dtype), [0.5, 0.5], "valid")


def nearest(x, dtype):
    """As float64. It saturates, and a tie goes to the even code."""
    x = np.asarray(x, np.float64)
    down, up = (ties(dtype).searchsorted(np.abs(x), side) for side in ("left", "right"))
    return np.where(np.isnan(x), np.nan, np.copysign(magnitudes(dtype)[np.where(down % 2, up, down)], x))
