"""`quantize` by its formulas in float64, and a check of every bit against them."""

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of
from support.fp8 import nearest

E4M3, E5M2, INT8 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8
LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}
SINGLE = np.finfo(np.float32)


def spread_values(shape, dtype, seed=0):
    """Of many magnitudes, so that a wrong block's scale shows, and subnormal codes are used."""
    rng = np.random.default_rng(seed)
    return np.asarray(rng.standard_normal(shape) * 2.0 ** rng.uniform(-12, 6, shape)).astype(dtype)


def reference(x, dtype, block):
    """The values in float64, and the scales. A quotient in float64 rounds to float32 as the exact one does."""
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
        if block is None:
            largest = np.abs(wide).max(initial=0)
        else:
            largest, sizes = np.abs(wide), [size or length for size, length in zip(block, x.shape[-2:], strict=True)]
            for axis, size in zip((-2, -1), sizes, strict=True):
                largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], size), axis)
        scales = np.clip(largest / LARGEST[dtype], float(SINGLE.smallest_normal), float(SINGLE.max))
        scales = np.select([largest == 0, np.isfinite(largest)], [1, scales], np.nan).astype(np.float32)
        each = scales
        if block is not None:
            each = scales[..., np.arange(x.shape[-2])[:, None] // sizes[0], np.arange(x.shape[-1]) // sizes[1]]
        quotients = wide / each
    if x.dtype != np.float64:
        quotients = quotients.astype(np.float32)
    if dtype == INT8:
        return np.nan_to_num(np.rint(np.clip(quotients, -127, 127))) + 0.0, scales
    return nearest(quotients, dtype), scales


def assert_same_numbers(got, expected):
    """Any NaN will do for a NaN, but a zero has a sign."""
    with np.errstate(invalid="ignore"):
        got, expected = np.asarray(got).astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def assert_quantized(values, scales, x, dtype, block):
    assert (values.dtype, scales.dtype) == (dtype, np.float32)
    expected_values, expected_scales = reference(x, dtype, block)
    assert_same_numbers(scales, expected_scales)
    assert_same_numbers(values, expected_values)


def check(device, x, dtype, block, layout="contiguous", out_layout="contiguous"):
    """Runs it between guard bands. Gives the report, the values and the scales."""
    given, out = Guarded.holding(x, layout), Guarded(x.shape, dtype, out_layout)
    report = nbkern.explain(nbkern.quantize, given.array, dtype, block=block, out=out.array)
    values, scales = nbkern.quantize(given.array, dtype, block=block, out=out.array)
    assert values is out.array
    assert (report.device, place_of(scales)) == (device, device)
    given.assert_untouched()
    results = out.read(), nbkern.to_host(scales)
    assert_quantized(*results, x, dtype, block)
    return report, *results
