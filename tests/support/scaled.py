"""Runs scaled and grouped products between guard bands, and judges them against float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of
from support.checking import aligned, assert_product, random_array

e4m3, e5m2, bfloat16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
BLOCKS = (1, 128), (128, 128)  # of `a` and of `b`
FP8_SLACK = 2.0**-11  # of the terms' magnitudes: what the tensor cores lose within 128 of them


@dataclass(frozen=True)
class Operand:
    values: np.ndarray
    scale: object = None
    block: tuple | None = None

    @classmethod
    def draw(cls, rng, shape, dtype, scales=None):
        """`scales` is None, "number", "scalar", "rows", "columns" or a block."""
        values = random_array(rng, shape, dtype)
        if scales in (None, "number"):
            return cls(values, scales and 0.75)
        block = {"scalar": (None, None), "rows": (1, None), "columns": (None, 1)}.get(scales, scales)
        grid = [1 if size is None else -(-length // size) for size, length in zip(block, shape[-2:], strict=True)]
        scale = 2 ** rng.uniform(-2, 2, () if scales == "scalar" else (*shape[:-2], *grid))
        scale = scale / (64 if values.dtype == np.int8 else 1)
        return cls(values, np.asarray(scale, np.float32), None if isinstance(scales, str) else block)

    def wide(self):
        scale = np.asarray(1 if self.scale is None else self.scale, np.float64)
        for axis, size in zip((-2, -1), self.block or (), strict=False):
            if size is not None:
                scale = scale.take(np.arange(self.values.shape[axis]) // size, axis)
        return self.values.astype(np.float64) * scale

    def keywords(self, side, put):
        if self.scale is None:
            return {}
        return {f"scale_{side}": put(self.scale), f"block_{side}": self.block}


class Inputs:
    """Puts arrays on the device, and afterwards checks that they are unchanged."""

    def __init__(self):
        self._guarded = []

    def __call__(self, values, layout="contiguous"):
        if not isinstance(values, np.ndarray):
            return values
        layout = aligned(values.shape, values.dtype, layout) if layout in ("row", "column") else layout
        self._guarded.append(Guarded.holding(values, layout))
        return self._guarded[-1].array

    def assert_untouched(self):
        for guarded in self._guarded:
            guarded.assert_untouched()


def slack_of(a, b):
    is_fp8 = {a.values.dtype.type, b.values.dtype.type} <= {e4m3, e5m2}
    return FP8_SLACK if is_fp8 else (8 + np.sqrt(a.values.shape[-1])) * 2.0**-23


def assert_near(got, expected, allowed):
    """Within the result's rounding, and `allowed` more."""
    result = ml_dtypes.finfo(got.dtype)
    bound = np.abs(expected) * max(float(result.eps), 2.0**-22) * 0.71 + allowed + float(result.smallest_subnormal)
    assert got.shape == expected.shape
    wrong = np.argwhere(~(np.abs(got.astype(np.float64) - expected) <= bound))
    assert not len(wrong), (
        f"{len(wrong)} of {got.size} are wrong; at {wrong[0]}: {got[*wrong[0]]}, not {expected[*wrong[0]]}"
    )


def run_into(device, path, out, function, *arguments, **keywords):
    """Returns `explain`'s report."""
    report = nbkern.explain(function, *arguments, out=out.array, **keywords)
    assert (report.device, place_of(out.array)) == (device, device)
    assert path in (None, report.path)
    assert function(*arguments, out=out.array, **keywords) is out.array
    return report


def check_scaled(device, a, b, *, path=None, layouts=("row", "column", "padded"), result=bfloat16, bias=None, **more):
    """Returns the report and the result."""
    expected, magnitude = a.wide() @ b.wide(), np.abs(a.wide()) @ np.abs(b.wide())
    if bias is not None:
        expected, magnitude = (total + term[..., None, :] for total, term in ((expected, bias), (magnitude, abs(bias))))
    put, out = Inputs(), Guarded(expected.shape, result, layouts[2])
    keywords = {**a.keywords("a", put), **b.keywords("b", put), "bias": put(bias), **more}
    matrices = put(a.values, layouts[0]), put(b.values, layouts[1])
    report = run_into(device, path, out, nbkern.scaled_matmul, *matrices, **keywords)
    got = out.read()
    assert_near(got, expected, magnitude * slack_of(a, b) * (8 if more.get("fast_accumulate") else 1))
    put.assert_untouched()
    return report, got


def draw_scaled(sizes, dtypes=(e4m3, e4m3), scales=("rows", "columns"), batches=((), ()), seed=0):
    (m, n, k), rng = sizes, np.random.default_rng(seed)
    shapes = (*batches[0], m, k), (*batches[1], k, n)
    return tuple(Operand.draw(rng, *choices) for choices in zip(shapes, dtypes, scales, strict=True))


def grouped_reference(a, b, sizes, gather=None, bias=None):
    """For the rows that the groups have, by r: the sums, and the magnitudes of their terms."""
    rows, ends = a.wide() if gather is None else a.wide()[gather], np.cumsum(sizes)
    biases = np.zeros(b.values.shape[::2]) if bias is None else bias.astype(np.float64)
    groups = list(zip(np.split(rows, ends), b.wide(), biases, strict=False))
    nothing = [np.zeros((0, b.values.shape[-1]))]
    return tuple(np.concatenate([f(x) @ f(w) + f(t) for x, w, t in groups] + nothing) for f in (np.positive, np.abs))


def check_grouped(
    device, a, b, sizes, *, gather=None, scatter=None, bias=None, path=None, layouts=("row", "column", "padded"), **more
):
    """Rows that no group has must keep their poison. Returns the report and the result."""
    sizes, result = np.asarray(sizes, np.int32), more.pop("result", bfloat16)
    expected, magnitude = grouped_reference(a, b, sizes, gather, bias)
    rows = len(a.values if gather is None else gather)
    put, out = Inputs(), Guarded((rows, b.values.shape[-1]), result, layouts[2])
    keywords = {**a.keywords("a", put), **b.keywords("b", put), **more}
    keywords |= {"gather": put(gather), "scatter": put(scatter), "bias": put(bias)}
    inputs = put(a.values, layouts[0]), put(b.values, layouts[1]), put(sizes)
    report = run_into(device, path, out, nbkern.grouped_matmul, *inputs, **keywords)
    got = out.read() if scatter is None else out.read()[scatter]
    assert_near(got[: len(expected)], expected, magnitude * slack_of(a, b))
    assert (got[len(expected) :].view(np.uint8) == 0xFF).all()
    put.assert_untouched()
    return report, got


def draw_grouped(rows, groups, n, k, dtypes=(bfloat16, bfloat16), scales=(None, None), seed=0):
    return draw_scaled((rows, n, k), dtypes, scales, ((), (groups,)), seed)


def draw_indices(rows, sources, seed=0, dtype=np.int32):
    """A gather that repeats, and a scatter."""
    rng = np.random.default_rng(seed)
    return {"gather": rng.integers(0, sources, rows).astype(dtype), "scatter": rng.permutation(rows).astype(dtype)}


def assert_outer(got, a, b, sizes, gather=None, scatter=None, tf32=False):
    """Of `grouped_outer`. Each group by itself, less the rows with a bad index."""
    lists = [np.arange(len(it)) if own is None else np.asarray(own) for it, own in ((a, gather), (b, scatter))]
    is_used = (lists[0] >= 0) & (lists[0] < len(a)) & (lists[1] >= 0) & (lists[1] < len(b))
    ends = np.minimum(np.cumsum([0, *np.clip(sizes, 0, len(is_used))]), len(is_used))
    assert got.shape == (len(sizes), a.shape[1], b.shape[1])
    for matrix, start, end in zip(got, ends, ends[1:], strict=False):
        left, right = (it[own[start:end][is_used[start:end]]] for it, own in zip((a, b), lists, strict=True))
        down, across = (np.isfinite(it).all(0) for it in (left, right))
        assert_product(matrix[down][:, across], left.T[down], right[:, across], tf32=tf32)
        with np.errstate(invalid="ignore"):
            expected, is_spoilt = left.T.astype(np.float64) @ right.astype(np.float64), ~np.outer(down, across)
        np.testing.assert_array_equal(matrix[is_spoilt].astype(np.float64), expected[is_spoilt])
