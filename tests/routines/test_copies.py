"""Routines that copy to and from shared memory, and the barriers that track them."""

import itertools
from functools import partial

import numpy as np
import pytest
from routines.harness import (
    MAP,
    Mapped,
    Out,
    copy_from_shared,
    copy_to_shared,
    kernel_of,
    memory,
    put_all,
    random_words,
    runs,
    swizzled,
    thread,
    thread_index,
)
from support.kernels import Array

from nbkern.compiler import bind, convert, shared_memory, when
from nbkern.plan.dtypes import int32, uint16, uint32
from nbkern.plan.program import PixelWalk

_cluster, _cp_async, _fence, _mbarrier, _tma = map(bind, ("cluster", "cp_async", "fence", "mbarrier", "tma"))
WORDS, CORNERS = Array(uint32), Array(int32)
BOX_BYTES = 1024


def random_halves(seed, *shape):
    return np.random.default_rng(seed).integers(1, 2**16 - 1, shape, np.uint16)  # neither zero fill nor poison


def set_up(barrier, arrivals):
    with when(thread_index() == 0):
        _mbarrier.init(barrier, arrivals)
        _fence.barriers_initialised()
    _cluster.arrive()
    _cluster.wait()


def thread_copies(words, out):
    i, shared = thread_index(), shared_memory()
    _fence.acquire_global()
    memory.store_shared_vector(shared + 512 + 16 * i, (7,) * 4, type=uint32, count=4)
    _cp_async.copy(shared + 16 * i, words.pointer + 16 * i, i % 17, True)
    _cp_async.commit()
    _cp_async.copy_whole(shared + 512 + 16 * i, words.pointer + 512 + 16 * i, i % 3 == 0, i % 2 == 0)
    _cp_async.commit()
    for pending, at in ((1, 0), (0, 512)):
        _cp_async.wait(pending=pending)
        thread.sync_block()
        copy_from_shared(out.pointer + at, shared + at, 512)


THREAD_COPIES = kernel_of(thread_copies, WORDS, WORDS, kilobytes=1)


def test_cp_async_fills_with_zeros_and_waits_by_groups(device):
    words, i = random_words(0, 2, 32, 4), np.arange(32)[:, None]
    for (out,) in runs(device, THREAD_COPIES, words, Out(words.shape, "uint32")):
        np.testing.assert_array_equal(out[0].view("u1"), words[0].view("u1") * (np.arange(16) < i % 17))
        np.testing.assert_array_equal(out[1], np.where(i % 2, 7, words[1] * (i % 3 != 0)))


def tracked_copies(words, out):
    """Copies land on an mbarrier. Then a half of one word of each is replaced."""
    i, shared = thread_index(), shared_memory()
    set_up(shared + 512, 32)
    _cp_async.copy_once(_cp_async.opaque(shared + 16 * i), words.pointer + 16 * i, False, True)
    _cp_async.arrive_when_landed(shared + 512)
    _mbarrier.wait(shared + 512, 0)
    word = memory.load_global(words.pointer + 16 * i, i % 5 != 0, type="u32")
    memory.store_shared(shared + 16 * (31 - i) + 6, word, type="u16")
    thread.sync_block()
    copy_from_shared(out.pointer, shared, 512)


TRACKED_COPIES = kernel_of(tracked_copies, WORDS, WORDS, kilobytes=1)


def test_cp_async_lands_on_an_mbarrier(device):
    words = random_words(0, 32, 4)
    expected = words.copy()
    expected.view(np.uint16)[::-1, 3] = words[:, 0] * (np.arange(32) % 5 != 0)
    for (out,) in runs(device, TRACKED_COPIES, words, Out(words.shape, "uint32")):
        np.testing.assert_array_equal(out, expected)


def narrow_stores(words, out):
    """The first of two warps stores a byte, a half and a word a lane, and meets at a barrier of its own."""
    i, shared = thread_index(), shared_memory()
    with when(i < 32):
        for at, size in ((0, 1), (32, 2), (96, 4)):
            memory.store_shared(shared + at + size * i, words[i], type=f"u{8 * size}")
        thread.sync_warps(barrier=3, threads=32)
        out.put(i, memory.load_shared(shared + 4 * i, type=uint32))


NARROW_STORES = kernel_of(narrow_stores, WORDS, WORDS, warps=2, kilobytes=1)


def test_narrow_stores_and_a_barrier_for_some_warps(device):
    words = random_words(0, 32)
    for (out,) in runs(device, NARROW_STORES, words, Out(words.shape, "uint32")):
        assert out.tobytes() == b"".join(words.astype(dtype).tobytes() for dtype in ("u1", "u2", "u4"))[:128]


def warpgroup_barriers(words, out):
    """Each of two warpgroups reverses its words, behind a barrier of its own."""
    i, shared = thread_index(), shared_memory()
    memory.store_shared(shared + 4 * i, words[i], type="u32")
    thread.sync_warpgroup(15 - i // 128)
    out.put(i, memory.load_shared(shared + 4 * (i ^ 127), type=uint32))


WARPGROUPS = kernel_of(warpgroup_barriers, WORDS, WORDS, warps=8, kilobytes=1)


def test_a_barrier_for_each_warpgroup(device):
    words = random_words(0, 256)
    for (out,) in runs(device, WARPGROUPS, words, Out(words.shape, "uint32")):
        np.testing.assert_array_equal(out.reshape(2, 128), words.reshape(2, 128)[:, ::-1])


def phases(words, out):
    """Each phase takes 16 of the block's own lanes, and one of the other block's."""
    i, barrier, rank = thread_index(), shared_memory() + 512, _cluster.rank()
    set_up(barrier, 17)
    seen = [_mbarrier.wait_at_most(barrier, parity, 1000) for parity in (1, 0)]
    thread.sync_warp()
    memory.store_shared_vector(shared_memory() + 8 * i, (words[32 * rank + i], rank), type=uint32, count=2)
    thread.sync_warp()
    _mbarrier.arrive(barrier, i % 2 == 0)
    _mbarrier.arrive_in_block(barrier, 1 - rank, i == 3)
    _mbarrier.wait(barrier, 0)
    seen += [_mbarrier.wait_at_most(barrier, parity, 1000) for parity in (0, 1)]
    seen += [memory.load_shared(shared_memory() + 8 * (i & ~1) + at, type=uint32) for at in (0, 4)]
    put_all(Array(uint32, out.pointer + rank * 32 * 4 * len(seen)), seen)


PHASES = kernel_of(phases, WORDS, WORDS, kilobytes=1, cluster=2)


def test_an_mbarrier_counts_arrivals_from_both_blocks(device):
    words = random_words(1, 2, 32)
    for (out,) in runs(device, PHASES, words, Out((2, 32, 6), "uint32"), blocks=2):
        assert (out[..., :4] == [1, 0, 1, 0]).all()
        np.testing.assert_array_equal(out[..., 4], words[:, np.arange(32) & ~1])
        assert (out[..., 5].T == [0, 1]).all()


def corner_of(corners, index, rank):
    return tuple(corners[index * rank + axis] for axis in reversed(range(rank)))


def load(rank, source, corners, out):
    """Each block loads the box at its own corner."""
    block, shared = thread.special(register="ctaid.x"), shared_memory()
    set_up(shared + BOX_BYTES, 1)
    with when(thread_index() == 0):
        _tma.prefetch(source)
        _tma.prefetch_box(source, corner_of(corners, block, rank), rank=rank)
        _tma.load(shared, source, corner_of(corners, block, rank), shared + BOX_BYTES, rank=rank)
        _mbarrier.arrive_expecting(shared + BOX_BYTES, BOX_BYTES)
    _mbarrier.wait(shared + BOX_BYTES, 0)
    copy_from_shared(out.pointer + block * BOX_BYTES, shared, BOX_BYTES)


LOADS = {rank: kernel_of(partial(load, rank), MAP, CORNERS, WORDS, kilobytes=2) for rank in (2, 5)}


def box_of(array, corner, box):
    margin = [(length, length) for length in box]
    return np.pad(array, margin)[tuple(slice(at + n, at + 2 * n) for at, n in zip(corner, box, strict=True))]


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tma_load_swizzles_and_fills_beyond_the_edges_with_zeros(device, swizzle):
    array, width = random_halves(2, 70, 136), (swizzle or 16) // 2
    box = BOX_BYTES // 2 // width, width
    corners = np.int32([(0, 0), (3, 8), (67, 16), (5, 128), (-2, -8), (70, 0), (1, 96)])
    arguments = Mapped(array, box, swizzle, columns=131), corners, Out((len(corners), BOX_BYTES), "uint8")
    for (out,) in runs(device, LOADS[2], *arguments, blocks=len(corners)):
        np.testing.assert_array_equal(out, [swizzled(box_of(array[:, :131], at, box), swizzle) for at in corners])


def test_a_tma_load_takes_five_axes(device):
    array, box = random_halves(3, 2, 3, 3, 9, 40), (1, 2, 1, 8, 32)
    corners = np.int32([(0, 0, 0, 0, 0), (1, 2, 1, 4, 16), (2, 0, 0, 0, 0)])
    for (out,) in runs(device, LOADS[5], Mapped(array, box, 64), corners, Out((3, BOX_BYTES), "uint8"), blocks=3):
        np.testing.assert_array_equal(out, [swizzled(box_of(array, at, box), 64) for at in corners])


def multicast(source, corners, out):
    """Of four blocks, each loads a box for itself and for the one two ranks away."""
    rank, shared = _cluster.rank(), shared_memory()
    barrier = shared + 2 * BOX_BYTES
    set_up(barrier, 1)
    with when(thread_index() == 0):
        _mbarrier.arrive_expecting(barrier, 2 * BOX_BYTES)
        blocks = convert(0b101 << rank % 2, uint16)
        _tma.load_multicast(
            shared + rank // 2 * BOX_BYTES, source, corner_of(corners, rank, 2), barrier, blocks, rank=2
        )
    _mbarrier.wait(barrier, 0)
    copy_from_shared(out.pointer + rank * 2 * BOX_BYTES, shared, 2 * BOX_BYTES)
    _cluster.arrive()
    _cluster.wait()


MULTICAST = kernel_of(multicast, MAP, CORNERS, WORDS, kilobytes=3, cluster=4)


def test_a_multicast_reaches_the_blocks_of_its_mask(device):
    array, box, corners = random_halves(4, 30, 104), (8, 64), np.int32([(0, 0), (8, 8), (25, 16), (3, 64)])
    boxes = [swizzled(box_of(array, at, box), 128) for at in corners]
    for (out,) in runs(device, MULTICAST, Mapped(array, box, 128), corners, Out((4, 2, BOX_BYTES), "uint8"), blocks=4):
        np.testing.assert_array_equal(out, [boxes[rank % 2 :: 2] for rank in range(4)])


def load_pixels(rank, source, corners, out):
    """Of two blocks, the first loads a run of pixels for itself and the second the same run for both."""
    shared, at = shared_memory(), corner_of(corners, 0, rank)
    barrier, counts = shared + 2 * BOX_BYTES, {"rank": rank, "axes": rank - 2}
    offsets = tuple(convert(it, uint16) for it in corner_of(corners, 1, rank)[1:-1])
    set_up(barrier, 1)
    with when(thread_index() == 0):
        _mbarrier.arrive_expecting(barrier, 2 * BOX_BYTES)
        _tma.load_im2col(shared, source, at, barrier, offsets, **counts)
        with when(_cluster.rank() == 1):
            _tma.load_im2col_multicast(shared + BOX_BYTES, source, at, barrier, offsets, convert(3, uint16), **counts)
    _mbarrier.wait(barrier, 0)
    copy_from_shared(out.pointer + _cluster.rank() * 2 * BOX_BYTES, shared, 2 * BOX_BYTES)
    _cluster.arrive()
    _cluster.wait()


PIXEL_LOADS = {
    rank: kernel_of(partial(load_pixels, rank), MAP, CORNERS, WORDS, kilobytes=3, cluster=2) for rank in (3, 4, 5)
}


@pytest.mark.parametrize(
    ("sizes", "lower", "upper", "steps", "corner", "offsets"),
    [
        ((9,), (-2,), (-1,), (1,), (0, 3, 0), (1,)),
        ((9,), (-300,), (-280,), (7,), (1, -293, 16), (290,)),
        ((4, 5), (-1, -2), (-1, 0), (1, 1), (0, -1, -2, 8), (0, 0)),
        ((4, 5), (-1, -2), (-1, 0), (1, 2), (1, 1, 2, 0), (2, 1)),
        ((7, 6), (1, 0), (2, -3), (3, 2), (2, 4, 0, 0), (0, 3)),
        ((4, 5), (0, 0), (0, 0), (1, 1), (3, 0, 0, 0), (0, 0)),
        ((4, 5), (0, 0), (0, 0), (1, 1), (0, 0, 0, 64), (0, 0)),
        ((2, 3, 4), (0, -1, -2), (0, -1, -1), (1, 2, 3), (0, 1, 1, 1, 0), (0, 1, 2)),
    ],
)
def test_im2col_mode_walks_its_bounding_box_and_then_the_next_image(
    device, sizes, lower, upper, steps, corner, offsets
):
    """The axes are given outermost first."""
    array, (pixels, channels) = random_halves(6, 3, *sizes, 24), (32, 16)
    axes = (range(low, size + up, step) for size, low, up, step in zip(sizes, lower, upper, steps, strict=True))
    walked, expected = list(itertools.product(range(99), *axes)), np.zeros((pixels, channels), np.uint16)
    for row, pixel in enumerate(walked[walked.index(corner[:-1]) :][:pixels]):
        place = np.add(pixel, (0, *offsets))
        if (place >= 0).all() and (place < array.shape[:-1]).all():
            inside = array[*place][corner[-1] :][:channels]
            expected[row, : len(inside)] = inside
    source = Mapped(array, (pixels, channels), 32, walk=PixelWalk(lower[::-1], upper[::-1], steps[::-1]))
    arguments = source, np.int32([corner, (0, *offsets, 0)]), Out((4, BOX_BYTES), "uint8")
    for (out,) in runs(device, PIXEL_LOADS[len(corner)], *arguments, blocks=2):
        np.testing.assert_array_equal(out, [swizzled(expected, 32)] * 4)


def store(images, corners, target):
    """Two boxes go out through the same shared memory."""
    for index in range(2):
        copy_to_shared(shared_memory(), Array(uint32, images.pointer + index * BOX_BYTES), BOX_BYTES)
        _fence.shared_to_async()
        thread.sync_block()
        with when(thread_index() == 0):
            _tma.store(target, corner_of(corners, index, 2), shared_memory(), rank=2)
            _tma.wait_for_store_reads(pending=0)
        thread.sync_block()


STORE = kernel_of(store, WORDS, CORNERS, MAP, kilobytes=1)


def stores(device, swizzle, columns):
    """Yields an array of which `columns` are mapped, and what it should hold. The second box overhangs its corner."""
    width = (swizzle or 32) // 2
    rows = BOX_BYTES // 2 // width
    boxes, corners = random_halves(5, 2, rows, width), np.int32([(0, 0), (rows, 64)])
    expected = np.full((2 * rows, 128), 0xFFFF, np.uint16)
    expected[:rows, :width], expected[rows:, 64 : 64 + width] = boxes
    expected[rows + 3 :], expected[:, -(-columns // 8) * 8 :] = 0xFFFF, 0xFFFF
    target = Mapped(Out((rows + 3, 128), "uint16"), (rows, width), swizzle, columns)
    for (out,) in runs(device, STORE, swizzled(boxes, swizzle), corners, target):
        yield out, expected[: rows + 3]


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tma_store_unswizzles_and_stops_at_the_edges(device, swizzle):
    for out, expected in stores(device, swizzle, 72):
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("columns", [65, 68, 75])
def test_a_tma_store_writes_on_to_the_next_16_bytes_of_a_row(device, columns):
    for out, expected in stores(device, 128, columns):
        written = np.flatnonzero(out[-1] != 0xFFFF).tolist()
        message = f"rows end at column {columns}; the last was written in columns {written}: {out[-1, 64:88]}"
        np.testing.assert_array_equal(out, expected, message)


KERNELS = [THREAD_COPIES, TRACKED_COPIES, NARROW_STORES, WARPGROUPS, PHASES, LOADS[2], MULTICAST, PIXEL_LOADS[4], STORE]
