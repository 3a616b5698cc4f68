import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.checking import assert_product
from support.frameworks import FOREIGN, WITH_ALLOCATORS, everywhere, framework
from support.products import random_matrices

import nbkern


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS, *FOREIGN))
def test_each_framework_gets_its_own_kind_back_call_after_call(device, name):
    kind = framework(name)
    for k in (40, 37):  # the second needs scratch, to repack
        problems = [random_matrices(seed, k=k) for seed in range(3)]
        arrays = [(kind.put(a), kind.put(b)) for a, b in problems]
        results = [nbkern.matmul(a, b) for a, b in arrays]
        for result, (a, b) in zip(results, problems, strict=True):
            assert isinstance(result, kind.result_type)
            assert_product(kind.get(result), a, b)
    report = nbkern.explain(nbkern.matmul, *arrays[0])
    assert report.device == device and report.scratch and not report.uploads


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS))
def test_host_and_device_operands_mix(device, name):
    kind, (a, b) = framework(name), random_matrices()
    assert_product(kind.get(nbkern.matmul(a, kind.put(b))), a, b)
    out = kind.put(np.full((24, 16), np.nan, np.float32))
    assert nbkern.matmul(a, b, out) is out
    assert_product(kind.get(out), a, b)
    assert_product(nbkern.to_host(out), a, b)
    on_host = Guarded((24, 16), "float16", "stepped", on_host=True)
    nbkern.matmul(kind.put(a), kind.put(b), on_host.array)
    assert_product(on_host.read(), a, b)


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS, *FOREIGN))
def test_empty_operands(device, name):
    kind, (a, b) = framework(name), random_matrices(k=0)
    np.testing.assert_array_equal(kind.get(nbkern.matmul(kind.put(a), kind.put(b))), np.zeros((24, 16)))
    a, b = random_matrices(m=0)
    assert nbkern.matmul(kind.put(a), kind.put(b)).shape == (0, 16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_and_out_in_any_layout(device, layout):
    a, b = random_matrices()
    first, second, out = Guarded.holding(a, layout), Guarded.holding(b, layout), Guarded((24, 16), "float16", layout)
    assert nbkern.matmul(first.array, second.array, out.array) is out.array
    assert place_of(out.array) == device
    assert_product(out.read(), a, b)
    first.assert_untouched()
    second.assert_untouched()


def test_one_plan_follows_arrays_that_move_and_come_to_overlap(device):
    values, b = random_matrices(m=96, k=16, n=16)
    second = nbkern.to_device(b)
    for source, target in ((0, 48), (24, 48), (24, 72), (24, 24), (24, 30), (0, 48)):
        whole = nbkern.to_device(values)
        nbkern.matmul(whole[source : source + 24], second, whole[target : target + 24])
        after, written = nbkern.to_host(whole), np.s_[target : target + 24]
        assert_product(after[written], values[source : source + 24], b)
        np.testing.assert_array_equal(np.delete(after, written, 0), np.delete(values, written, 0))


def test_the_matmul_operator(device):
    a, b = random_matrices()
    for result in (nbkern.to_device(a) @ b, a @ nbkern.to_device(b)):
        assert place_of(result) == device
        assert_product(nbkern.to_host(result), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("first", "second"), [("torch", "cupy"), ("cupy", "jax"), ("jax", "torch"), ("numba", "nbkern")]
)
def test_frameworks_mix(device, first, second):
    first, second, (a, b) = framework(first), framework(second), random_matrices()
    for _ in range(2):
        result = nbkern.matmul(first.put(a), second.put(b))
        assert isinstance(result, first.result_type)
        assert_product(first.get(result), a, b)


@pytest.mark.gpu
def test_a_cupy_array_flipped_and_transposed(device):
    cupy, (a, b) = pytest.importorskip("cupy"), random_matrices()
    twisted = cupy.asarray(np.ascontiguousarray(a.T[::-1]))[::-1].T
    assert min(twisted.strides) < 0
    result = nbkern.matmul(twisted, cupy.asarray(b))
    assert result.flags.c_contiguous
    assert_product(result.get(), a, b)
    np.testing.assert_array_equal(result.get(), nbkern.matmul(cupy.asarray(a), cupy.asarray(b)).get())


@pytest.mark.gpu
def test_bfloat16_in_pytorch_and_jax(device):
    torch, jax, (a, b) = pytest.importorskip("torch"), framework("jax"), random_matrices(dtype="bfloat16")
    result = nbkern.matmul(*(torch.from_numpy(x.astype(np.float32)).cuda().bfloat16() for x in (a, b)))
    assert (result.dtype, result.is_cuda, result.is_contiguous()) == (torch.bfloat16, True, True)
    assert_product(result.float().cpu().numpy().astype(a.dtype), a, b)
    assert_product(nbkern.to_host(nbkern.matmul(jax.put(a), jax.put(b))), a, b)
    with pytest.raises(ValueError, match="out is read-only"):
        nbkern.matmul(a, b, jax.put(a[:, :16].copy()))


@pytest.mark.gpu
def test_autograd_notices_a_saved_tensor_that_out_overwrote(device):
    torch, kind = pytest.importorskip("torch"), framework("torch")
    a, b = map(kind.put, random_matrices())
    out = nbkern.matmul(a, b)
    for _ in range(2):
        loss = (torch.ones_like(out, requires_grad=True) * out).sum()
        nbkern.matmul(a, b, out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
