"""Inputs that other libraries got wrong."""

import numpy as np
import pytest
from support.arrays import Guarded, uninitialised
from support.checking import PATHS, assert_product, check_product

import nbkern


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_a_sum_of_no_terms_overwrites_out_with_zeros(device, dtype):
    _, got = check_product(device, np.empty((2, 0), dtype), np.empty((0, 3), dtype))
    assert got.tobytes() == bytes(got.nbytes)


def test_float32_is_not_rounded_to_tf32(device):
    b = np.arange(2116, dtype=np.float32).reshape(46, 46)
    _, got = check_product(device, np.identity(46, np.float32), b, path="portable")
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
