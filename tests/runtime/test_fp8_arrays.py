"""FP8 arrays pass in and out, and are repacked, with every code unchanged."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import bfloat16, kernels_of
from support.frameworks import OnlyDLPack
from support.marks import full
from support.quantize import E4M3, E5M2, assert_quantized, assert_same_numbers, spread_values

import nbkern
from nbkern.launch.entry import Operation, run
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.layout import Layout
from nbkern.runtime import dlpack
from nbkern.runtime.dtypes import as_dtype

CODES = np.arange(256, dtype=np.uint8).reshape(16, 16)
BOTH = pytest.mark.parametrize("dtype", [E4M3, E5M2])


def plan_copy(request):
    program = ProgramBuilder(request, request.out)
    copy(program, program.inputs[0], program.result, "copy")
    return program.finish("portable")


def copied(source, out, operation=Operation("copy", ("x",), plan_copy)):  # noqa: B008
    return run(operation, (source,), out, (), None)


@BOTH
def test_views_of_a_device_array(device, dtype):
    array = nbkern.to_device(CODES.view(dtype))
    for view in (lambda x: x, lambda x: x.T[1:, ::-3], lambda x: x.reshape(4, 64)[2]):
        got = nbkern.to_host(view(array))
        assert got.dtype == view(array).dtype == dtype
        np.testing.assert_array_equal(got.view(np.uint8), view(CODES))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "uint8", "bfloat16"])
def test_a_capsule_is_read_back_with_its_type(name, max_version):
    dtype = as_dtype(name, "dtype")

    class Producer:
        def __dlpack__(self, **_):
            return dlpack.export(Layout.contiguous((3, 2), dtype), 4096, 0, None, max_version)

        def __dlpack_device__(self):
            return dlpack.CUDA, 0

    view, found = dlpack.consume(Producer(), dlpack.NO_ORDERING)
    assert (view.ptr, view.shape, found) == (4096, (3, 2), dtype.numpy)


@BOTH
def test_pytorch_tensors(device, dtype):
    torch = pytest.importorskip("torch")
    place, theirs = "cuda" if device == "gpu" else "cpu", getattr(torch, np.dtype(dtype).name)
    tensor = torch.from_numpy(CODES).to(place).view(theirs)
    assert_same_numbers(copied(tensor.T, torch.empty(16, 16, device=place)).cpu().numpy(), CODES.view(dtype).T)
    x = spread_values((3, 128), np.float16)
    values, scales = nbkern.quantize(torch.from_numpy(x).to(place), theirs, block=(1, 128))
    assert (values.dtype, values.device.type, scales.device.type) == (theirs, place, place)
    assert_quantized(values.view(torch.uint8).cpu().numpy().view(dtype), scales.cpu().numpy(), x, dtype, (1, 128))


@BOTH
@pytest.mark.gpu
def test_dlpack_in_both_directions(device, dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(nbkern.to_device(CODES.view(dtype)).T)
    assert tensor.dtype == getattr(torch, np.dtype(dtype).name)
    back = nbkern.to_host(OnlyDLPack(tensor))
    assert back.dtype == dtype
    np.testing.assert_array_equal(back.view(np.uint8), CODES.T)


@pytest.mark.parametrize(
    ("card", "source", "target"),
    [
        ("A100", E4M3, bfloat16),
        full("T4", E4M3, np.float16),
        full("T4", E5M2, np.float32),
        full("H100", E5M2, bfloat16),
    ],
)
def test_every_code_is_widened_on_any_card(card, source, target):
    with nbkern.options(device="emulator", card=card):
        out = Guarded(CODES.shape, target, "transposed")
        copied(CODES.view(source), out.array)
        assert_same_numbers(out.read(), CODES.view(source))


@pytest.mark.parametrize(
    ("shape", "strides", "out_strides", "kernels"),
    [
        ((272, 144), "contiguous", "transposed", ["transpose"]),
        ((2, 3, 32, 48), "transposed", "padded", ["transpose"]),
        ((2, 37, 50), "padded", (2560, 1, 48), ["transpose", "repack", "repack"]),
        ((37, 48), "contiguous", (1, 48), ["transpose", "repack"]),
        ((32, 48), "offset", "transposed", ["repack"]),
        ((32, 50), "contiguous", "transposed", ["repack"]),
        ((32, 48), "contiguous", "padded", ["repack"]),
    ],
    ids=str,
)
def test_bytes_are_transposed_in_squares_where_they_are_aligned(device, shape, strides, out_strides, kernels):
    codes = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    given, out = Guarded.holding(codes.view(E4M3), strides), Guarded(shape, E4M3, out_strides)
    assert kernels_of(nbkern.explain(copied, given.array, out.array)) == kernels
    copied(given.array, out.array)
    np.testing.assert_array_equal(out.read().view(np.uint8), codes)
