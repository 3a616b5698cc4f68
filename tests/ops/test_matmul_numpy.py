"""`matmul` as `numpy.matmul`: shapes, layouts and types."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import PATHS, assert_product, bfloat16, check_product, check_shape, kernels_of, random_array

import nbkern
from nbkern.ops.gemm.result_types import promote
from nbkern.plan.dtypes import BY_NAME

DTYPES = [np.dtype(name) for name in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()] + [np.dtype(bfloat16)]  # noqa: SIM905
COMMON = ["bool", "uint8", "int32", "int64", "float32", "complex64"]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize(
    "dtype", [d if d.name in COMMON else pytest.param(d, marks=pytest.mark.full) for d in DTYPES], ids=str
)
@pytest.mark.parametrize("sizes", [(68, 72, 36), (3, 5, 70)], ids=["tiled", "dots"])
def test_every_dtype(device, dtype, sizes):
    check_shape(device, sizes, dtype)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((40,), (40,)),
        ((40,), (3, 40, 24)),
        ((3, 24, 40), (40,)),
        ((2, 1, 24, 40), (3, 40, 16)),
        ((24, 40), (2, 3, 40, 16)),
        ((5, 1, 40), (40, 72)),
        ((2, 1, 2, 1, 16, 24), (2, 1, 2, 24, 16)),
        ((300, 2, 3), (300, 3, 2)),
        ((0, 4, 8), (8, 3)),
        ((4, 8), (8, 0)),
    ],
    ids=str,
)
def test_shapes(device, rng, a_shape, b_shape):
    a, b = random_array(rng, a_shape, np.float16), random_array(rng, b_shape, np.float16)
    check_product(device, a, b, layouts=("contiguous",) * 3)
    assert_product(np.asarray(nbkern.matmul(a, b)), a, b)


def test_three_batch_axes_that_broadcast_need_no_copy(device, rng):
    a, b = random_array(rng, (2, 1, 3, 24, 40), np.float16), random_array(rng, (2, 1, 40, 16), np.float16)
    report, _ = check_product(device, a, b, layouts=("contiguous",) * 3, path="sm90")
    assert kernels_of(report) == ["gemm_sm90"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", range(3), ids=["a", "b", "out"])
def test_any_layout(device, rng, layout, which):
    a, b = random_array(rng, (2, 72, 40), np.float16), random_array(rng, (2, 40, 80), np.float16)
    layouts = [layout if index == which else "contiguous" for index in range(3)]
    check_product(device, a, b, layouts=layouts, path="sm90", config=nbkern.GemmConfig(tile=(64, 64)))


@pytest.mark.parametrize("strides", [(0, 2), (2, 0), (0, 0), (16, 2)], ids=str)
def test_operands_whose_elements_repeat(device, rng, strides):
    memory = random_array(rng, 1000, np.float16)
    a, b = np.lib.stride_tricks.as_strided(memory, (48, 40), strides), random_array(rng, (40, 24), np.float16)
    check_product(device, a, b, layouts=(strides, "contiguous", "contiguous"), path="sm90")


def test_odd_sizes_are_repacked_and_stay_on_the_fast_path(device, rng):
    a, b = random_array(rng, (255, 257), np.float16), random_array(rng, (257, 253), np.float16)
    report, _ = check_product(device, a, b, layouts=("contiguous",) * 3, path="sm90")
    assert kernels_of(report)[:3] == ["repack", "repack", "gemm_sm90"]


@pytest.mark.parametrize("dtype", [np.float16, np.complex64])
def test_out_may_be_an_input(device, rng, dtype):
    a = random_array(rng, (72, 72), dtype)
    there = Guarded.holding(a)
    nbkern.matmul(there.array, there.array.T, out=there.array)
    assert_product(there.read(), a, a.T)


@pytest.mark.parametrize("a_dtype", DTYPES, ids=str)
def test_promotion_is_numpys(a_dtype):
    for b_dtype in DTYPES:
        if {a_dtype.name, b_dtype.name} == {"float16", "bfloat16"}:
            expected = "float32"
        elif bfloat16 in (a_dtype, b_dtype):
            other = b_dtype if a_dtype == bfloat16 else a_dtype
            expected = "bfloat16" if other.itemsize == 1 or other == bfloat16 else np.result_type(other, "f4").name
        else:
            expected = (np.ones((1, 1), a_dtype) @ np.ones((1, 1), b_dtype)).dtype.name
        assert promote(BY_NAME[a_dtype.name], BY_NAME[b_dtype.name]).name == expected


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "dtype", "expected"),
    [
        (bfloat16, np.float16, None, np.float32),
        (np.int8, np.uint8, None, np.int16),
        (np.int32, np.float32, None, np.float64),
        (np.float32, np.complex64, None, np.complex64),
        (np.int8, np.int8, np.int32, np.int32),
        (np.bool_, np.bool_, np.int32, np.int32),
        (np.float32, np.float32, np.float16, np.float16),
        (np.float16, np.float16, np.float64, np.float64),
    ],
)
def test_mixed_types(device, rng, a_dtype, b_dtype, dtype, expected):
    a, b = random_array(rng, (3, 36), a_dtype), random_array(rng, (36, 5), b_dtype)
    got = nbkern.matmul(a, b, dtype=dtype)
    assert got.dtype == expected
    assert_product(got, a, b)


@pytest.mark.parametrize("shapes", [((2, 70), (70, 40)), ((2, 1, 2, 1, 2, 5), (2, 1, 3, 5, 3))], ids=str)
def test_complex_products_that_are_transposed_or_repeated(device, rng, shapes):
    check_product(device, *(random_array(rng, shape, np.complex64) for shape in shapes), layouts=("contiguous",) * 3)


def test_as_many_axes_as_numpy_allows(device):
    a = np.full((1,) * 62 + (2, 2), 3, np.float16)
    assert nbkern.matmul(a, a).tolist() == np.full_like(a, 18).tolist()


def test_panels_of_k_keep_the_products_types(device, rng):
    a, b = (rng.integers(-3, 4, shape, np.int8) for shape in ((16, 2048), (2048, 16)))
    with nbkern.options(memory_limit=60000):
        assert nbkern.explain(nbkern.matmul, a, b, dtype="f2").path == "sm90"
        assert_product(nbkern.matmul(a, b, dtype="f2"), a, b)


def test_lists(device):
    assert nbkern.matmul([[1, 2], [3, 4]], [5, 6]).tolist() == [17, 39]


@pytest.mark.parametrize("shapes", [((6000,), (6000,)), ((9000,), (9000, 3)), ((3, 9000), (9000,))], ids=str)
def test_long_dot_products_are_split(device, rng, shapes):
    a, b = (random_array(rng, shape, np.float32) for shape in shapes)
    report, _ = check_product(device, a, b, layouts=("contiguous",) * 3)
    assert kernels_of(report) == ["dots", "dots"]


@pytest.mark.parametrize("path", PATHS)
def test_infinities_and_nans_stay_in_their_own_rows(device, rng, path):
    a, b = random_array(rng, (70, 50), np.float16), random_array(rng, (50, 72), np.float16)
    a[3, 49], a[69, 0] = np.nan, np.inf
    with nbkern.options(arch=path):
        got = nbkern.matmul(a, b, config=nbkern.GemmConfig(tile=(64, 64), swap=False))
    assert np.isnan(got[3]).all()
    np.testing.assert_array_equal(got[69], np.copysign(np.inf, b[0]))
    assert_product(np.delete(got, [3, 69], 0), np.delete(a, [3, 69], 0), b)


def random_call(rng, dtypes, largest):
    sizes = [
        int(rng.choice([0, 1, rng.integers(2, 20), rng.integers(20, largest)], p=[0.02, 0.1, 0.28, 0.6])) for _ in "mnk"
    ]
    batch = rng.integers(1, 4, rng.choice(4, p=[0.55, 0.25, 0.15, 0.05]))
    dtype = dtypes[rng.integers(len(dtypes))]
    operands = []
    for matrix in ((sizes[0], sizes[2]), (sizes[2], sizes[1])):
        own_batch = np.where(rng.random(len(batch)) < 0.3, 1, batch)[rng.integers(len(batch) + 1) :]
        shape = (sizes[2],) if rng.random() < 0.1 else (*map(int, own_batch), *matrix)
        operands.append(random_array(rng, shape, dtype))
    return operands, [LAYOUTS[index] for index in rng.integers(len(LAYOUTS), size=3)]


@pytest.mark.parametrize("seed", [s if s < 12 else pytest.param(s, marks=pytest.mark.full) for s in range(240)])
def test_random_calls(device, seed):
    rng = np.random.default_rng(seed)
    (a, b), layouts = random_call(rng, [np.float16] if seed < 12 else [np.float16, bfloat16] * 4 + DTYPES, 150)
    with nbkern.options(arch=PATHS[seed % 3]):
        check_product(device, a, b, layouts=layouts)
