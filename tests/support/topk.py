"""Runs gemm_topk between guard bands, and judges it against a stable sort in float64."""

import numpy as np

import nbkern
from support.arrays import Guarded, place_of
from support.fusion_reference import product, wide


def small_integers(sizes, dtype=np.float16, batches=((), ()), seed=0, most=9):
    """`a` and `b`, whose sums are exact, and often equal."""
    (m, n, k), rng = sizes, np.random.default_rng(seed)
    shapes = (*batches[0], m, k), (*batches[1], k, n)
    return tuple(rng.integers(-most, most + 1, shape).astype(dtype) for shape in shapes)


def best_of(scores, k, largest=True):
    """The values and indices."""
    sign, is_nan = -1 if largest else 1, np.isnan(scores)
    indices = np.lexsort((sign * np.where(is_nan, 0, scores) + 0.0, sign * is_nan), axis=-1)[..., :k]
    return np.take_along_axis(scores, indices, -1), indices


def assert_exact(values, indices, scores, largest=True, softmax=False):
    """Where float32 holds every score."""
    expected, columns = best_of(scores, indices.shape[-1], largest)
    np.testing.assert_array_equal(indices, columns.astype(np.int32), strict=True)
    if softmax:
        weights = np.exp(expected - expected.max(-1, keepdims=True))
        np.testing.assert_allclose(values, weights / weights.sum(-1, keepdims=True), rtol=2e-6, atol=1e-37)
    else:
        np.testing.assert_array_equal(values, expected)


def assert_near(values, indices, a, b, tf32=False):
    """Each value is its column's and its place's, within rounding, and no column comes twice."""
    sums = product(a, b, tf32)
    slack = sums.slack.max(-1, keepdims=True)
    assert (np.abs(values - np.take_along_axis(sums.value, indices, -1)) <= slack).all()
    assert (np.abs(values - best_of(sums.value, indices.shape[-1])[0]) <= slack).all()
    assert (np.diff(values) <= 0).all() and np.diff(np.sort(indices)).all()


def run(device, a, b, k, *, layouts=None, **keywords):
    """`explain`'s report, the values and the indices. `layouts` are by operand, and "padded" by default."""
    layouts, arrays = layouts or {}, {"a": a, "b": b, "bias": keywords.get("bias")}
    inputs = {
        name: Guarded.holding(x, layouts.get(name, "padded")) for name, x in arrays.items() if isinstance(x, np.ndarray)
    }
    shape = *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], k
    out = Guarded(shape, np.float64 if np.float64 in (a.dtype, b.dtype) else np.float32, layouts.get("out", "padded"))
    keywords |= {name: x.array for name, x in inputs.items()} | {"k": k, "out": out.array}
    report, (values, indices) = nbkern.explain(nbkern.gemm_topk, **keywords), nbkern.gemm_topk(**keywords)
    assert values is out.array and {report.device, place_of(indices)} == {device}
    for x in inputs.values():
        x.assert_untouched()
    return report, out.read(), nbkern.to_host(indices)


def check_exact(device, a, b, k, *, formula=lambda scores: scores, **keywords):
    """Returns whether the row was cut into groups."""
    report, values, indices = run(device, a, b, k, **keywords)
    with np.errstate(invalid="ignore"):
        scores = formula(wide(a) @ wide(b) + wide(keywords.get("bias")))
        assert_exact(values, indices, scores, keywords.get("largest", True), keywords.get("softmax", False))
    return any(it.kernel == "deal" for it in report.launches)
