import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.arrays import LAYOUTS, Guarded
from support.checking import assert_product, bfloat16
from support.frameworks import OnlyDLPack
from support.marks import full
from support.products import random_matrices

import nbkern


@pytest.mark.parametrize(
    ("layout", "dtype"), [*((layout, "float16") for layout in LAYOUTS), ("byte_swapped", "bfloat16")]
)
def test_operands_and_out_in_any_layout(device, layout, dtype):
    a, b = random_matrices(dtype=dtype)
    inputs = [Guarded.holding(values, layout, on_host=True) for values in (a, b)]
    for guarded in inputs:
        guarded.array.flags.writeable = False
    out = Guarded((24, 16), dtype, layout, on_host=True)
    assert nbkern.explain(nbkern.matmul, a, b).device == device
    assert nbkern.matmul(inputs[0].array, inputs[1].array, out.array) is out.array
    assert_product(out.read(), a, b)
    for guarded in inputs:
        guarded.assert_untouched()


def test_a_new_result_is_c_contiguous_and_its_own(device):
    a, b = random_matrices()
    result = nbkern.matmul(np.asfortranarray(a), np.broadcast_to(b, (2, *b.shape)))
    assert type(result) is np.ndarray
    assert result.flags.c_contiguous and result.flags.writeable and result.flags.owndata
    assert_product(result, a, np.stack([b, b]))


@pytest.mark.parametrize("dtype", ["float16", full(">f2"), full(bfloat16)], ids=str)
def test_windows_upload_only_what_they_span(device, request, dtype):
    signal = np.random.default_rng(0).standard_normal(430).astype(dtype)
    windows, filters = sliding_window_view(signal.view("u2"), 32).view(dtype), signal[:256].reshape(32, 8)
    assert nbkern.explain(nbkern.matmul, windows, filters).uploads["a"] == signal.nbytes
    assert nbkern.to_device(windows).strides == (64, 2)
    wide = [it.astype(np.dtype(dtype).newbyteorder("=")) for it in (windows, filters)]
    assert_product(nbkern.matmul(windows, filters), *wide)
    assert_product(nbkern.matmul(windows[::3, ::-1], filters), wide[0][::3, ::-1], wide[1])
    request.getfixturevalue("small_buffers")
    assert_product(nbkern.matmul(windows, filters), *wide)
    with nbkern.options(memory_limit=16_000):
        assert nbkern.explain(nbkern.matmul, windows, filters).panels
        assert_product(nbkern.matmul(windows, filters), *wide)


def test_out_may_be_an_input(device):
    a, b = random_matrices(m=16, k=16, n=16)
    assert_product(nbkern.matmul(changed := a.copy(), b, changed), a, b)


def test_two_vectors_give_a_scalar(device):
    a, b = random_matrices()
    result = nbkern.matmul(a[0], list(b[:, 0]))
    assert type(result) is np.float16
    assert_product(result, a[0], b[:, 0])


def test_memory_maps_and_dlpack_producers_on_the_host(device, tmp_path):
    a, b = random_matrices()
    np.save(tmp_path / "a.npy", a)
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=(24, 16))
    assert nbkern.matmul(np.load(tmp_path / "a.npy", mmap_mode="r"), OnlyDLPack(b), out) is out
    assert_product(out, a, b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pytorch_cpu_tensors_come_back_as_such(device, dtype):
    torch = pytest.importorskip("torch")
    a, b = random_matrices(dtype=dtype)
    first, second = (torch.from_numpy(x.astype(np.float32)).to(getattr(torch, dtype)) for x in (a, b.T.copy()))
    result = nbkern.matmul(first, second.T)
    assert (type(result), result.dtype, result.device.type) == (torch.Tensor, first.dtype, "cpu")
    assert_product(result.float().numpy().astype(a.dtype), a, b)

    out = torch.full((16, 48), torch.nan, dtype=first.dtype)
    version = out._version
    nbkern.matmul(first, second.T, out[:, ::2].T)
    assert torch.equal(out[:, ::2].T, result) and out[:, 1::2].isnan().all()
    assert out._version > version
