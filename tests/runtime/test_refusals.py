"""Bad arguments get an error that names them, before anything is allocated, uploaded or launched."""

import warnings

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import assert_product
from support.frameworks import OnlyInterface
from support.products import random_matrices

import nbkern
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options

A, B = random_matrices()


@pytest.mark.parametrize(
    ("b", "error", "message"),
    [
        ("text", TypeError, "b is a str"),
        (None, TypeError, "b is a NoneType"),
        ({}, TypeError, "b is a dict"),
        ([["1"]], TypeError, "b is a list"),
        ([[1.0], [1.0, 2.0]], ValueError, "b cannot be made into an array"),
        (B.astype(str), TypeError, "b has dtype <U"),
        (B.astype(object), TypeError, "b has dtype object"),
        (B.astype(np.longdouble), TypeError, "b has dtype float128"),
        (np.zeros(B.shape, "M8[s]"), TypeError, "b has dtype datetime64"),
        (np.zeros(B.shape, "f2,f2"), TypeError, "b has dtype"),
        (np.ma.masked_less(B, 0), TypeError, "b is a masked array"),
        (B[1:], ValueError, "39"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("on_host", [True, False])
def test_a_bad_operand(device, forbid_device_work, on_host, b, error, message):
    out = Guarded((24, 16), "float16", on_host=on_host)
    forbid_device_work()
    with pytest.raises(error, match=message):
        nbkern.matmul(A, b, out.array)
    out.assert_untouched()


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("strides", [(0, 2), (32, 0), (30, 2), (32, 1)])
def test_an_out_whose_elements_overlap(device, forbid_device_work, on_host, strides):
    out = Guarded((24, 16), "float16", strides, on_host=on_host)
    forbid_device_work()
    with pytest.raises(ValueError, match=r"out has .* share memory"):
        nbkern.matmul(A, B, out.array)
    out.assert_untouched()


def test_an_out_that_cannot_be_written(device, forbid_device_work):
    out = Guarded((24, 16), "float16", on_host=True)
    nbkern.matmul(A, B, out.array)  # a known plan must not let it through
    out.array.flags.writeable = False
    forbid_device_work()
    with pytest.raises(ValueError, match="out is read-only"):
        nbkern.matmul(A, B, out.array)
    for literal in ([[0.0] * 16] * 24, np.float16(0)):
        with pytest.raises(TypeError, match="it must be an array"):
            nbkern.matmul(A, B, literal)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [({"stream": "default"}, TypeError, "stream"), ({"dtype": ["float16"]}, TypeError, "dtype")],
)
def test_a_bad_keyword_after_a_good_call(device, forbid_device_work, keywords, error, message):
    a, b = nbkern.to_device(A), nbkern.to_device(B)
    nbkern.matmul(a, b)
    forbid_device_work()
    with pytest.raises(error, match=message):
        nbkern.matmul(a, b, **keywords)


def test_arrays_on_two_devices():
    with pytest.raises(ValueError, match="a is on GPU 0 and b is on GPU 1"):
        choose_device(current_options(), {"a": 0, "b": 1})
    with nbkern.options(device="emulator"):
        emulated = nbkern.to_device(A)
    with nbkern.options(device="gpu"), pytest.raises(ValueError, match=r"a is on the emulator.*to_host\(a\)"):
        nbkern.matmul(emulated, B)


@pytest.mark.gpu
def test_arrays_on_a_gpu_beside_the_emulator(device):
    a, b = nbkern.to_device(A), nbkern.to_device(B)
    nbkern.matmul(a, b)
    with nbkern.options(device="emulator"):
        emulated = nbkern.to_device(B)
        with pytest.raises(ValueError, match="a is on GPU 0, but the options say device='emulator'"):
            nbkern.matmul(a, b)
    with pytest.raises(ValueError, match="a is on GPU 0 and b is on the emulator"):
        nbkern.matmul(a, emulated)


@pytest.mark.gpu
def test_bad_cuda_array_interfaces(device):
    a, out = nbkern.to_device(A), Guarded((24, 16), "float16")
    address = out.array.__cuda_array_interface__["data"][0]
    with pytest.raises(ValueError, match="out is read-only"):
        nbkern.matmul(A, B, OnlyInterface(out.array, data=(address, True)))
    with pytest.raises(TypeError, match="a is a masked array"):
        nbkern.matmul(OnlyInterface(a, mask=a), B, out.array)
    with pytest.raises(TypeError, match="does not say what its elements are"):
        nbkern.matmul(OnlyInterface(a, typestr="|V2"), B, out.array)
    out.assert_untouched()


def test_the_emulator_refuses_too_much_work_at_once(forbid_device_work):
    huge = np.broadcast_to(np.float16(1), (16384, 16384))
    forbid_device_work()
    with nbkern.options(device="emulator"):
        with pytest.raises(nbkern.Error, match="time_limit"):
            nbkern.matmul(huge, huge)
        with nbkern.options(time_limit=1e-9), pytest.raises(nbkern.Error, match="time_limit"):
            nbkern.matmul(A, B)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_that_cannot_be_read_as_they_lie(device, place):
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(A).to(place), torch.from_numpy(B).to(place)
    out = torch.full((24, 16), 7, dtype=torch.float16, device=place)
    weight = torch.nn.Parameter(b.clone())
    with torch.no_grad():  # and a known plan must not let the rest through
        assert_product(nbkern.matmul(a, weight, out.clone()).cpu().numpy(), A, B)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refused = [
            (weight, ValueError, "b requires gradients.*nbkern.torch"),
            (b.to_sparse(), TypeError, "b is a sparse_coo tensor"),
            (b.float().to_sparse_csr(), TypeError, "b is a sparse_csr tensor"),
            (torch.nested.nested_tensor([b, b]), TypeError, "b is a nested tensor"),
            (b.to("meta"), ValueError, "b is on PyTorch's meta device"),
            (torch._neg_view(b), ValueError, r"b.resolve_neg\(\)"),
            (b.to(torch.complex64).conj(), ValueError, r"b.resolve_conj\(\)"),
            (torch._efficientzerotensor(b.shape, dtype=b.dtype, device=place), TypeError, "no memory of its own"),
        ]
    for tensor, error, message in refused:
        with pytest.raises(error, match=message):
            nbkern.matmul(a, tensor, out)
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.vmap(lambda each: nbkern.matmul(a, each, out))(b[None])
    with pytest.raises(ValueError, match="share memory"):
        nbkern.matmul(a, b, out[:1].expand(24, 16))
    assert (out == 7).all()


def test_a_tensor_with_no_memory_is_never_bound():
    """Its address is null, as an empty one's is, and that of its slice is not."""
    torch = pytest.importorskip("torch")
    from nbkern.runtime.operands.torch_tensors import FORMS, GLANCES

    def sizes_of(tensor):
        return FORMS[torch.Tensor](GLANCES[torch.Tensor](tensor)[0])[1]

    assert sizes_of(torch.empty(0, 8)) == [0, 8, 32, 4]
    zeros = torch._efficientzerotensor((5, 8))
    for tensor in (zeros, zeros[1:]):
        with pytest.raises(LookupError):
            sizes_of(tensor)
        with pytest.raises(TypeError, match="no memory of its own"):
            nbkern.matmul(tensor, torch.ones(8, 8))
