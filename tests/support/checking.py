"""Runs a product between guard bands and judges it against float64."""

import math

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of

bfloat16 = ml_dtypes.bfloat16
PATHS = ("sm90", "sm80", "portable")


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.1
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def assert_product(got, a, b, *, tf32=False):
    """Integers must be exact. Floats may be off by the result's rounding, and by what a sum of K terms can lose."""
    if got.dtype.kind in "biu":
        wide = got.dtype if got.dtype.kind == "b" else np.uint64
        np.testing.assert_array_equal(got, np.matmul(a.astype(wide), b.astype(wide)).astype(got.dtype), strict=False)
        return
    wide = np.complex128 if got.dtype.kind == "c" else np.float64
    a, b = a.astype(wide), b.astype(wide)
    expected, magnitude = np.matmul(a, b), np.matmul(np.abs(a), np.abs(b))
    result = ml_dtypes.finfo(got.dtype)
    sum_eps = min(float(result.eps), 2.0**-23)
    slack = magnitude * (2.0**-10 if tf32 else (4 + np.sqrt(a.shape[-1])) * sum_eps)
    bound = np.abs(expected) * float(result.eps) * 0.71 + slack + float(result.smallest_subnormal)
    assert got.shape == expected.shape
    wrong = np.argwhere(~(np.abs(got.astype(wide) - expected) <= bound))
    assert not len(wrong), (
        f"{len(wrong)} of {got.size} are wrong; at {wrong[0]}: {got[*wrong[0]]}, not {expected[*wrong[0]]}"
    )


def assert_linear_gradients(grad_x, grad_weight, grad_bias, *, arrays):
    grad, x, weight = arrays
    count = math.prod(x.shape[:-1])
    rows = grad.reshape(count, grad.shape[-1])
    assert_product(grad_x, grad, weight)
    assert_product(grad_weight, rows.T, x.reshape(count, x.shape[-1]))
    assert_product(grad_bias, np.ones(count), rows)


def check_product(device, a, b, *, result=None, layouts=("padded",) * 3, path=None, **keywords):
    """Returns `explain`'s report and the result."""
    shape = np.matmul(np.empty(a.shape, bool), np.empty(b.shape, bool)).shape
    left, right = Guarded.holding(a, layouts[0]), Guarded.holding(b, layouts[1])
    out = Guarded(shape, result or a.dtype, layouts[2])
    report = nbkern.explain(nbkern.matmul, left.array, right.array, out.array, **keywords)
    assert (report.device, place_of(out.array)) == (device, device)
    assert path in (None, report.path)
    assert nbkern.matmul(left.array, right.array, out.array, **keywords) is out.array
    got = out.read()
    assert_product(got, a, b, tf32=keywords.get("tf32", False))
    left.assert_untouched()
    right.assert_untouched()
    return report, got


def aligned(shape, dtype, major):
    """Strides with which the lines of each matrix, rows or columns, start on 16 bytes and end in a gap."""
    size = np.dtype(dtype).itemsize
    lines, length = shape[-2:] if major == "row" else shape[-2:][::-1]
    pitch = (length * size // 16 + 1) * 16
    strides, step = [pitch, size] if major == "row" else [size, pitch], pitch * lines
    for count in shape[-3::-1] if len(shape) > 2 else ():
        strides.insert(0, step)
        step *= count
    return tuple(strides)


def check_shape(device, sizes, dtype=np.float16, *, majors=("row", "row"), batch=(), seed=0, result=None, **keywords):
    m, n, k = sizes
    rng = np.random.default_rng(seed)
    a, b = random_array(rng, (*batch, m, k), dtype), random_array(rng, (*batch, k, n), dtype)
    layouts = aligned(a.shape, dtype, majors[0]), aligned(b.shape, dtype, majors[1]), "padded"
    return check_product(device, a, b, result=result, layouts=layouts, **keywords)


def kernels_of(report):
    return [launch.kernel for launch in report.launches]
