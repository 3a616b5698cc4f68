"""`grouped_matmul`: uneven groups, gathers and scatters on each path, and what it does with bad ones."""

import itertools

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import PATHS, kernels_of, random_array
from support.fusion_functions import scaled_relu, with_statistics
from support.scaled import (
    BLOCKS,
    Inputs,
    assert_near,
    bfloat16,
    check_grouped,
    draw_grouped,
    draw_indices,
    e4m3,
    e5m2,
    grouped_reference,
)

import nbkern
from nbkern import GemmConfig

full = pytest.mark.full
SIZES = [0, 1, 300, 0, 0, 64, 129, 15, 0]
ROWS = sum(SIZES) + 11
SMALL = GemmConfig(tile=(64, 64))


def hopper(*tile, cluster=(1, 1), ping_pong=False, **fields):
    return GemmConfig(tile=tile, cluster=cluster, ping_pong=ping_pong, **fields)


def indices_for(is_indexed, rows=ROWS, sources=100):
    """The rows of `a`, and the keywords."""
    return (sources, draw_indices(rows, sources)) if is_indexed else (rows, {})


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_uneven_groups_take_one_launch(device, path, is_indexed):
    rows, indices = indices_for(is_indexed)
    with nbkern.options(arch=path):
        report, _ = check_grouped(device, *draw_grouped(rows, 9, 72, 200), SIZES, path=path, config=SMALL, **indices)
    assert kernels_of(report) == [f"gemm_{path}"]


HOPPER_CASES = {
    "wide, sharing b": hopper(128, 256, cluster=(2, 1)),
    "wide, sharing a": hopper(128, 256, cluster=(1, 2)),
    "224 columns": hopper(128, 224),
    "tall": hopper(256, 128, cluster=(1, 2)),
    "ping-pong": hopper(128, 128, cluster=(2, 1), ping_pong=True),
    "flat ping-pong": hopper(64, 256, ping_pong=True),
    "one stage": hopper(128, 128, stages=1),
    "narrow": hopper(64, 32),
    "chosen": None,
}


@pytest.mark.parametrize("is_indexed", [pytest.param(False, marks=full), True])
@pytest.mark.parametrize(
    "name", [it if it == "wide, sharing b" else pytest.param(it, marks=full) for it in HOPPER_CASES]
)
def test_hopper_variants(device, name, is_indexed):
    rows, indices = indices_for(is_indexed)
    a, b = draw_grouped(rows, 9, 520, 330, (np.float16,) * 2)
    keywords = {"layouts": ("row", "row", "padded"), "result": np.float16, "config": HOPPER_CASES[name]}
    check_grouped(device, a, b, SIZES, path="sm90", **keywords, **indices)


@full
def test_a_group_of_many_bands(device):
    check_grouped(device, *draw_grouped(1500, 3, 200, 16), [5, 1400, 95], path="sm90", config=SMALL)


@pytest.mark.parametrize(
    ("path", "dtypes", "scales", "is_indexed"),
    [
        pytest.param(
            *case, marks=[] if case[:2] == ("sm90", (e4m3, e5m2)) and case[3] and case[2][0] != (128, 128) else full
        )
        for case in itertools.product(
            PATHS, ((e4m3, e5m2), (np.int8,) * 2), (("rows", "columns"), BLOCKS, ((128, 128), "scalar")), (False, True)
        )
    ],
    ids=str,
)
def test_scales_follow_the_rows_of_a_and_the_groups_of_b(device, path, dtypes, scales, is_indexed):
    rows, indices = indices_for(is_indexed, sources=200)
    a, b = draw_grouped(rows, 9, 136, 300, dtypes, scales)
    bias = random_array(np.random.default_rng(1), (9, 136), np.float32) * 20
    with nbkern.options(arch=path):
        check_grouped(device, a, b, SIZES, path=path, bias=bias, **indices)


@full
@pytest.mark.parametrize("fast_accumulate", [False, True])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_the_widest_fp8_tile(device, is_indexed, fast_accumulate):
    rows, indices = indices_for(is_indexed)
    a, b = draw_grouped(rows, 9, 264, 256, (e4m3, e4m3), ("rows", "columns") if fast_accumulate else BLOCKS)
    check_grouped(device, a, b, SIZES, path="sm90", config=hopper(128, 256), fast_accumulate=fast_accumulate, **indices)


@full
def test_one_scalar_for_each_group(device):
    a, b = draw_grouped(20, 3, 40, 32, (e4m3, e4m3), ("number", (None, None)))
    got = nbkern.grouped_matmul(a.values, b.values, [5, 6, 9], scale_a=a.scale, scale_b=b.scale.ravel())
    expected, magnitude = grouped_reference(a, b, [5, 6, 9])
    assert_near(got, expected, magnitude * 2.0**-11)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    a, b = draw_grouped(100, 3, 37, 45)
    check_grouped(device, a, b, [30, 0, 65], layouts=(layout,) * 3, config=SMALL, **draw_indices(110, 100))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.int16, np.uint64])
def test_indices_of_any_integer_type(device, dtype):
    check_grouped(device, *draw_grouped(100, 2, 72, 40), [30, 65], config=SMALL, **draw_indices(110, 100, dtype=dtype))


@full
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wider_floats(device, dtype):
    check_grouped(device, *draw_grouped(100, 9, 72, 40, (dtype,) * 2), SIZES, result=dtype, **indices_for(True)[1])


@full
def test_plain_int8_is_exact(device):
    (a, b), indices = draw_grouped(100, 9, 72, 300, (np.int8,) * 2), indices_for(True)[1]
    got = nbkern.grouped_matmul(a.values, b.values, SIZES, gather=indices["gather"], dtype="int32")
    np.testing.assert_array_equal(got[: sum(SIZES)], grouped_reference(a, b, SIZES, indices["gather"])[0])


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("sizes", [[3, 0, 40], [0, 0, 0], [50, 20, 7]], ids=str)
def test_rows_of_no_group_are_zero_in_a_new_result_and_kept_in_a_host_out(device, sizes, scatters):
    a, b = draw_grouped(77, 3, 37, 40)
    scatter = draw_indices(77, 77)["scatter"] if scatters else None
    expected, magnitude = grouped_reference(a, b, sizes)
    nbkern.to_device(np.full((77, 37), np.nan, bfloat16))  # the allocator will hand this out again
    for out, rest in ((None, 0), (np.full((77, 37), 7, bfloat16), 7)):
        got = nbkern.grouped_matmul(a.values, b.values, sizes, scatter=scatter, out=out, config=SMALL)
        got = got[scatter] if scatters else got
        assert_near(got[: sum(sizes)], expected, magnitude * 1e-6)
        assert (got[sum(sizes) :] == rest).all()


def test_the_copy_of_a_host_out_counts_towards_the_memory_limit(device):
    (a, b), out = draw_grouped(77, 3, 1000, 8), np.full((77, 1000), 7, bfloat16)
    with nbkern.options(memory_limit=out.nbytes), pytest.raises(MemoryError, match="memory_limit"):
        nbkern.grouped_matmul(a.values, b.values, [3, 0, 40], out=out, config=SMALL)
    assert (out == 7).all()
    with nbkern.options(memory_limit=2 * out.nbytes):
        nbkern.grouped_matmul(a.values, b.values, [3, 0, 40], out=out, config=SMALL)
    expected, magnitude = grouped_reference(a, b, [3, 0, 40])
    assert_near(out[:43], expected, magnitude * 1e-6)
    assert (out[43:] == 7).all()


def test_out_may_be_a_itself(device):
    a, b = draw_grouped(100, 2, 72, 72)
    both, scatter = nbkern.to_device(a.values), np.arange(100)[::-1]
    nbkern.grouped_matmul(both, b.values, [30, 60], scatter=scatter, out=both, config=SMALL)
    got, (expected, magnitude) = nbkern.to_host(both), grouped_reference(a, b, [30, 60])
    assert_near(got[:9:-1], expected, magnitude * 1e-6)
    np.testing.assert_array_equal(got[:10], a.values[:10])


@pytest.mark.parametrize(
    ("rows", "sizes", "n", "k"), [(0, [0], 8, 8), (5, [], 8, 8), (5, [2, 2], 0, 8), (5, [2, 2], 8, 0)]
)
def test_empty_axes(device, rows, sizes, n, k):
    a, b = draw_grouped(rows, len(sizes), n, k)
    bias, expected = np.arange(len(sizes) * n, dtype=np.float32).reshape(len(sizes), n), np.zeros((rows, n))
    expected[: sum(sizes)] = bias.repeat(sizes, axis=0)
    np.testing.assert_array_equal(nbkern.grouped_matmul(a.values, b.values, sizes, bias=bias, config=SMALL), expected)


def test_a_nan_stays_in_its_group(device):
    a, b = draw_grouped(100, 4, 72, 40)
    a.values[[30, 95]], b.values[1] = np.nan, np.nan
    got = nbkern.grouped_matmul(a.values, b.values, [30, 0, 1, 60], config=SMALL)
    assert np.flatnonzero(np.isnan(got).any(axis=1)).tolist() == [30]


@pytest.mark.parametrize("path", ["sm90", *(pytest.param(it, marks=full) for it in PATHS[1:])])
@pytest.mark.parametrize("gathers", [pytest.param(False, marks=full), True])
def test_an_epilogues_rows_go_by_r_and_its_batch_by_group(device, path, gathers):
    (a, b), rng, indices = draw_grouped(ROWS, 9, 72, 40), np.random.default_rng(2), draw_indices(ROWS, ROWS)
    indices["gather"] = indices["gather"] if gathers else None
    shapes = {"bias": (9, 72), "shift": (9, 72), "gain": (ROWS,), "skip": (ROWS, 72)}
    bias, shift, gain, skip = (random_array(rng, shape, np.float32) for shape in shapes.values())
    keywords = {"bias": bias, "epilogue": scaled_relu(shift=shift, gain=gain, skip=skip, floor=0.0), **indices}
    with nbkern.options(arch=path):
        assert nbkern.explain(nbkern.grouped_matmul, a.values, b.values, SIZES, **keywords).path == path
        got = nbkern.grouped_matmul(a.values, b.values, SIZES, **keywords)[indices["scatter"]]
    sums, total = grouped_reference(a, b, SIZES, indices["gather"], bias + shift)[0], sum(SIZES)
    assert_near(got[:total], np.maximum(sums, 0) * gain[:total, None] + skip[:total], 1e-3)
    assert not got[total:].any()


@full
@pytest.mark.parametrize("path", PATHS)
def test_each_of_an_epilogues_results_is_scattered_and_only_out_keeps_its_other_rows(device, path):
    @nbkern.epilogue
    def with_double(acc):
        return acc, 2 * acc

    (a, b), indices, out = draw_grouped(100, 2, 72, 40), draw_indices(110, 100), Guarded((110, 72), bfloat16)
    keywords = {"epilogue": with_double, "config": SMALL, **indices}
    arguments = a.values, b.values, [30, 65]
    with nbkern.options(arch=path):
        report = nbkern.explain(nbkern.grouped_matmul, *arguments, out=out.array, **keywords)
        _, double = nbkern.grouped_matmul(*arguments, out=out.array, **keywords)
    assert (report.device, report.path) == (device, path)
    first, second = out.read()[indices["scatter"]], nbkern.to_host(double)[indices["scatter"]]
    expected, magnitude = grouped_reference(a, b, [30, 65], indices["gather"])
    assert_near(first[:95], expected, magnitude * 1e-6)
    assert_near(second[:95], 2 * expected, magnitude * 2e-6)
    assert np.isnan(first[95:]).all() and not second[95:].any()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_bad_sizes_and_indices_on_the_device_touch_nothing_outside(device, path, dtype):
    """A negative size is 0, the groups end with the rows, a bad gather reads zeros and a bad scatter is dropped."""
    (a, b), put, limits = draw_grouped(100, 5, 72, 40), Inputs(), np.iinfo(dtype)
    good, sizes = draw_indices(150, 100, dtype=dtype), np.array([20, -5, limits.min, limits.max, limits.max], dtype)
    gather, scatter, out = good["gather"].copy(), good["scatter"].copy(), Guarded((150, 72), bfloat16)
    gather[:4], scatter[4:8] = (-1, 100, limits.max, limits.min), (-1, 150, limits.max, limits.min)
    inputs = put(a.values, "row"), put(b.values, "column"), put(sizes)
    with nbkern.options(arch=path):
        nbkern.grouped_matmul(*inputs, gather=put(gather), scatter=put(scatter), out=out.array, config=SMALL)
    got = out.read()[good["scatter"]]
    expected, magnitude = grouped_reference(a, b, [20, 0, 0, 130, 0], good["gather"])
    assert not got[:4].any() and np.isnan(got[4:8]).all()
    assert_near(got[8:], expected[8:], magnitude[8:] * 1e-6)
    put.assert_untouched()


@pytest.mark.parametrize("rows", [150, pytest.param(1_000_003, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fault", ["range", "repeat"])
def test_rows_that_a_bad_scatter_misses_are_zero_in_a_new_result(device, fault, rows):
    """All rows of `a` are the same, so it does not matter which of a repeated row's sources wins."""
    a, b = np.ones((rows, 8), bfloat16), np.ones((2, 8, 72), bfloat16)
    sizes, scatter = [rows - 9, 9], draw_indices(rows, rows, dtype=np.int64)["scatter"]
    missed = np.flatnonzero(np.isin(scatter, (0, 31, 64, rows - 1)))
    nbkern.grouped_matmul(*map(nbkern.to_device, (a, b)), sizes, scatter=scatter, config=SMALL)  # leaves stale memory
    scatter[missed] = (-1, rows, 2**32, -(2**40)) if fault == "range" else 5
    got = nbkern.grouped_matmul(*map(nbkern.to_device, (a, b)), sizes, scatter=nbkern.to_device(scatter), config=SMALL)
    assert (nbkern.to_host(got) == 8 * np.isin(np.arange(rows), scatter)[:, None]).all()


@full
@pytest.mark.parametrize("path", PATHS)
def test_huge_block_scales_beside_tiny_ones_for_each_group(device, path):
    a, b = draw_grouped(50, 3, 24, 300, (e4m3, e4m3), (BLOCKS[0], (None, None)))
    a.values[...], b.values[...] = (it.values.astype(np.float32) * 64 for it in (a, b))
    a.scale[::2] *= 1e33
    b.scale[...] *= 1e-33
    with nbkern.options(arch=path):
        check_grouped(device, a, b, [30, 0, 40], **draw_indices(75, 50), config=SMALL)


@full
@pytest.mark.parametrize("path", PATHS[:2])
def test_tf32_keeps_the_largest_numbers_finite(device, path):
    (a, b), gather = draw_grouped(20, 2, 24, 40, (np.float32,) * 2), draw_indices(30, 20)["gather"]
    a.values[...] /= 8
    b.values[1, 7, ::3] = np.finfo(np.float32).max
    with nbkern.options(arch=path):
        got = nbkern.grouped_matmul(a.values, b.values, [12, 18], gather=gather, tf32=True, config=SMALL)
    expected, magnitude = grouped_reference(a, b, [12, 18], gather)
    assert_near(got, expected, magnitude * 2.0**-9)


@full
@pytest.mark.parametrize("scales", [("rows", "columns"), BLOCKS], ids=["lines", "blocks"])
def test_a_bad_gather_on_the_device_reads_no_scale_outside(device, scales):
    (a, b), put = draw_grouped(50, 3, 72, 300, (e4m3, e4m3), scales), Inputs()
    gather, is_good = np.array([3, -1, 50, 2**40, 49, -(2**40)]), np.array([1, 0, 0, 0, 1, 0])[:, None]
    keywords = {"gather": put(gather), **a.keywords("a", put), **b.keywords("b", put), "config": SMALL}
    got = nbkern.to_host(nbkern.grouped_matmul(put(a.values), put(b.values, "column"), [2, 2, 2], **keywords))
    expected, magnitude = grouped_reference(a, b, [2, 2, 2], gather.clip(0, 49))
    assert_near(got, expected * is_good, magnitude * is_good * 2.0**-11)


@full
@pytest.mark.parametrize("scales", [("rows", "columns"), BLOCKS], ids=["lines", "blocks"])
@pytest.mark.parametrize(("sources", "sizes", "gather"), [(50, [0, 1, 0], [37]), (1, [70], [0] * 70)])
def test_one_row_from_many_and_many_from_one(device, scales, sources, sizes, gather):
    a, b = draw_grouped(sources, len(sizes), 72, 300, (e4m3, e4m3), scales)
    check_grouped(device, a, b, sizes, gather=np.array(gather), config=SMALL)


@full
@pytest.mark.parametrize("seed", range(24))
def test_random_calls(device, seed):
    rng = np.random.default_rng(seed)
    sizes = (2 ** rng.uniform(-2, 8.5, rng.integers(1, 12))).astype(int)
    rows, (n, k) = int(sizes.sum() + rng.integers(3)) + 1, (int(2 ** rng.uniform(0, 8.5)) for _ in range(2))
    indices = {name: it for name, it in draw_indices(rows, rows, seed).items() if rng.random() < 0.5}
    kind = [(), ((e4m3, e4m3), BLOCKS), ((np.int8,) * 2, ("rows", "columns"))][seed % 3]
    with nbkern.options(arch=rng.choice(["sm90", *PATHS]).item()):
        a, b = draw_grouped(rows, len(sizes), n, k, *kind, seed=seed)
        check_grouped(device, a, b, sizes, layouts=rng.choice(LAYOUTS[:-1], 3).tolist(), **indices)


A, B = np.ones((6, 8), bfloat16), np.ones((2, 8, 4), bfloat16)
FP8 = {"a": A.astype(e4m3), "b": B.astype(e4m3)}
REFUSALS = [
    (ValueError, r"they must be \(rows, K\) and \(groups, K, N\)", {"b": B[0]}),
    (ValueError, r"a has shape \(6, 7\)", {"a": A[:, :7]}),
    (ValueError, r"group_sizes has shape \(3,\); it must be \(2,\)", {"group_sizes": [1, 2, 3]}),
    (TypeError, "group_sizes has dtype float64", {"group_sizes": [1.0, 2.0]}),
    (ValueError, r"group_sizes\[1\] is -1", {"group_sizes": [1, -1]}),
    (ValueError, "group_sizes add up to 7; there are 6 rows", {"group_sizes": [3, 4]}),
    (ValueError, r"group_sizes\[0\] is 4611686018427387904", {"group_sizes": [2**62, 2**62]}),
    (ValueError, r"gather\[5\] is 6", {"gather": [0, 0, 0, 0, 0, 6]}),
    (ValueError, r"gather\[0\] is -1", {"gather": [-1, 0, 0, 0, 0, 0]}),
    (ValueError, r"gather has shape \(3, 2\)", {"gather": np.zeros((3, 2), int)}),
    (TypeError, "gather has dtype bool", {"gather": np.zeros(6, bool)}),
    (ValueError, r"scatter\[5\] is 6", {"scatter": [0, 1, 2, 3, 4, 6]}),
    (ValueError, "scatter names row 4 more than once", {"scatter": [0, 1, 2, 3, 4, 4]}),
    (ValueError, r"scatter has shape \(2,\)", {"scatter": [0, 1]}),
    (ValueError, r"out has shape \(6, 4\); the result has \(5, 4\)", {"gather": [0] * 5}),
    (ValueError, r"bias has shape \(3, 4\)", {"bias": np.ones((3, 4))}),
    (TypeError, "needs scales", FP8),
    (TypeError, "scale_b is None", {**FP8, "scale_a": 1.0}),
    (ValueError, r"scale_b has shape \(2, 4\)", {**FP8, "scale_a": 1.0, "scale_b": np.ones((2, 4))}),
    (ValueError, r"scale_b has shape \(4,\).*must be \(2,\)", {**FP8, "scale_a": 1.0, "scale_b": np.ones(4)}),
    (ValueError, "fast_accumulate is 'yes'", {"fast_accumulate": "yes"}),
    (TypeError, "a has dtype bfloat16; with scales", {"scale_a": 1.0, "scale_b": 1.0}),
    (ValueError, "there are no scales", {"block_a": (1, 128)}),
    (TypeError, "must be real", {"a": A.astype(np.complex64), "out": None}),
    (ValueError, "splits K only in clusters", {"config": GemmConfig(splits=2)}),
    (ValueError, "has a reduction", {"epilogue": with_statistics(shift=A[0], gain=A[0], skip=A, floor=0.0)}),
]


@pytest.mark.parametrize(("error", "message", "changes"), REFUSALS, ids=[it[1] for it in REFUSALS])
def test_bad_input_is_refused_and_changes_nothing(device, error, message, changes):
    out = Guarded((6, 4), bfloat16)
    with pytest.raises(error, match=message):
        nbkern.grouped_matmul(**{"a": A, "b": B, "group_sizes": [2, 3], "out": out.array} | changes)
    out.assert_untouched()
