"""Large transfers, at small sizes: the buffers are shrunk instead."""

import threading
import time
import tracemalloc

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.checking import assert_product, bfloat16, random_array
from support.processes import run_script
from support.products import random_matrices

import nbkern
from nbkern.runtime import staging


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.int8, bfloat16, np.complex128])
def test_every_layout_goes_up_and_comes_down_in_pieces(device, small_buffers, layout, dtype):
    values = random_array(np.random.default_rng(0), (3, 9, 131), dtype)
    on_host, on_device = (Guarded.holding(values, layout, on_host=on_host) for on_host in (True, False))
    uploaded = nbkern.to_device(on_host.array)
    assert place_of(uploaded) == device
    for array in (uploaded, on_device.array):
        assert nbkern.to_host(array).tobytes() == values.tobytes()
    on_host.assert_untouched()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_reads_and_fills_any_layout(device, small_buffers, layout):
    a, b = random_matrices(m=72, k=40, n=48)
    inputs = [Guarded.holding(values, layout, on_host=True).array for values in (a, b)]
    out = Guarded((72, 48), "float16", layout, on_host=True)
    nbkern.matmul(*inputs, out.array)
    assert_product(out.read(), a, b)


def test_broadcast_arrays(device, small_buffers):
    a, b = random_matrices(m=72)
    wide = np.broadcast_to(a[:, None], (72, 3, 40))
    np.testing.assert_array_equal(nbkern.to_host(nbkern.to_device(wide)), wide)
    assert_product(nbkern.matmul(wide, b), wide, b)


def test_pieces_pass_through_a_bounded_set_of_buffers(device_type, small_buffers, monkeypatch):
    seen, upload = [], device_type.upload

    def watched(self, address, source, stream):
        seen.append((threading.get_ident(), source.ctypes.data, source.size))
        time.sleep(0.001)
        upload(self, address, source, stream)

    monkeypatch.setattr(device_type, "upload", watched)
    for _ in range(3):
        nbkern.to_device(np.zeros(20 * 1024, np.uint8))
    threads, buffers, sizes = map(set, zip(*seen, strict=True))
    assert len(seen) == 60 and sizes == {1024}
    assert 1 < len(threads) == len(buffers) <= small_buffers.copiers.count


def test_a_strided_byte_swapped_array_needs_no_temporary(device_type, small_buffers, monkeypatch):
    monkeypatch.setattr(staging, "pool", staging.Pool(copiers=2, touchers=1, buffer_bytes=2**17))
    values = np.arange(2**21, dtype=">f4").reshape(1024, -1)[::-1, ::2]
    allocate = device_type.allocate

    def allocate_then_trace(self, size, stream):  # the emulator's memory is the host's
        address = allocate(self, size, stream)
        tracemalloc.start()
        return address

    monkeypatch.setattr(device_type, "allocate", allocate_then_trace)
    try:
        uploaded = nbkern.to_device(values)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak < values.nbytes / 4
    np.testing.assert_array_equal(nbkern.to_host(uploaded), values)


def test_dense_arrays_that_count_as_pinned_pass_through_no_buffer(device_type, small_buffers, monkeypatch):
    a, b = random_matrices(m=72)
    monkeypatch.setattr(device_type, "is_pinned", lambda self, address: True)
    monkeypatch.setattr(staging.transfers, "copy_bits", None)
    assert_product(nbkern.matmul(a, b), a, b)


def test_a_slow_first_touch_never_overwrites_the_result(device, small_buffers, monkeypatch):
    submit = small_buffers.touchers.submit
    monkeypatch.setattr(small_buffers.touchers, "submit", lambda work: submit(lambda: (time.sleep(0.05), work())))
    result = nbkern.to_host(nbkern.to_device(np.full(8192, 7, np.uint8)))
    time.sleep(0.1)
    assert (result == 7).all()


def test_a_failed_copy_is_raised_and_the_next_call_works(device_type, small_buffers, meter, monkeypatch):
    def fail(*_):
        raise nbkern.Error("the bus is gone")

    a, b = random_matrices(m=72)
    with monkeypatch.context() as patch, pytest.raises(nbkern.Error, match="the bus is gone"):
        patch.setattr(device_type, "download", fail)
        nbkern.matmul(a, b)
    assert not meter.live
    assert_product(nbkern.matmul(a, b), a, b)


def test_staging_works_in_a_forked_child_and_while_python_exits():
    script = """
        import atexit, os, numpy as np, nbkern
        from nbkern.runtime.staging import STAGED_BYTES

        def round_trip(label):
            values = np.arange(STAGED_BYTES // 4, dtype=np.int32)
            print(label, np.array_equal(nbkern.to_host(nbkern.to_device(values)), values), flush=True)

        round_trip("parent")
        if not os.fork():
            round_trip("child")
            os._exit(0)
        os.wait()
        atexit.register(round_trip, "exit")
    """
    assert run_script(script, NBKERN_DEVICE="emulator").splitlines() == ["parent True", "child True", "exit True"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_large_product_at_the_real_sizes(device, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape, np.int8).astype(dtype) for shape in ((300_001, 256), (256, 256)))
    assert nbkern.explain(nbkern.matmul, a, b).panels.count > 1
    np.testing.assert_array_equal(nbkern.matmul(a, b), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.gpu
def test_pinned_tensors_are_copied_in_place(device, monkeypatch):
    torch = pytest.importorskip("torch")
    a, b = torch.randint(-2, 3, (staging.STAGED_BYTES // 1024, 256)).float().pin_memory(), torch.eye(256).pin_memory()
    out = torch.full_like(a, torch.nan).pin_memory()
    with monkeypatch.context() as patch:
        patch.setattr(staging.transfers, "copy_bits", None)
        assert torch.equal(nbkern.matmul(a, b, out), a)
    assert not nbkern.to_device([])._allocation.device.is_pinned(np.ones(2**20).ctypes.data)
