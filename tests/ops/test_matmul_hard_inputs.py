"""Inputs that other libraries got wrong."""

import numpy as np
import pytest
from support import direct
from support.arrays import Guarded, uninitialised
from support.checking import PATHS, assert_product, check_product
from support.marks import full

import nbkern
from nbkern.compiler import Kernel, Parameter
from nbkern.plan.block import BlockPlan, RolePlan
from nbkern.plan.dtypes import float64, int32
from nbkern.plan.image import KernelSpec
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.strided import StridedAccess
from nbkern.plan.view import View
from nbkern.tile.strided import StridedArray


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_a_sum_of_no_terms_overwrites_out_with_zeros(device, dtype):
    _, got = check_product(device, np.empty((2, 0), dtype), np.empty((0, 3), dtype))
    assert got.tobytes() == bytes(got.nbytes)


@pytest.mark.parametrize(
    "config",
    [
        nbkern.GemmConfig(tile=(64, 64), schedule="tiles"),
        full(nbkern.GemmConfig(tile=(128, 128), schedule="split_k")),
        full(nbkern.GemmConfig(swap=True)),
    ],
    ids=["tiles", "split", "swapped"],
)
@pytest.mark.parametrize("path", ["sm90", full("sm80")])
def test_tf32_keeps_the_largest_numbers_finite_and_infinity_infinite(device, path, config):
    rng, largest = np.random.default_rng(0), np.finfo(np.float32).max
    a, b = (rng.uniform(-0.4, 0.4, shape).astype(np.float32) for shape in ((75, 37 if config.swap else 270), (270, 11)))
    b = b[: a.shape[1]]
    a[[9, 74], -1], b[2, 10], b[-1, 3] = (largest, -largest), largest, 0
    with nbkern.options(arch=path):
        check_product(device, a, b, path=path, tf32=True, config=config)
        a[20, 1], a[21, 1] = np.inf, np.nan
        got = nbkern.to_host(nbkern.matmul(nbkern.to_device(a), nbkern.to_device(b), tf32=True, config=config))
    assert (got[20, :10] == np.inf * b[1, :10]).all() and np.isnan(got[21]).all()
    assert np.isfinite(np.delete(got, (20, 21), 0)).all()


@pytest.mark.parametrize(("arch", "path"), [("sm80", "portable"), full("sm90", "sm90")])
def test_float32_is_not_rounded_to_tf32(device, arch, path):
    b = np.arange(2116, dtype=np.float32).reshape(46, 46)
    with nbkern.options(arch=arch):
        _, got = check_product(device, np.identity(46, np.float32), b, path=path)
    np.testing.assert_array_equal(got, b)


@pytest.mark.parametrize("path", PATHS)
def test_float16_is_summed_in_float32(device, path):
    with nbkern.options(arch=path):
        assert nbkern.matmul(np.ones(4096, np.float16), np.ones(4096, np.float16)) == 4096
        ones = np.ones((24, 4096), np.float16)
        assert (check_product(device, ones, ones.T, path=path)[1] == 4096).all()


@pytest.mark.parametrize("path", PATHS)
def test_a_finite_result_survives_terms_that_overflow_float16(device, path):
    a = np.tile(np.array([60000, -60000, 1, 0], np.float16), (24, 8))
    with nbkern.options(arch=path):
        assert (nbkern.matmul(a, np.full((32, 24), 2, np.float16)) == 16).all()


@pytest.mark.gpu
def test_a_result_of_more_than_two_billion_elements(device):
    a, b = nbkern.to_device(np.ones((32769, 16), np.int8)), nbkern.to_device(np.ones((16, 65536), np.int8))
    got = nbkern.to_host(nbkern.matmul(a, b))
    assert got.shape == (32769, 65536)
    assert got.min() == got.max() == 16


@pytest.mark.parametrize(("dtype", "path"), [(np.int8, "portable"), *((np.float16, path) for path in PATHS[:2])])
def test_rows_that_start_beyond_two_billion_bytes(device, dtype, path):
    """The same kind of fault on little data: the rows lie far apart."""
    rows, pitch, size = 33, 2**26, np.dtype(dtype).itemsize
    far = uninitialised((rows, 64), (pitch, size), dtype)
    a, b = np.arange(rows * 16).reshape(rows, 16).astype(dtype) % 3, np.ones((16, 64), dtype)
    with nbkern.options(arch=path):
        assert nbkern.explain(nbkern.matmul, a, b, far).path == path
        nbkern.matmul(a, b, out=far)
        again = nbkern.matmul(far, np.identity(64, dtype))
    assert_product(nbkern.to_host(again), a, b)


def far_column_kernel():
    def far_column(array, column):
        matrix = array[0, 0, 0].with_adjacent_columns().moved(0, column)
        matrix.store_run(0, 0, (1.5, 2.5))

    parameters = {"array": StridedArray.describe(StridedAccess(float64)), "column": Parameter(int32)}
    return Kernel(far_column, BlockPlan((RolePlan("worker", 1),)), parameters)


def test_columns_that_start_beyond_two_billion_bytes(device):
    column = 2**28 + 2
    row = uninitialised((1, column + 2), (0, 8), np.float64)
    array = StridedAccess(float64).argument(View(Pointer(0), Layout.contiguous(row.shape, float64))) | {"pointer": row}
    direct.launch(KernelSpec(far_column_kernel), 1, array=array, column=column)
    assert nbkern.to_host(row[0, column:]).tolist() == [1.5, 2.5]


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm90", "sm80"])
def test_a_product_whose_lines_are_longer_than_two_billion_bytes(device, path):
    import torch

    x = torch.zeros(9, 2**28 + 4096, dtype=torch.float64, device="cuda")
    x[:, -64:] = torch.randn(9, 64)
    tail = x[:, -64:].cpu().numpy()
    with nbkern.options(arch=path):
        assert nbkern.explain(nbkern.matmul, x, x.T).path == path
        assert_product(nbkern.matmul(x, x.T).cpu().numpy(), tail, tail.T)


def test_more_than_65535_matrices(device):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((66000, 1, 1)).astype(np.float16) for _ in "ab")
    check_product(device, a, b, layouts=("contiguous",) * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
def test_more_than_65535_tiled_matrices(device, path):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32).astype(np.float16) for shape in ((66000, 24, 8), (66000, 8, 16)))
    with nbkern.options(arch=path):
        check_product(device, a, b, layouts=("contiguous",) * 3, path=path)


@pytest.mark.gpu
def test_a_large_ragged_product_gives_the_same_bits_200_times(device):
    import torch

    a, b = ((torch.rand(shape, device="cuda") - 0.5).half() for shape in ((8192, 8200), (8200, 8192)))
    first, expected = nbkern.matmul(a, b), a.double() @ b.double()
    assert nbkern.explain(nbkern.matmul, a, b).path == "sm90"
    assert ((first - expected).abs() <= expected.abs() * 2**-11 + 1e-3).all()
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(199):
        differing += (nbkern.matmul(a, b, out=torch.full_like(first, torch.nan)) != first).sum()
    assert differing == 0


def test_a_ragged_product_gives_the_same_bits_in_any_order_of_events(device):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-0.5, 0.5, shape).astype(np.float16) for shape in ((256, 264), (264, 256)))
    results = []
    for seed in range(3):
        with nbkern.options(seed=seed):
            results.append(check_product(device, a, b, path="sm90")[1].tobytes())
    assert len(set(results)) == 1


def test_an_array_flipped_on_one_axis_and_transposed(device):
    a = np.random.default_rng(0).standard_normal((40, 48)).astype(np.float16)
    there = Guarded.holding(a).array
    assert_product(nbkern.to_host(nbkern.matmul(there[::-1].T, there)), a[::-1].T, a)
