"""The row operations by their formulas in float64, and checks against them."""

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of


def run(device, function, *arrays, shape=None, dtype=None, layout="contiguous", out_layout="contiguous", **keywords):
    """Between guard bands. Gives the report and the results. `layout` is that of every input."""
    held = []

    def place(x):
        if not isinstance(x, np.ndarray):
            return x
        held.append(Guarded.holding(x, layout))
        return held[-1].array

    out = Guarded(arrays[0].shape if shape is None else shape, dtype or arrays[0].dtype, out_layout)
    given = [*map(place, arrays)], {name: place(x) for name, x in keywords.items()} | {"out": out.array}
    report, results = nbkern.explain(function, *given[0], **given[1]), function(*given[0], **given[1])
    first, *others = results if isinstance(results, tuple) else (results,)
    assert first is out.array and (report.device, report.path, place_of(first)) == (device, "portable", device)
    for guarded in held:
        guarded.assert_untouched()
    return report, out.read(), *map(nbkern.to_host, others)


def assert_rounded(got, expected, magnitude):
    """Off by the result's rounding, and by a few of the arithmetic's on terms of this magnitude."""
    result = ml_dtypes.finfo(got.dtype)
    slack = 8 * min(float(result.eps), 2.0**-23) * magnitude + float(result.smallest_subnormal)
    assert got.shape == expected.shape
    wrong = np.argwhere(
        ~(np.abs(got.astype(np.float64) - expected) <= np.abs(expected) * float(result.eps) / 2 + slack)
    )
    assert not len(wrong), f"{len(wrong)} are wrong; at {wrong[0]}: {got[*wrong[0]]}, not {expected[*wrong[0]]}"


def assert_normalized(function, results, x, weight=None, bias=None, *, eps=None, residual=None):
    centers = function is nbkern.layer_norm
    total = x.astype(np.float64) + (0 if residual is None else residual.astype(np.float64))
    rows = total - total.mean(-1, keepdims=True) * centers
    rows /= np.sqrt((rows**2).mean(-1, keepdims=True) + ((1e-5 if centers else 1e-6) if eps is None else eps))
    weight, bias = (default if it is None else it.astype(np.float64) for it, default in ((weight, 1), (bias, 0)))
    assert [it.dtype for it in results] == [x.dtype] * (1 + (residual is not None))
    assert_rounded(results[0], rows * weight + bias, (np.abs(rows) + centers) * np.abs(weight) + np.abs(bias))
    if residual is not None:
        assert_rounded(results[1], total, np.abs(total))


def check_norm(device, function, *arrays, layout="contiguous", out_layout="contiguous", **keywords):
    report, *results = run(device, function, *arrays, layout=layout, out_layout=out_layout, **keywords)
    assert_normalized(function, results, *arrays, **keywords)
    return report


def tables(rows, half, dtype=np.float32):
    angles = np.arange(rows)[:, None] * 100.0 ** -np.linspace(0, 1, half) + 0.3
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def assert_turned(got, x, cos, sin, positions=None, *, interleaved=False, layout="bhsd"):
    """A pair is a complex number."""
    half, tokens = cos.shape[1], x.shape[-2 if layout == "bhsd" else -3]
    turns = (cos.astype(np.float64) + 1j * sin.astype(np.float64))[
        np.arange(tokens) if positions is None else positions
    ]
    turns = np.expand_dims(np.atleast_2d(turns), -3 if layout == "bhsd" else -2) if x.ndim > 2 else turns
    first, second = (
        (np.s_[: 2 * half : 2], np.s_[1 : 2 * half : 2]) if interleaved else (np.s_[:half], np.s_[half : 2 * half])
    )
    expected, magnitude = x.astype(np.float64), np.zeros(x.shape)
    pairs = (expected[..., first] + 1j * expected[..., second]) * turns
    expected[..., first], expected[..., second] = pairs.real, pairs.imag
    magnitude[..., first] = magnitude[..., second] = np.abs(pairs)
    assert got.dtype == x.dtype
    assert_rounded(got, expected, magnitude)


def check_rope(device, *arrays, strides="contiguous", out_layout="contiguous", **keywords):
    def rope(*given, out):
        return nbkern.rope(*given, out=out, **keywords)

    report, got = run(device, rope, *arrays, layout=strides, out_layout=out_layout)
    assert_turned(got, *arrays, **keywords)
    return report


def distribution(logits, temperature=1.0, top_k=None, top_p=None):
    """Of one row, by sorting it."""
    wide = logits.astype(np.float64)
    order = np.argsort(-wide, kind="stable")[: top_k if temperature else 1]
    masses = np.exp((wide[order] - wide[order[0]]) / (temperature or 1))
    if top_p is not None and top_p < 1:
        masses[np.cumsum(masses) - masses >= top_p * masses.sum()] = 0
    shares = np.zeros(len(logits))
    shares[order] = masses / masses.sum()
    return shares


def assert_possible(tokens, logits, **keywords):
    assert (tokens.dtype, tokens.shape) == (np.int32, logits.shape[:-1])
    for row in np.ndindex(tokens.shape):
        own = {name: np.broadcast_to(it, tokens.shape)[row] for name, it in keywords.items() if it is not None}
        assert tokens[row] >= 0 and distribution(logits[row], **own)[tokens[row]] > 0, (row, own)
