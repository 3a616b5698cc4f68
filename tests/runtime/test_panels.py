"""Products that are larger than the memory they may use."""

import contextvars
import io
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import assert_product, bfloat16, random_array
from support.frameworks import WITH_ALLOCATORS, everywhere, framework
from support.products import random_matrices
from support.streams import keep_busy, new_stream

import nbkern
from nbkern.launch.panels import run as panel_run
from nbkern.launch.panels import split
from nbkern.runtime.emulated import EmulatedDevice


def operands(a_shape, b_shape, a_dtype=np.float16, b_dtype=None):
    rng = np.random.default_rng(0)
    return random_array(rng, a_shape, a_dtype), random_array(rng, b_shape, b_dtype or a_dtype)


def axes_cut(*arguments, **keywords):
    panels = nbkern.explain(nbkern.matmul, *arguments, **keywords).panels
    return set(panels.lengths) if panels else set()


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "limit", "axes"),
    [
        ((200, 24), (24, 16), 12_000, {"M"}),
        ((16, 24), (24, 200), 12_000, {"N"}),
        ((16, 500), (500, 16), 24_000, {"K"}),
        ((5, 16, 24), (5, 24, 16), 9_000, {"batch 0"}),
        ((3, 1, 16, 24), (3, 24, 16), 6_000, None),
        ((88, 8), (8, 88), 2_500, {"M", "N"}),
        ((3000,), (3000,), 9_000, {"K"}),
        ((300,), (3, 300, 8), 9_000, None),
        ((62, 120), (120, 62), 17_000, None),
        ((90, 0), (0, 90), 9_000, None),
        ((0, 90), (90, 90), 9_000, None),
    ],
)
def test_a_product_larger_than_the_limit_is_right_and_within_it(device, meter, a_shape, b_shape, limit, axes):
    a, b = operands(a_shape, b_shape)
    out = Guarded(np.matmul(a, b).shape, "float16", on_host=True)
    assert a.nbytes + b.nbytes + out.array.nbytes > limit
    with nbkern.options(memory_limit=limit):
        report = nbkern.explain(nbkern.matmul, a, b, out.array)
        assert (report.device, meter.peak) == (device, 0)
        assert axes in (None, set(report.panels.lengths))
        nbkern.matmul(a, b, out.array)
        assert_product(out.read(), a, b)
        assert nbkern.matmul(a, b).tobytes() == out.read().tobytes()
    assert meter.peak == report.panels.device_bytes <= limit and not meter.live
    assert "does not fit" in str(report)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "result"),
    [
        (bfloat16, bfloat16, None),
        (np.float16, np.float16, np.float32),
        (np.float64, np.float32, np.float16),
        (np.float64, np.float64, None),
        (np.complex64, np.float32, None),
        (np.int32, np.int32, np.int8),
        (np.int8, np.uint8, np.int64),
        (np.bool_, np.bool_, None),
    ],
)
def test_every_kind_of_sum_can_be_cut(device, a_dtype, b_dtype, result):
    a, b = operands((3, 2000), (2000, 4), a_dtype, b_dtype)
    if a.dtype == bool:
        a[0], a[1, 100:] = False, False  # one row never finds a pair, and one only in the first panel
    with nbkern.options(memory_limit=(a.nbytes + b.nbytes) // 3):
        assert "K" in axes_cut(a, b, dtype=result)
        got = nbkern.matmul(a, b, dtype=result)
    assert got.dtype == (result or np.result_type(a, b))
    assert_product(got, a, b)


def test_parts_of_a_sum_are_rounded_once(device):
    a = np.concatenate([np.full(1024, 1000), np.ones(1023), [0], np.full(1024, -1000)]).astype(np.float16)
    with nbkern.options(memory_limit=6_000):
        assert axes_cut(a, np.ones_like(a)) == {"K"}
        assert nbkern.matmul(a, np.ones_like(a)) == 1023


@pytest.mark.parametrize("layout", ["transposed", "reversed", "stepped", "byte_swapped"])
def test_panels_of_any_layout(device, layout):
    a, b = operands((40, 130), (130, 40))
    inputs = [Guarded.holding(values, layout, on_host=True).array for values in (a, b)]
    out = Guarded((40, 40), "float16", layout, on_host=True)
    with nbkern.options(memory_limit=10_000):
        assert len(axes_cut(*inputs, out.array)) > 1
        nbkern.matmul(*inputs, out.array)
    assert_product(out.read(), a, b)


def test_axes_that_the_host_array_repeats(device):
    a, b = operands((1, 1, 24), (24, 16))
    a = np.broadcast_to(a, (3, 65, 24))
    with nbkern.options(memory_limit=4_000):
        assert "M" in axes_cut(a, b)
        assert_product(nbkern.matmul(a, b), a, b)


def test_config_applies_to_each_panel(device):
    (a, b), config = operands((200, 24), (24, 16)), nbkern.GemmConfig(tile=(64, 64), stages=3)
    with nbkern.options(memory_limit=12_000):
        report = nbkern.explain(nbkern.matmul, a, b, config=config)
        assert_product(nbkern.matmul(a, b, config=config), a, b)
    assert report.panels and (report.config.tile[:2], report.config.stages) == ((64, 64), 3)


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS))
@pytest.mark.parametrize("shapes", [((201, 24), (24, 16)), ((16, 700), (700, 16))])
def test_a_host_operand_in_panels_beside_a_device_one(device, name, shapes):
    kind, (a, b) = framework(name), operands(*shapes)
    on_device = kind.put(b)
    with nbkern.options(memory_limit=14_000):
        assert axes_cut(a, on_device)
        result = nbkern.matmul(a, on_device)
    assert isinstance(result, kind.result_type)
    assert_product(kind.get(result), a, b)


def test_panels_of_device_arrays_that_start_off_alignment(device):
    a, b = operands((30, 203), (203, 5), np.float32)
    right, out = Guarded.holding(b, "ragged"), Guarded((30, 5), "float32", "reversed")
    with nbkern.options(memory_limit=12_000):
        assert axes_cut(a, right.array, out.array)
        nbkern.matmul(a, right.array, out.array)
    assert_product(out.read(), a, b)


def test_memory_maps_in_and_out(device, tmp_path):
    a, b = operands((200, 24), (24, 16))
    np.save(tmp_path / "a.npy", a)
    mapped, out = np.load(tmp_path / "a.npy", mmap_mode="r"), np.memmap(tmp_path / "c", "f4", "w+", shape=(200, 16))
    with nbkern.options(memory_limit=12_000):
        assert axes_cut(mapped, b, out)
        assert nbkern.matmul(mapped, b, out) is out
    out.flush()
    assert_product(np.fromfile(tmp_path / "c", "f4").reshape(200, 16), a, b)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_out_may_overlap_an_input(device, tmp_path, through_a_file):
    a, b = operands((256, 16), (16, 16))
    source = target = a.copy()
    if through_a_file:
        np.save(tmp_path / "a.npy", a)
        source, target = (np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in ("r", "r+"))
    with nbkern.options(memory_limit=5_000):
        assert nbkern.explain(nbkern.matmul, source, b, target[::-1]).panels.count >= 8
        nbkern.matmul(source, b, target[::-1])
    assert_product(np.array(target[::-1]), a, b)


def test_errors_come_first_and_leave_out_alone(device, forbid_device_work):
    (a, b), out = operands((200, 24), (24, 16)), np.full((200, 16), 7, np.float16)
    on_device = nbkern.to_device(a), nbkern.to_device(b)
    forbid_device_work()
    with nbkern.options(memory_limit=12_000):
        with pytest.raises(ValueError, match=r"a has shape \(200, 24\)"):
            nbkern.matmul(a, b.T, out)
        with pytest.raises(TypeError, match="dtype is float32"):
            nbkern.matmul(a, b, out, dtype=np.float32)
    with nbkern.options(memory_limit=500):
        for function, *arguments in ((nbkern.matmul, a, b, out), (nbkern.matmul, *on_device), (nbkern.to_device, a)):
            with pytest.raises(MemoryError, match="memory_limit is 500"):
                function(*arguments)
    assert (out == 7).all()


def test_the_emulators_time_limit_counts_all_the_panels(forbid_device_work):
    a = np.broadcast_to(np.ones(4096, np.float16), (4096, 4096))
    forbid_device_work()
    with nbkern.options(device="emulator", memory_limit=2**20), pytest.raises(nbkern.Error, match="would take"):
        nbkern.matmul(a, a)


def test_a_full_device_gets_panels_unasked(device, meter, small_buffers):
    a, b = operands((200, 24), (24, 16))
    assert not axes_cut(a, b)
    meter.capacity = 12_000
    assert axes_cut(a, b) == {"M"}
    assert_product(nbkern.matmul(a, b), a, b)
    meter.capacity = 100
    with pytest.raises(MemoryError, match="even in panels"):
        nbkern.matmul(a, b)
    assert not meter.live


def test_panels_for_overlap_do_not_depend_on_the_free_memory(device, meter, small_buffers, monkeypatch):
    monkeypatch.setattr(split, "PANEL_BYTES", 8_000)
    a, b = operands((312, 24), (24, 16))
    reports = []
    for meter.capacity in (2**40, 30_000):
        reports.append(nbkern.explain(nbkern.matmul, a, b))
        assert_product(nbkern.matmul(a, b), a, b)
    assert reports[0].panels == reports[1].panels and reports[0].panels.count == 3
    assert "overlap" in str(reports[0]) and reports[0].uploads == {"a": a.nbytes, "b": b.nbytes}


def test_no_buffer_is_reused_before_its_kernel_has_run(monkeypatch):
    """The emulator is made to put off each launch until the host waits for it, as a slow GPU would."""
    queued, launcher = [], EmulatedDevice.launcher

    def put_off(self, launch):
        start = launcher(self, launch)
        return lambda *arguments: queued.append([start, arguments])

    def run_until(self, count):
        for entry in filter(None, queued[:count]):
            entry.pop(0)(*entry.pop())

    monkeypatch.setattr(EmulatedDevice, "launcher", put_off)
    monkeypatch.setattr(EmulatedDevice, "record", lambda self, stream: len(queued))
    monkeypatch.setattr(EmulatedDevice, "wait_on_host", run_until)
    for shapes, limit in ((((88, 8), (8, 88)), 2_500), (((40, 130), (130, 40)), 10_000)):
        a, b = operands(*shapes)
        with nbkern.options(device="emulator", sms=1, seed=8191, memory_limit=limit):  # plans that no other test has
            assert_product(nbkern.matmul(a, b), a, b)
    assert queued


@pytest.mark.gpu
def test_panels_on_a_busy_stream(device, meter):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((1500, 4100), (4100, 1300)))
    with new_stream() as stream, nbkern.options(memory_limit=2**23):
        assert len(axes_cut(a, b)) > 1
        for _ in range(2):  # the first call compiles while the stream drains
            keep_busy(stream)
            meter.peak = 0
            np.testing.assert_array_equal(nbkern.matmul(a, b, stream=stream), a.astype("f4") @ b.astype("f4"))
            assert 0 < meter.peak <= 2**23


def test_threads_share_the_pool(device):
    pairs = [random_matrices(seed, m=200, k=24) for seed in range(4)]
    with nbkern.options(memory_limit=12_000), ThreadPoolExecutor(4) as threads:
        results = [threads.submit(contextvars.copy_context().run, nbkern.matmul, *pair) for pair in pairs]
    for result, pair in zip(results, pairs, strict=True):
        assert_product(result.result(), *pair)


@pytest.mark.parametrize("method", ["allocate", "upload", "record", "wait_on_host", "download", "free"])
@pytest.mark.parametrize("at_call", [1, 3])
def test_ctrl_c_loses_nothing(device_type, meter, small_buffers, monkeypatch, method, at_call):
    a, b = operands((200, 24), (24, 16))
    original, calls = getattr(device_type, method), []

    def interrupting(*arguments):
        result = original(*arguments)
        calls.append(method)
        if len(calls) == at_call:
            os.kill(os.getpid(), signal.SIGINT)
        return result

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with nbkern.options(memory_limit=12_000):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(device_type, method, interrupting)
                nbkern.matmul(a, b)
            made = len(calls)
            assert not meter.live and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert_product(nbkern.matmul(a, b), a, b)
            assert len(calls) == made
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_progress_bar_is_drawn_only_on_a_terminal(device, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(panel_run, "PROGRESS_DELAY", 0)
    with nbkern.options(memory_limit=12_000):
        nbkern.matmul(*operands((200, 24), (24, 16)))
    assert ("matmul" in screen.getvalue() and "panel" in screen.getvalue()) == is_terminal
