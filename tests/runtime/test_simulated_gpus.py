"""What the runtime asks of the driver, on GPUs and drivers of kinds that the machine need not have."""

import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.cards import B200, RTX_5090
from support.simulated_driver import MEMORY_BYTES, OK, SimulatedDriver

from nbkern.plan.card import H100
from nbkern.plan.dtypes import BY_NAME, float16, uint8
from nbkern.plan.image import TENSOR_MAP_BYTES
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer, TensorMap, Work
from nbkern.runtime import gpu_launcher, quarantine
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device import PackedLaunch
from nbkern.runtime.device_array import array_in
from nbkern.runtime.streams import DEFAULT_STREAM, LEGACY_STREAM

SIDE, OTHER = 10, 11  # streams
EXPORTS = {
    "dlpack": lambda array: array.__dlpack__(stream=SIDE),
    "dlpack, unordered": lambda array: array.__dlpack__(stream=-1),
    "interface": lambda array: array[1:].__cuda_array_interface__,
}


@pytest.fixture(autouse=True)
def without_frameworks(monkeypatch):
    """A real one would be asked for its current stream."""
    monkeypatch.setattr(quarantine, "sys", SimpleNamespace(modules={}))


@pytest.fixture
def driver(monkeypatch):
    return SimulatedDriver(monkeypatch)


@pytest.fixture
def no_pools(monkeypatch):
    return SimulatedDriver(monkeypatch, has_pools=False)


def new_array(driver, size=512, dtype=uint8):
    allocation = Allocation(driver.gpu, size, DEFAULT_STREAM)
    return array_in(allocation, Layout.contiguous((size // dtype.itemsize,), dtype), allocation.address)


@pytest.mark.parametrize("version", [12020, 13000])
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_loop_of_exports_frees_each_behind_its_reader_on_any_stream(monkeypatch, export, version):
    driver, reads = SimulatedDriver(monkeypatch, version=version), {}
    for _ in range(200):
        export(array := new_array(driver))
        reads[array._address] = driver.queue(OTHER)
        driver.destroy(OTHER)
        del array
        assert sum(driver.sizes.values()) <= MEMORY_BYTES / 32
    assert all(reads[address] in behind for address, behind in driver.freed_behind.items())
    assert driver.host_waits == 0 or version < 12050


def test_an_array_that_was_never_exported_is_freed_at_once_and_waits_for_nothing(driver):
    driver.queue(OTHER)
    new_array(driver)
    assert list(driver.freed_behind.values()) == [set()]


def test_many_tiny_exports_do_not_pile_up(driver):
    for _ in range(3000):
        new_array(driver, 2).__dlpack__()
    assert len(driver.sizes) <= 1024


def test_a_large_export_does_not_wait_for_the_next_call(driver):
    new_array(driver, MEMORY_BYTES // 8).__dlpack__()
    assert not driver.sizes


def test_dropped_exports_make_room_on_a_full_gpu(driver):
    new_array(driver).__dlpack__()
    assert new_array(driver, MEMORY_BYTES).size == MEMORY_BYTES


def test_exports_are_not_released_during_a_capture(driver):
    cuda = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda _: SimpleNamespace(cuda_stream=SIDE))
    cuda.graph = SimpleNamespace(default_capture_stream=None)
    small, large = (new_array(driver, MEMORY_BYTES // share).__dlpack__() for share in (32, 8))
    driver.capturing.add(SIDE)
    del small
    with driver.gpu.scratch(512, SIDE):
        quarantine.sys.modules["torch"] = SimpleNamespace(cuda=cuda)
        del large
    assert len(driver.sizes) == 2
    driver.capturing.clear()
    new_array(driver)
    assert not driver.sizes


def test_an_array_exported_to_a_capture_is_never_freed(driver):
    array = new_array(driver, MEMORY_BYTES // 8)
    driver.capturing.add(SIDE)
    array.__dlpack__(stream=SIDE)
    driver.capturing.clear()
    del array
    assert len(driver.sizes) == 1


def test_reads_on_two_streams_that_had_one_handle_both_come_before_the_free(driver):
    allocation, reads = Allocation(driver.gpu, 512, DEFAULT_STREAM), set()
    for _ in range(2):
        allocation.before_use(SIDE, writes=False)
        reads.add(driver.queue(SIDE))
        allocation.after_use(SIDE, writes=False)
        driver.destroy(SIDE)
    del allocation
    assert list(driver.freed_behind.values()) == [reads]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_interface_is_withheld_from_types_that_it_cannot_name(driver, name):
    with pytest.raises(AttributeError, match="DLPack"):
        EXPORTS["interface"](new_array(driver, dtype=BY_NAME[name]))
    assert EXPORTS["interface"](new_array(driver, dtype=float16))["typestr"] == "<f2"


def launcher_of(card, tensor_maps=()):
    image = SimpleNamespace(threads=32, shared_bytes=0, overlaps_previous=False)
    return gpu_launcher.GpuLauncher(
        None, PackedLaunch(image, 1, bytes(TENSOR_MAP_BYTES), (), tensor_maps, Work()), card
    )


def test_the_default_stream_reaches_the_driver_as_the_legacy_one(driver, monkeypatch):
    gpu, values, launched = driver.gpu, np.zeros(8, np.uint8), []
    with gpu.scratch(8, DEFAULT_STREAM) as address:
        gpu.upload(address, values, DEFAULT_STREAM)
        gpu.copy(address, address, 8, DEFAULT_STREAM)
        gpu.download(values, address, DEFAULT_STREAM)
        gpu.order(DEFAULT_STREAM, SIDE)
        gpu.order(SIDE, DEFAULT_STREAM)
    assert len(driver.behind(LEGACY_STREAM)) == 3 and not gpu.is_capturing(DEFAULT_STREAM)
    monkeypatch.setattr(
        gpu_launcher, "_launch_kernel", lambda config, *_: launched.append(int(config.hStream)) or (OK,)
    )
    launcher = launcher_of(H100)
    for stream in (DEFAULT_STREAM, SIDE, DEFAULT_STREAM):
        launcher.launch([], stream)
    assert launched == [LEGACY_STREAM, SIDE, LEGACY_STREAM]


def test_with_no_pools_memory_is_reused_behind_its_last_use_and_the_host_does_not_wait(no_pools):
    with no_pools.gpu.scratch(1000, SIDE) as first:
        use = no_pools.queue(SIDE)
    with no_pools.gpu.scratch(900, OTHER) as second, no_pools.gpu.scratch(900, OTHER) as third:
        assert first == second != third
    assert use in no_pools.behind(OTHER) and not no_pools.host_waits


def test_with_no_pools_little_is_kept_and_a_full_gpu_takes_that_back(no_pools):
    uses = {}
    for size in (2**13, 2**14, 2**15, 2**17, 2**12):
        with no_pools.gpu.scratch(size, SIDE) as address:
            uses[address] = no_pools.queue(SIDE)
        assert sum(no_pools.sizes.values()) <= MEMORY_BYTES / 16
    with no_pools.gpu.scratch(MEMORY_BYTES, SIDE):
        assert all(use in no_pools.freed_behind[address] for address, use in uses.items())
        with pytest.raises(MemoryError, match="no room for"):
            no_pools.gpu.allocate(1, SIDE)


def test_with_no_pools_a_graphs_scratch_is_its_own(no_pools):
    with no_pools.gpu.scratch(512, SIDE) as before:
        no_pools.capturing.add(OTHER)
    with no_pools.gpu.scratch(512, OTHER) as captured:
        pass
    later = [no_pools.gpu.allocate(512, SIDE) for _ in range(2)]
    assert captured in no_pools.sizes and captured not in (before, *later)


@pytest.mark.parametrize(
    ("card", "rows", "is_cleared"),
    [
        (B200, 512, True),
        (RTX_5090, 512, True),
        (replace(B200, capability=(10, 3)), 1, True),
        (B200, 513, False),  # its last row starts at 128 KiB
        (H100, 512, False),
    ],
)
def test_bit_85_of_a_small_tensor_map_is_cleared_on_blackwell(monkeypatch, card, rows, is_cleared):
    all_set, launched = ctypes.create_string_buffer(b"\xff" * TENSOR_MAP_BYTES), []

    def replace_address(tensor_map, address):
        ctypes.memmove(tensor_map.getPtr(), all_set, TENSOR_MAP_BYTES)
        return (OK,)

    def launch_kernel(config, function, table, extra):
        block = ctypes.string_at(ctypes.c_void_p.from_address(table).value, TENSOR_MAP_BYTES)
        launched.append(int.from_bytes(block, sys.byteorder))
        return (OK,)

    monkeypatch.setattr(gpu_launcher, "_encode", lambda *_: SimpleNamespace(getPtr=lambda: all_set))
    monkeypatch.setattr(gpu_launcher, "_replace_address", replace_address)
    monkeypatch.setattr(gpu_launcher, "_launch_kernel", launch_kernel)
    launcher = launcher_of(card, ((0, TensorMap(Pointer(0), float16, (64, rows), (256,), (64, 1), 128)),))
    for address in (4096, 8192):
        launcher.launch([address], DEFAULT_STREAM)
    assert launched == [2 ** (8 * TENSOR_MAP_BYTES) - 1 - is_cleared * 2**85] * 2
