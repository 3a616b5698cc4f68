"""`scaled_matmul` as a user meets it: layouts, batches, epilogues, hard values and refusals."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import PATHS, kernels_of
from support.fusion_functions import scaled_relu, with_statistics
from support.scaled import BLOCKS, FP8_SLACK, Operand, assert_near, bfloat16, check_scaled, draw_scaled, e4m3, e5m2

import nbkern
from nbkern import GemmConfig

full = pytest.mark.full
SMALL = GemmConfig(tile=(64, 64), schedule="tiles", swap=False)


@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_any_layout(device, layout):
    a, b = draw_scaled((70, 72, 261), scales=BLOCKS)
    check_scaled(device, a, b, layouts=(layout,) * 3, path="sm90", config=SMALL)


@pytest.mark.parametrize("layout", ["transposed", "reversed", "misaligned", "byte_swapped"])
def test_scales_in_any_layout_and_float_type(device, layout):
    a, b = draw_scaled((70, 200, 261), scales=BLOCKS)
    scales = [Guarded.holding(it.scale.astype(dtype), layout).array for it, dtype in ((a, np.float32), (b, np.float64))]
    got = nbkern.scaled_matmul(a.values, b.values, *scales, block_a=[1, 128], block_b=(128, 128), config=SMALL)
    assert_near(nbkern.to_host(got), a.wide() @ b.wide(), FP8_SLACK * (abs(a.wide()) @ abs(b.wide())))


@pytest.mark.parametrize("batches", [((3,), ()), ((), (2,)), ((2, 1), (3,))], ids=str)
@pytest.mark.parametrize(
    "scales",
    [
        BLOCKS,
        *(pytest.param(it, marks=full) for it in [("rows", "columns"), ((128, 128), (128, 1)), ((3, 5), "columns")]),
    ],
    ids=str,
)
def test_batch_axes_broadcast(device, batches, scales):
    check_scaled(device, *draw_scaled((40, 136, 200), scales=scales, batches=batches), config=SMALL)


def test_a_batch_that_shares_its_weights_is_one_tall_matrix(device):
    report, _ = check_scaled(device, *draw_scaled((8, 64, 256), scales=BLOCKS, batches=((8,), ())), config=SMALL)
    assert report.launches[0].blocks == 1


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (5, 8, 0)], ids=str)
@pytest.mark.parametrize("scales", [("rows", "columns"), BLOCKS], ids=["lines", "blocks"])
def test_empty_axes(device, sizes, scales):
    a, b = draw_scaled(sizes, scales=scales)
    check_scaled(device, a, b, layouts=("contiguous",) * 3, bias=np.arange(sizes[1], dtype=np.float32))


@full
@pytest.mark.parametrize("dtype", [e4m3, np.int8])
def test_vectors(device, dtype):
    a, b = draw_scaled((1, 1, 300), (dtype, dtype), ("number", "number"))
    got = nbkern.scaled_matmul(a.values[0], b.values[:, 0], a.scale, b.scale)
    assert_near(np.reshape(got, (1, 1)), a.wide() @ b.wide(), FP8_SLACK * (abs(a.wide()) @ abs(b.wide())))


@pytest.mark.parametrize("result", [pytest.param(it, marks=full) for it in (np.float16, np.float64, e4m3, e5m2)])
def test_the_result_may_be_any_float(device, result):
    check_scaled(device, *draw_scaled((140, 144, 100)), result=result, path="sm90", config=SMALL)


@full
@pytest.mark.parametrize(("result", "largest"), [(e4m3, 448), (e5m2, 57344)])
def test_an_fp8_result_saturates(device, result, largest):
    a, b = np.full((9, 32), 448, e4m3), np.tile(np.array([448, -448], e4m3), (32, 20))
    got = nbkern.scaled_matmul(a, b, 1.0, 1.0, dtype=result, config=SMALL)
    np.testing.assert_array_equal(got.astype(np.float32), np.tile([largest, -largest], (9, 20)))


def epilogue_operands(m, n):
    rng = np.random.default_rng(1)
    shapes = {"shift": (n,), "gain": (m,), "skip": (m, n)}
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("path", "dtype", "scales", "schedule"),
    [
        pytest.param(*case, marks=[] if case == ("sm90", np.int8, ("rows", "columns"), "split_k") else full)
        for case in itertools.product(PATHS, (e4m3, np.int8), (("rows", "columns"), BLOCKS), ("tiles", "split_k"))
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [scaled_relu, pytest.param(with_statistics, marks=full)])
def test_a_users_epilogue_gets_the_scaled_sum_with_the_bias(device, path, dtype, scales, schedule, function):
    (a, b), operands = draw_scaled((60, 72, 600), (dtype, dtype), scales), epilogue_operands(60, 72)
    bias, config = np.linspace(-5, 5, 72, dtype=np.float32), GemmConfig(tile=(64, 64), schedule=schedule)
    keywords = {**a.keywords("a", np.asarray), **b.keywords("b", np.asarray), "bias": bias, "config": config}
    with nbkern.options(arch=path):
        keywords["epilogue"] = function(**operands, floor=-1.0)
        assert nbkern.explain(nbkern.scaled_matmul, a.values, b.values, **keywords).path == path
        got = nbkern.scaled_matmul(a.values, b.values, **keywords)
    gain, allowed = operands["gain"][:, None], FP8_SLACK * (abs(a.wide()) @ abs(b.wide()))
    expected = np.maximum(a.wide() @ b.wide() + bias + operands["shift"], -1) * gain + operands["skip"]
    assert_near(got if function is scaled_relu else got[0], expected, allowed * (1 + abs(gain)))
    if function is with_statistics:
        assert_near(got[1], (expected + 1).sum(1), (allowed * (1 + abs(gain))).sum(1))


@pytest.mark.parametrize("scales", [(1e36, 1e-36), (1e-36, 1e36), (1e-17, 1e-17), (3e14, 3e14), (1e-44, 1e38)], ids=str)
def test_scales_of_any_size_give_a_result_that_fits(device, scales):
    a, b = (
        Operand(np.full(shape, 448, e4m3), np.float32(scale))
        for shape, scale in zip([(9, 32), (32, 40)], scales, strict=True)
    )
    check_scaled(device, a, b, config=SMALL)


def test_the_tiniest_values_under_a_tiny_scale_and_a_huge_one(device):
    a, b = (
        Operand(np.full((9, 32), 2**-9, e4m3), np.float32(2**-138)),
        Operand(np.full((32, 40), 2**-9, e4m3), 2.0**120),
    )
    assert (check_scaled(device, a, b, config=SMALL)[1] == 2.0**-31).all()


def with_sizes(operands, *sizes):
    return [replace(it, scale=it.scale * np.float32(size)) for it, size in zip(operands, sizes, strict=True)]


@pytest.mark.parametrize(
    "scales",
    [
        (BLOCKS[0], "scalar"),
        *(
            pytest.param(it, marks=full)
            for it in [(BLOCKS[0], "number"), (BLOCKS[1], "columns"), ("rows", BLOCKS[1]), ("scalar", (32, 1))]
        ),
        pytest.param(((1, 24), "columns"), marks=full),
    ],
    ids=str,
)
@pytest.mark.parametrize("path", ["sm90", *(pytest.param(it, marks=full) for it in PATHS[1:])])
def test_huge_block_scales_beside_tiny_steady_ones(device, path, scales):
    a, b = draw_scaled((20, 24, 300), scales=scales, batches=((2,), ()))
    a, b = (replace(it, values=(it.values.astype(np.float32) * 64).astype(e4m3)) for it in (a, b))
    with nbkern.options(arch=path):
        for size in (1e33, 1e-33):
            check_scaled(
                device, *with_sizes((a, b), *((size, 1 / size) if a.block else (1 / size, size))), config=SMALL
            )


@pytest.mark.parametrize("path", ["sm90", *(pytest.param(it, marks=full) for it in PATHS[1:])])
@pytest.mark.parametrize(("value", "size"), [(2**-9, 2.0**65), (448, 1e-22), (0, 1e30)])
def test_two_block_scales_whose_product_leaves_the_range(device, path, value, size):
    operands = with_sizes(draw_scaled((20, 24, 700), scales=BLOCKS), size, size)
    with nbkern.options(arch=path):
        check_scaled(device, *(replace(it, values=np.full_like(it.values, value)) for it in operands), config=SMALL)


@pytest.mark.parametrize("swap", [False, pytest.param(True, marks=full)])
def test_each_row_has_a_scale_of_its_own_size(device, swap):
    sizes = np.float32([1e36, 1, 1e-36, 0, -1e25, -1e-30] * 4)[:, None]
    a, b = draw_scaled((24, 40, 64), scales=("rows", "columns"))
    a = replace(a, scale=a.scale * sizes)
    for size in (1e-3, 1e-30, 1e30):
        wide = a.wide() @ b.wide() * size
        fits = ((abs(wide).max(1) < 1e37) & (abs(wide).max(1) > 1e-32)) | (sizes[:, 0] == 0)
        config = replace(SMALL, swap=swap)
        got = nbkern.scaled_matmul(a.values, b.values, a.scale, b.scale * size, dtype="float32", config=config)
        assert fits.sum() >= 12
        assert_near(got[fits], wide[fits], FP8_SLACK * size * (abs(a.wide()) @ abs(b.wide()))[fits])


def test_block_scales_that_are_extreme_in_some_steps_and_cancel(device):
    a, b = draw_scaled((70, 24, 1300), scales=BLOCKS)
    sizes = np.float32([1, 1, 1, 1, 1, 1e33, 1e-33, 1, 1, 1, 1])
    check_scaled(device, *with_sizes((a, b), sizes, 1 / sizes[:, None]), config=SMALL)


@pytest.mark.parametrize("columns", [256, pytest.param(192, marks=full)])
def test_extreme_block_scales_in_one_warp_of_a_wide_tile(device, columns):
    a, b = draw_scaled((128, 256, 256), scales=BLOCKS)
    sizes = np.where(np.arange(128) == 127, 1e-21, 1).astype(np.float32)[:, None]
    config = nbkern.GemmConfig(tile=(128, columns), cluster=(1, 1), swap=False)
    check_scaled(device, *with_sizes((a, b), sizes, 1), config=config)


def test_zeros_stay_zero_under_scales_whose_product_overflows(device):
    a, b = (Operand(np.zeros(shape, e4m3), np.float32(1e30)) for shape in [(9, 32), (32, 40)])
    assert not check_scaled(device, a, b, config=SMALL)[1].any()


def test_a_nan_reaches_only_its_own_row_and_column(device):
    a, b = draw_scaled((70, 72, 261), scales=BLOCKS)
    a.values[3, 260], a.scale[5, 1], b.values[0, 7] = np.nan, np.nan, np.nan
    got = nbkern.scaled_matmul(
        a.values, b.values, **a.keywords("a", np.asarray), **b.keywords("b", np.asarray), config=SMALL
    )
    np.testing.assert_array_equal(np.isnan(got), np.isnan(a.wide() @ b.wide()))


def test_out_may_be_the_memory_of_a_scale(device):
    a, b = draw_scaled((70, 72, 261), scales=BLOCKS)
    memory = np.zeros((70, 72), np.float32)
    memory[:, :3] = a.scale
    out = nbkern.to_device(memory)
    report = nbkern.explain(
        nbkern.scaled_matmul, a.values, b.values, out[:, :3], b.scale, block_a=a.block, block_b=b.block, out=out
    )
    nbkern.scaled_matmul(a.values, b.values, out[:, :3], b.scale, block_a=a.block, block_b=b.block, out=out)
    assert kernels_of(report)[-1] == "repack"
    assert_near(nbkern.to_host(out), a.wide() @ b.wide(), FP8_SLACK * (abs(a.wide()) @ abs(b.wide())))


@full
@pytest.mark.parametrize("seed", range(24))
def test_random_calls(device, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    sizes = [int(2 ** rng.uniform(0, 9.3)) for _ in range(3)]
    dtypes = pick((e4m3, e4m3), (e4m3, e5m2), (np.int8, np.int8))
    scales = pick("scalar", "rows", (1, 128), (128, 128), (5, 64)), pick("number", "columns", (128, 128), (256, 3))
    a, b = draw_scaled(sizes, dtypes, scales, pick(((), ()), ((2,), ()), ((2,), (2,))), seed)
    with nbkern.options(arch=pick("sm90", *PATHS)):
        check_scaled(device, a, b, layouts=[pick(*LAYOUTS[:-1]) for _ in range(3)])


A, B = np.ones((4, 256), e4m3), np.ones((256, 6), e4m3)
REFUSALS = [
    (TypeError, "a has dtype float16.*see quantize", {"a": A.astype(np.float16)}),
    (TypeError, "b has dtype uint8", {"b": B.view(np.uint8)}),
    (ValueError, "a's last axis", {"b": B[:100]}),
    (TypeError, "scale_a is None", {"scale_a": None}),
    (TypeError, "scale_b has dtype int64", {"scale_b": np.ones((1, 6), int)}),
    (ValueError, r"scale_a has shape \(4,\).*\(4, 1\)", {"scale_a": np.ones(4)}),
    (ValueError, r"scale_b has shape \(6, 1\).*\(1, 6\)", {"scale_b": np.ones((6, 1))}),
    (ValueError, "pass block_a", {"scale_a": np.ones((4, 2))}),
    (ValueError, r"scale_a has shape \(2, 4, 1\)", {"scale_a": np.ones((2, 4, 1))}),
    (ValueError, r"scale_a has shape \(2, 4\).*need \(4, 2\)", {"scale_a": np.ones((2, 4)), "block_a": (1, 128)}),
    (ValueError, r"scale_b has shape \(\).*need \(2, 1\)", {"block_b": (128, 128)}),
    *((ValueError, "block_a is", {"block_a": block}) for block in (128, (1,), (0, 128), (1, 1.5), (True, 128))),
    (ValueError, "scale_a is 1e\\+60", {"scale_a": 1e60}),
    (ValueError, r"bias has shape \(4,\)", {"bias": np.ones(4)}),
    (ValueError, "bias is 1.0", {"bias": 1.0}),
    (ValueError, "fast_accumulate is 'yes'", {"fast_accumulate": "yes"}),
    (TypeError, "dtype is int32.*real float", {"dtype": "int32", "out": None}),
    (TypeError, "dtype is float16 but out is bfloat16", {"dtype": "float16"}),
    (TypeError, "marked with @nbkern.epilogue", {"epilogue": abs}),
    (ValueError, "depth must divide 128", {"config": GemmConfig(tile=(64, 64, 256))}),
]


@pytest.mark.parametrize(("error", "message", "changes"), REFUSALS, ids=[it[1] for it in REFUSALS])
def test_bad_input_is_refused_and_changes_nothing(device, error, message, changes):
    out = Guarded((4, 6), bfloat16)
    with pytest.raises(error, match=message):
        nbkern.scaled_matmul(**{"a": A, "b": B, "scale_a": 1.0, "scale_b": 1.0, "out": out.array} | changes)
    out.assert_untouched()
