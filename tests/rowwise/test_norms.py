"""`rms_norm` and `layer_norm` against float64."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16, kernels_of, random_array
from support.marks import full
from support.rowwise import assert_normalized, check_norm

import nbkern
from nbkern import layer_norm, rms_norm

BOTH = pytest.mark.parametrize("function", [rms_norm, layer_norm])


def draw(*shapes, dtype=np.float16):
    rng = np.random.default_rng(0)
    return [random_array(rng, shape, dtype) for shape in shapes]


def parameters(function, width, dtype=np.float16):
    return draw(*[width] * (1 if function is rms_norm else 2), dtype=dtype)


@BOTH
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "how"),
    [
        (37, 64, bfloat16, "4 threads share a row, and each holds 2 vectors of 8."),
        (5, 2000, np.float16, "64 threads share a row, and each holds 4 vectors of 8."),
        (2, 9001, np.float32, "1024 threads share a row, and each holds 4 vectors of 1. The rest is read again"),
        full(9, 1, np.float16, "4 threads share a row, and each holds 1 vectors of 1."),
        full(9, 768, np.float32, "32 threads share a row, and each holds 6 vectors of 4."),
        full(9, 202, np.float64, "16 threads share a row, and each holds 7 vectors of 2."),
        full(9, 100, bfloat16, "4 threads share a row, and each holds 7 vectors of 4."),
        (3, 5120, bfloat16, "160 threads share a row, and each holds 4 vectors of 8."),
        full(20, 3000, np.float32, "96 threads share a row, and each holds 8 vectors of 4."),
        full(2, 16384, bfloat16, "512 threads share a row, and each holds 4 vectors of 8."),
        full(2, 32768, np.float16, "1024 threads share a row, and each holds 4 vectors of 8."),
        full(2, 70000, bfloat16, "1024 threads share a row, and each holds 2 vectors of 8. The rest is read again"),
    ],
)
def test_any_width(device, function, rows, width, dtype, how):
    x, residual = draw((rows, width), (rows, width), dtype=dtype)
    report = check_norm(device, function, x, *parameters(function, width, dtype), residual=residual, eps=0.01)
    assert kernels_of(report) == ["norm"] and report.reasons[-1].startswith(how)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(40))
def test_random_calls(device, seed):
    rng = np.random.default_rng(seed)
    function, floats = [rms_norm, layer_norm][seed % 2], [np.float16, bfloat16, np.float32, np.float64]
    shape = (*rng.integers(1, 4, rng.integers(0, 7)), int(2 ** rng.uniform(0, 7)) * rng.choice([1, 8]))
    x = random_array(rng, shape, floats[rng.integers(4)])
    given = [random_array(rng, shape[-1:], floats[rng.integers(4)]) if rng.random() < 0.6 else None for _ in range(2)]
    residual = random_array(rng, [n if rng.random() < 0.7 else 1 for n in shape], x.dtype) if seed % 3 else None
    layout, out_layout = map(str, rng.choice(LAYOUTS, 2))
    check_norm(device, function, x, *given[: 1 + seed % 2], residual=residual, layout=layout, out_layout=out_layout)


@pytest.mark.parametrize("layout", [it if it in ("fortran", "byte_swapped") else full(it) for it in LAYOUTS])
def test_any_layout(device, layout):
    report = check_norm(device, layer_norm, *draw((2, 3, 24), 24, 24), layout=layout, out_layout=layout)
    assert (kernels_of(report) == ["norm"]) == (layout not in ("misaligned", "byte_swapped"))


def test_the_heads_of_a_packed_projection_need_no_copy(device):
    qkv, weight = draw((2, 5, 3, 4, 64), 64)
    q = nbkern.to_device(qkv)[:, :, 0]
    report = nbkern.explain(rms_norm, q, weight.astype(np.float32))
    assert kernels_of(report) == ["norm"] and "vectors of 8" in report.reasons[-1]
    assert_normalized(rms_norm, [nbkern.to_host(rms_norm(q, weight.astype(np.float32)))], qkv[:, :, 0], weight)


@pytest.mark.full
def test_axes_that_do_not_merge(device):
    report = check_norm(device, rms_norm, *draw((2,) * 6 + (8,)), layout="fortran", out_layout="fortran")
    assert kernels_of(report) == ["repack", "norm", "repack"]


def test_out_may_overlap_x(device):
    (values,) = draw((41, 64))
    x = nbkern.to_device(values)
    rms_norm(x[:-1], out=x[1:])
    assert_normalized(rms_norm, [nbkern.to_host(x)[1:]], values[:-1])


@BOTH
@pytest.mark.parametrize("written", ["x", "residual"])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [((37, 64), bfloat16, "padded"), ((2, 9001), np.float32, "contiguous"), full((5, 2000), np.float16, "transposed")],
)
def test_in_place(device, function, written, shape, dtype, layout):
    values = dict(zip(("x", "residual"), draw(shape, shape, dtype=dtype), strict=True))
    guarded = {name: Guarded.holding(it, layout) for name, it in values.items()}
    given = parameters(function, shape[-1], dtype)
    keywords = {"residual": guarded["residual"].array, "out": guarded[written].array[:]}
    report = nbkern.explain(function, guarded["x"].array, *given, **keywords)
    assert kernels_of(report) == ["norm"] and not report.scratch
    _, sums = function(guarded["x"].array, *given, **keywords)
    found = [guarded[written].read(), nbkern.to_host(sums)]
    assert_normalized(function, found, values["x"], *given, residual=values["residual"])


def test_only_the_same_view_is_written_in_place(device):
    """With enough strides for a trace, which must not bind the last call, though it starts where the others do."""
    (values,) = draw((1000, 64))
    for step, out_step in ((2, 2), (3, 3), (4, 4), (5, 5), (2, 5)):
        x = nbkern.to_device(values)
        out = rms_norm(x[::step][:200], out=x[::out_step][:200])
        assert_normalized(rms_norm, [nbkern.to_host(out)], values[::step][:200])
    for others in ({"weight": x[0]}, {"residual": x[:1]}, {"residual": x[::-1]}):
        assert kernels_of(nbkern.explain(rms_norm, x, out=x, **others)) == ["norm", "repack"]


def test_squares_do_not_overflow_float16(device):
    got = rms_norm(np.float16([300, 400]))
    assert got.dtype == np.float16
    np.testing.assert_array_equal(got, np.float16([0.8485, 1.1314]))


def test_the_sum_with_a_residual_is_normalized_before_it_is_rounded(device):
    x = np.float16([[60000, -60000]])
    normalized, total = rms_norm(x, residual=x)
    assert normalized.tolist() == [[1, -1]] and total.tolist() == [[np.inf, -np.inf]]


@pytest.mark.parametrize("width", [1000, full(33), full(9001)])
def test_a_large_mean_and_a_constant_row(device, width):
    noise, weight, bias = draw((6, width), width, width, dtype=np.float32)
    noise[0, 0] = 1e4
    check_norm(device, layer_norm, noise + np.float32([[0], [1e4], [1e4], [-1e4], [1e6], [1e2]]), weight, bias)
    constant = np.float32([[0], [0.1], [1e4 / 3], [-7e9]]).repeat(width, 1)
    np.testing.assert_array_equal(layer_norm(constant, weight, bias), [bias] * 4)


@BOTH
def test_a_row_that_is_not_finite_spoils_no_other(device, function):
    (x,) = draw((5, 64))
    x[1, 3], x[3, 60] = np.nan, np.inf
    got = function(x)
    assert_normalized(function, [got[::2]], x[::2])
    assert np.isnan(got[1]).all() and np.isnan(got[3, 60])


@BOTH
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(device, function, shape):
    x = np.empty(shape, np.float32)
    assert [it.shape for it in function(x, residual=x)] == [shape] * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((2, 8), np.int32)}, TypeError, "x has dtype int32"),
        ({"x": np.float16(1)}, ValueError, r"must be \(..., width\)"),
        ({"weight": np.ones(7)}, ValueError, r"weight has shape \(7,\).*must be \(8,\)"),
        ({"bias": np.ones((1, 8))}, ValueError, "bias has shape"),
        ({"bias": np.ones(8, bool)}, TypeError, "bias has dtype bool"),
        ({"residual": np.ones((2, 8))}, TypeError, "residual has dtype float64"),
        ({"residual": np.ones((3, 8), np.float16)}, ValueError, "must broadcast"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"eps": np.nan}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"eps": np.ones(2)}, TypeError, "eps must be a number"),
        ({"x": np.ones((3, 8), np.float16)}, ValueError, "out has shape"),
    ],
)
def test_refusals(device, change, error, message):
    out = Guarded((2, 8), np.float16)
    with pytest.raises(error, match=message):
        layer_norm(**{"x": np.ones((2, 8), np.float16), "out": out.array} | change)
    out.assert_untouched()
