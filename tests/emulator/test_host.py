"""What the emulator does around a kernel: memory, tensor maps, refusals, the time limit and the progress bar."""

import bisect
import dataclasses
import io
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from emulator.harness import HEADER, kernel_text, store

from nbkern.emulator import (
    Fault,
    Memory,
    Module,
    TooMuchWork,
    UnsupportedPtx,
    check_time_limit,
    encode_tensor_map,
    estimate_seconds,
    progress,
)
from nbkern.emulator.instructions.specials import SPECIALS
from nbkern.errors import DeviceError
from nbkern.plan.card import H100
from nbkern.plan.dtypes import complex128, float16
from nbkern.plan.program import PixelWalk, Pointer, TensorMap, Work

LAUNCH = {"blocks": 2, "threads": 32, "shared_bytes": 0, "card": H100}


def test_allocations_are_aligned_poisoned_and_apart():
    memory = Memory()
    first, second = memory.allocate(1000), memory.allocate(8)
    assert first % 256 == second % 256 == 0
    assert np.isnan(memory.view(first, 1000).view(np.float32)).all()
    memory.view(first + 10, 5)[:] = 7
    assert memory.view(first + 9, 7).tolist() == [255, 7, 7, 7, 7, 7, 255]
    for address, nbytes in ((first, 1001), (first - 1, 1), (second - 8, 16), (0, 1)):
        with pytest.raises(ValueError, match="not within one allocation"):
            memory.view(address, nbytes)


def test_a_kernel_touches_the_far_end_of_a_large_allocation_and_not_after_it_is_freed():
    memory, size = Memory(), 5 * 2**30
    address = memory.allocate(size)
    module, parameters = Module(kernel_text(store("tid"), ["out"])), struct.pack("Q", address + size - 128)
    module.launch(memory, parameters, **LAUNCH)
    assert memory.view(address + size - 132, 132).view(np.int32).tolist() == list(range(-1, 32))
    memory.free(address)
    with pytest.raises(Fault, match="freed"):
        module.launch(memory, parameters, **LAUNCH)
    with pytest.raises(ValueError, match="not the start"):
        memory.free(address)


def test_a_finalizer_may_free_one_allocation_while_another_is_looked_up(monkeypatch):
    memory, search = Memory(), bisect.bisect_right
    garbage, wanted, _ = (memory.allocate(8) for _ in range(3))
    with monkeypatch.context() as patch:
        patch.setattr(bisect, "bisect_right", lambda *arguments: (search(*arguments), memory.free(garbage))[0])
        assert memory.nearest(wanted).base == wanted
    assert memory.nearest(garbage) is None


def test_threads_share_a_module_and_a_memory():
    memory, module = Memory(), Module(kernel_text("red.global.add.u32 [out], 1;", ["out"]))

    def count(blocks):
        address = memory.allocate(4)
        module.launch(memory, struct.pack("Q", address), **LAUNCH | {"blocks": blocks})
        return int(memory.view(address, 4).view(np.int32)[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(1, 17))) == [32 * blocks - 1 for blocks in range(1, 17)]


def test_parameters_are_laid_out_by_size_and_alignment():
    module = Module(f"""{HEADER} .entry k(.param .u8 a, .param .u64 .ptr .global .align 16 out, .param .u16 b) {{
        .reg .b32 r<2>; .reg .b64 d; ld.param.u8 r0, [a]; ld.param.u16 r1, [b]; ld.param.u64 d, [out];
        st.global.v2.u32 [d], {{r0, r1}}; }}""")
    memory = Memory()
    address = memory.allocate(8)
    module.launch(memory, struct.pack("BQH", 3, address, 500), **LAUNCH)
    assert memory.view(address, 8).view(np.uint32).tolist() == [3, 500]


def test_a_vector_load_may_run_into_the_padding_after_the_parameters():
    module = Module(f"""{HEADER} .entry k(.param .align 16 .b8 all[12]) {{
        .reg .b64 d<2>; ld.param.v2.u64 {{d0, d1}}, [all]; st.global.u32 [d0], d1; }}""")
    memory = Memory()
    address = memory.allocate(4)
    module.launch(memory, struct.pack("QI", address, 9), **LAUNCH)
    assert memory.view(address, 4).view(np.uint32) == 9


IMAGES = {"sizes": (64, 4, 5, 2), "strides": (128, 512, 2560)}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"sizes": (8,) * 6}, "6 axes"),
        ({"sizes": (0, 8)}, "sizes"),
        ({"strides": (24,)}, "strides"),
        ({"strides": (-16,)}, "strides"),
        ({"box": (64,)}, "box sizes"),
        ({"box": (64, 257)}, "box sizes"),
        ({"box": (4, 8)}, "8 bytes"),
        ({"swizzle": 64}, "more than its 64-byte swizzle"),
        ({"swizzle": 16}, "swizzle is 16"),
        ({"dtype": complex128}, "complex128"),
        ({"pointer": Pointer(0, 8)}, "address"),
        ({"walk": PixelWalk((), (), ())}, "3 to 5 axes"),
        (IMAGES | {"walk": PixelWalk((0, -129), (0, 0), (1, 1))}, "from -128 to 127"),
        (IMAGES | {"walk": PixelWalk((0, 2), (0, -3), (1, 1))}, "bounding box is empty"),
        (IMAGES | {"walk": PixelWalk((0, 0), (0, 0), (1, 9))}, "steps"),
        (IMAGES | {"walk": PixelWalk((0, 0), (0, 0), (1, 1)), "box": (64, 1025)}, "1025 pixels"),
    ],
)
def test_tensor_maps_that_the_driver_refuses(changes, reason):
    valid = TensorMap(Pointer(0), float16, (100, 8), (208,), (64, 8), 128)
    assert len(encode_tensor_map(valid, 4096)) == 128
    invalid = valid._replace(**changes)
    with pytest.raises(ValueError, match=reason):
        encode_tensor_map(invalid, 4096 + invalid.pointer.offset)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"threads": 129}, "1 to 128 threads"),
        ({"blocks": 0}, "a grid must have"),
        ({"blocks": 3}, "whole number of clusters"),
        ({"shared_bytes": H100.shared_per_block + 1}, "shared memory"),
        ({"card": dataclasses.replace(H100, capability=(8, 0))}, "is for sm_90a"),
        ({"card": dataclasses.replace(H100, capability=(10, 0))}, "is for sm_90a"),
        ({"card": dataclasses.replace(H100, sms=1), "shared_bytes": 200_000}, "does not fit"),
        ({"parameters": bytes(4)}, "8 bytes of parameters"),
    ],
)
def test_launches_that_the_card_refuses(changes, reason):
    module = Module(kernel_text("", cluster=2, directives=".maxntid 128, 1, 1"))
    with pytest.raises(DeviceError, match=reason):
        module.launch(Memory(), **LAUNCH | {"parameters": bytes(8)} | changes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tcgen05.fence::before_thread_sync;", r"instruction tcgen05.fence::before_thread_sync \(PTX line 16\)"),
        ("prmt.b32.rc8 r0, r1, r2, r3;", "prmt.b32.rc8.* does not model .rc8"),
        ("add.u32 r0, r1;", "add.u32.* takes 3 operands"),
        ("add.u64 r0, d1, d2;", "destination"),
        ("mov.u32 r0, %pm0;", "%pm0"),
        ("mov.u32 r0, nowhere;", "nowhere is not declared"),
        ("call vprintf;", "only functions that the module defines"),
        (".reg .b128 wide;", "type .b128"),
        ("{", "closing brace"),
    ],
)
def test_ptx_that_is_not_understood_is_named(body, message):
    with pytest.raises(UnsupportedPtx, match=message):
        Module(kernel_text(body))


def test_an_interrupt_says_where_the_kernel_was(monkeypatch):
    def interrupt(crew):
        raise KeyboardInterrupt

    monkeypatch.setitem(SPECIALS, "smid", interrupt)
    with pytest.raises(KeyboardInterrupt, match=r"(?s)running block \d, threads 0-31.*%smid"):
        Module(kernel_text("mov.u32 r0, %smid;")).launch(Memory(), bytes(8), **LAUNCH)


def test_the_time_limit_covers_a_whole_call():
    work = Work(tensor_multiply_adds=2048**3, scalar_multiply_adds=10**6, bytes_moved=10**7)
    limit = 1.5 * estimate_seconds(work)
    check_time_limit([work], limit)
    check_time_limit([work] * 1000, float("inf"))
    with pytest.raises(TooMuchWork, match=r"about [\d.]+ s .*options\(time_limit=.*NBKERN_TIME_LIMIT"):
        check_time_limit([work, work], limit)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    Module(kernel_text("")).launch(Memory(), bytes(8), **LAUNCH)
    assert ("Emulating test" in screen.getvalue()) == is_terminal
