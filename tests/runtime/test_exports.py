"""A DeviceArray in another framework's hands. Calls are warmed up first, as in test_streams."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support.frameworks import OnlyInterface
from support.streams import capture, is_busy, keep_busy, new_stream

import nbkern
from nbkern.plan.dtypes import BY_NAME
from nbkern.runtime import quarantine
from nbkern.runtime.devices import open_gpu
from nbkern.runtime.driver import check

ONES = np.ones((256, 256), np.float16)
FIRST, LATER = 256 * ONES, 1024 * ONES
UNNAMED = pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
gpu = pytest.mark.gpu


@pytest.fixture
def operands(device):
    ones, twos = nbkern.to_device(ONES), nbkern.to_device(2 * ONES)
    nbkern.to_host(ones @ ones)
    return ones, twos


@pytest.fixture(params=["kept", "released"])
def either_fate(request, monkeypatch):
    """A dropped export waits for others to join it, or is released by the next allocation."""
    if request.param == "released":
        monkeypatch.setattr(quarantine, "_MOST_ARRAYS", 1)


def overwrite_free_memory(twos):
    later = [twos @ twos for _ in range(16)]
    np.testing.assert_array_equal(nbkern.to_host(later[0]), LATER)


@gpu
@pytest.mark.parametrize("way", ["dlpack", "dlpack, on another stream", "interface"])
def test_pytorch_reads_a_dropped_array_late(operands, either_fate, way):
    torch, (ones, twos) = pytest.importorskip("torch"), operands
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.from_numpy(ONES).cuda().clone()
    result = ones @ ones
    torch.cuda.synchronize()
    with torch.cuda.stream(side) if way == "dlpack" else contextlib.nullcontext():
        tensor = (
            torch.as_tensor(OnlyInterface(result), device="cuda") if way == "interface" else torch.from_dlpack(result)
        )
    with torch.cuda.stream(side):
        keep_busy(side)
        copy = tensor.clone()
    del result, tensor
    overwrite_free_memory(twos)
    side.synchronize()
    np.testing.assert_array_equal(copy.cpu().numpy(), FIRST)


@gpu
def test_the_consumers_stream_may_be_gone_with_its_read_still_to_run(operands, either_fate):
    ones, twos = operands
    result, copy = ones @ ones, nbkern.to_device(0 * ONES)
    with new_stream() as stream:
        capsule = result.__dlpack__(stream=stream)
        keep_busy(stream)
        check(cu.cuMemcpyDtoDAsync(copy._address, result._address, ONES.nbytes, stream))
    del result, capsule
    overwrite_free_memory(twos)
    with open_gpu().current():
        check(cu.cuCtxSynchronize())
    np.testing.assert_array_equal(nbkern.to_host(copy), FIRST)


@gpu
def test_an_array_exported_to_a_capture_lasts_as_long_as_the_graph(operands, either_fate):
    torch, (ones, twos) = pytest.importorskip("torch"), operands
    result, graph = ones @ ones, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copy = torch.from_dlpack(result).clone()
    del result
    overwrite_free_memory(twos)
    graph.replay()
    np.testing.assert_array_equal(copy.cpu().numpy(), FIRST)


@gpu
@pytest.mark.parametrize("blocking", [False, True])
def test_an_export_may_die_during_a_capture(operands, either_fate, blocking):
    (ones, twos), out = operands, nbkern.to_device(0 * ONES)
    doomed = OnlyInterface(ones @ ones)
    with new_stream(blocking) as stream:
        with capture(stream) as replay:
            del doomed
            nbkern.matmul(twos[:, 1:], twos[1:], out, stream=stream)  # allocates scratch, to repack
        replay()
    np.testing.assert_array_equal(nbkern.to_host(out), LATER - 4)


@gpu
def test_exports_in_one_thread_leave_pytorchs_capture_in_another_alone(operands, either_fate):
    torch, (ones, _) = pytest.importorskip("torch"), operands
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()

    def export():
        for _ in range(3):
            (ones @ ones).__dlpack__()

    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        copy = x.clone()
        other.submit(export).result()
    graph.replay()
    assert (copy == 1).all()


@gpu
def test_a_loop_of_exports_does_not_wait_for_the_gpu(operands, monkeypatch):
    monkeypatch.setattr(quarantine, "_MOST_ARRAYS", 4)
    ones, _ = operands

    def returns_early(stream):
        keep_busy(stream)
        for _ in range(20):
            (ones @ ones).__dlpack__(stream=stream)
        was_busy = is_busy(stream)
        check(cu.cuStreamSynchronize(stream))
        return was_busy

    with new_stream() as stream:
        assert any(returns_early(stream) for _ in range(3))  # a loaded host may be late once


@gpu
def test_a_loop_may_export_more_than_the_gpu_holds(device):
    tall = nbkern.to_device(np.ones((8192, 8), np.float16))
    addresses = set()
    for _ in range(2 * open_gpu().memory_bytes // 2**27):
        addresses.add((tall @ tall.T).__cuda_array_interface__["data"][0])
    assert len(addresses) * 2**27 <= open_gpu().memory_bytes / 8


def small_numbers(name):
    return np.arange(8, dtype=np.float32).reshape(2, 4).astype(BY_NAME[name].numpy)


@gpu
@UNNAMED
@pytest.mark.parametrize("module", ["cupy", "jax.numpy"])
def test_a_type_with_no_typestr_is_not_passed_off_as_bytes(device, module, name):
    asarray, array = pytest.importorskip(module).asarray, nbkern.to_device(small_numbers(name))
    with pytest.raises((TypeError, AttributeError), match="DLPack"):
        asarray(array)


@gpu
@UNNAMED
def test_dlpack_names_those_types_to_jax(device, name):
    values = small_numbers(name)
    found = np.asarray(pytest.importorskip("jax.numpy").from_dlpack(nbkern.to_device(values)))
    assert (found.dtype, found.tobytes()) == (values.dtype, values.tobytes())


@UNNAMED
def test_an_interface_that_holds_such_a_type_is_refused(device, name):
    class Producer:
        def __init__(self):
            typestr = BY_NAME[name].numpy.str
            self.__cuda_array_interface__ = {"version": 3, "shape": (2, 2), "typestr": typestr, "data": (4096, False)}

    with pytest.raises(TypeError, match=r"a's CUDA Array Interface .* DLPack"):
        nbkern.matmul(Producer(), np.ones((2, 2), np.float16))


@gpu
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_an_fp8_result_for_cupy_keeps_its_type(device, name):
    cupy, x = pytest.importorskip("cupy"), np.linspace(-3, 3, 256, dtype=np.float16).reshape(2, 128)
    expected, _ = nbkern.quantize(x, name, block=(1, 128))
    found, _ = nbkern.quantize(cupy.asarray(x), name, block=(1, 128))
    assert isinstance(found, cupy.ndarray)
    assert (found.dtype, nbkern.to_host(found).tobytes()) == (expected.dtype, expected.tobytes())
