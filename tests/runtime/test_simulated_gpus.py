"""What the runtime asks of the driver, on GPUs and drivers of kinds that the machine need not have."""

import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.cards import B200, RTX_5090
from support.simulated_driver import MEMORY_BYTES, OK, SimulatedDriver

import nbkern
from nbkern.plan.card import H100
from nbkern.plan.dtypes import BY_NAME, float16, uint8
from nbkern.plan.image import TENSOR_MAP_BYTES
from nbkern.plan.layout import Layout
from nbkern.plan.program import PixelWalk, Pointer, TensorMap, Work
from nbkern.runtime import devices, gpu_launcher, quarantine, tensor_maps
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
    new_array(driver, MEMORY_BYTES // 8)
    assert list(driver.freed_behind.values()) == [set()]


def test_a_small_block_is_reused_on_the_default_stream_alone(driver):
    address = new_array(driver)._address
    with driver.gpu.scratch(512, SIDE) as elsewhere:
        assert elsewhere != address
    assert new_array(driver)._address == address and new_array(driver, 514)._address != address
    assert elsewhere in driver.freed_behind


def test_spare_blocks_are_few_and_make_room_on_a_full_gpu(driver):
    for size in range(1, 2000):
        new_array(driver, size)
        assert sum(driver.sizes.values()) <= MEMORY_BYTES / 64 and len(driver.sizes) <= 256
    assert new_array(driver, MEMORY_BYTES).size == MEMORY_BYTES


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
    new_array(driver, MEMORY_BYTES // 8)
    assert not driver.sizes


def test_an_array_exported_to_a_capture_is_never_freed(driver):
    array = new_array(driver, MEMORY_BYTES // 8)
    driver.capturing.add(SIDE)
    array.__dlpack__(stream=SIDE)
    driver.capturing.clear()
    del array
    assert len(driver.sizes) == 1


def test_reads_on_two_streams_that_had_one_handle_both_come_before_the_free(driver):
    allocation, reads = Allocation(driver.gpu, MEMORY_BYTES // 8, DEFAULT_STREAM), set()
    for _ in range(2):
        allocation.before_use(SIDE, writes=False)
        reads.add(driver.queue(SIDE))
        allocation.after_use(SIDE, writes=False)
        driver.destroy(SIDE)
    del allocation
    assert list(driver.freed_behind.values()) == [reads]


@pytest.mark.parametrize(
    "transfer", [nbkern.to_host, lambda x: x[0].item(), lambda x: x.__setitem__(..., np.zeros(512, np.uint8))]
)
def test_a_small_transfer_follows_other_streams_and_is_done_when_it_returns(driver, monkeypatch, transfer):
    monkeypatch.setitem(devices._gpus, 0, driver.gpu)
    array = new_array(driver)
    for stream, writes in ((SIDE, True), (OTHER, False)):
        driver.queue(stream)
        array._allocation.after_use(stream, writes)
    with nbkern.options(device="auto"):
        transfer(array)
        assert len(driver.done) == 3 and driver.host_waits == 1
        driver.capturing.add(LEGACY_STREAM)
        with pytest.raises(ValueError, match="capture"):
            transfer(array)
    assert driver.behind(LEGACY_STREAM) == driver.done


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_interface_is_withheld_from_types_that_it_cannot_name(driver, name):
    with pytest.raises(AttributeError, match="DLPack"):
        EXPORTS["interface"](new_array(driver, dtype=BY_NAME[name]))
    assert EXPORTS["interface"](new_array(driver, dtype=float16))["typestr"] == "<f2"


def packed_launch(maps=(), blocks=1, number=0):
    image = SimpleNamespace(threads=32, shared_bytes=0, overlaps_previous=False, cluster=1)
    parameters = bytes(TENSOR_MAP_BYTES) + number.to_bytes(16, "little")
    return PackedLaunch(image, blocks, parameters, (), maps, Work())


def block_at(table, size):
    return ctypes.string_at(ctypes.c_void_p.from_address(table).value, size)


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
    launcher = gpu_launcher.GpuLauncher(None, packed := packed_launch(), H100)
    for stream in (DEFAULT_STREAM, SIDE, DEFAULT_STREAM):
        launcher.launch(packed, [], stream)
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
    launched = []

    def set_all(address, *_):
        ctypes.memset(address, 0xFF, TENSOR_MAP_BYTES)

    def launch_kernel(config, function, table, extra):
        launched.append(int.from_bytes(block_at(table, TENSOR_MAP_BYTES), sys.byteorder))
        return (OK,)

    monkeypatch.setattr(tensor_maps, "_encoder", lambda mode: set_all)
    monkeypatch.setattr(tensor_maps, "_replace_address", lambda it, _: set_all(it.getPtr()) or (OK,))
    monkeypatch.setattr(gpu_launcher, "_launch_kernel", launch_kernel)
    packed = packed_launch(((0, TensorMap(Pointer(0), float16, (64, rows), (256,), (64, 1), 128)),))
    launcher = gpu_launcher.GpuLauncher(None, packed, card)
    for address in (4096, 8192):
        launcher.launch(packed, [address], DEFAULT_STREAM)
    assert launched == [2 ** (8 * TENSOR_MAP_BYTES) - 1 - is_cleared * 2**85] * 2


def test_a_launcher_takes_other_sizes_and_encodes_only_what_has_changed(monkeypatch):
    told = []

    def encode(slot, dtype, rank, address, sizes, strides, box, steps, *flags):
        words = ((sizes, ctypes.c_uint64, rank), (strides, ctypes.c_uint64, rank - 1), (box, ctypes.c_uint32, rank))
        told.append((address.value, *(tuple(ctypes.cast(at, ctypes.POINTER(kind))[:n]) for at, kind, n in words)))

    def launch_kernel(config, function, table, extra):
        told.append((config.gridDimX, block_at(table, TENSOR_MAP_BYTES + 1)[-1]))
        return (OK,)

    monkeypatch.setattr(tensor_maps, "_encoder", lambda mode: encode)
    monkeypatch.setattr(gpu_launcher, "_launch_kernel", launch_kernel)
    few, many = (((0, TensorMap(Pointer(0, 32), float16, (64, n), (2**33,), (64, n), 128)),) for n in (5, 9))
    launcher = gpu_launcher.GpuLauncher(None, packed_launch(few), H100)
    for packed in (packed_launch(few, 2, 7), packed_launch(few, 3, 8), packed_launch(many, 4, 9)):
        launcher.launch(packed, [4096], DEFAULT_STREAM)
    first, second = ((4128, (64, n), (2**33,), (64, n)) for n in (5, 9))
    assert told == [first, (2, 7), (3, 8), second, (4, 9)]


def test_an_im2col_map_gives_the_driver_its_arguments_in_order(monkeypatch):
    told = []

    def encode(slot, dtype, rank, address, sizes, strides, lower, upper, channels, pixels, steps, *flags):
        arrays = ((sizes, ctypes.c_uint64, 4), (strides, ctypes.c_uint64, 3), (steps, ctypes.c_uint32, 4))
        arrays += ((lower, ctypes.c_int32, 2), (upper, ctypes.c_int32, 2))
        told.extend(
            [rank, channels, pixels, len(flags), *(ctypes.cast(at, ctypes.POINTER(it))[:n] for at, it, n in arrays)]
        )

    monkeypatch.setattr(tensor_maps, "_encoder", {"Im2col": encode}.get)
    monkeypatch.setattr(gpu_launcher, "_launch_kernel", lambda *_: (OK,))
    walk = PixelWalk((-1, -2), (-3, 4), (5, 6))
    packed = packed_launch(((0, TensorMap(Pointer(0), float16, (64, 7, 8, 9), (128, 896, 2**33), (32, 96), 64, walk)),))
    gpu_launcher.GpuLauncher(None, packed, H100).launch(packed, [4096], DEFAULT_STREAM)
    assert told == [4, 32, 96, 4, [64, 7, 8, 9], [128, 896, 2**33], [1, 5, 6, 1], [-1, -2], [-3, 4]]
