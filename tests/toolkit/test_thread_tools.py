"""Vectors, reductions, atomics and random numbers in a user's kernel."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import kernels_of, random_array
from support.marks import full

import nbkern
from nbkern import tile
from nbkern.errors import CompileError

WARP = tile.Block(warps=1)


def vector_kernel(dtype, vec):
    @nbkern.kernel(WARP)
    def combine(x: tile.Input(dtype, vec=vec), out: tile.Output(dtype, vec=vec)):
        i, j = tile.block_index(), tile.thread_index() - 1
        own = x.vectors[i, j]
        x.prefetch(i, j)
        out.vectors[i, j] += 1 - -own * x.vectors[i, j + 1] + own.sum() + own.values[0] * x.vectors.shape[1]

    return combine


@pytest.mark.parametrize(
    ("dtype", "vec"),
    [(tile.float16, 8), (tile.int64, 4), full(tile.int8, 16), full(tile.int16, 2), full(tile.float32, 1)],
)
@pytest.mark.parametrize("layout", ["padded", "ragged"])
def test_vectors(device, dtype, vec, layout):
    values, start = np.random.default_rng(0).integers(-3, 4, (2, 3, 5 * vec)).astype(dtype.numpy)
    x, out, kernel = Guarded.holding(values, layout), Guarded.holding(start, layout), vector_kernel(dtype, vec)
    is_copied = kernels_of(nbkern.explain(kernel[4], x.array, out.array)) != ["combine"]
    assert is_copied == (layout == "ragged" and vec > 1)
    kernel[4](x.array, out.array)
    own = values.reshape(3, 5, vec)
    added = 1 + own * np.pad(own[:, 1:], [(0, 0), (0, 1), (0, 0)]) + own.sum(-1, keepdims=True) + own[..., :1] * 5
    np.testing.assert_array_equal(out.read(), start + added.reshape(3, -1))


def test_vectors_must_be_whole(device):
    x = np.ones((2, 12), np.float16)
    with pytest.raises(ValueError, match="multiple of vec=8"):
        vector_kernel(tile.float16, 8)[1](x, x.copy())
    with pytest.raises(ValueError, match="vec is 3"):
        tile.Input(tile.float16, vec=3)


@pytest.mark.parametrize(
    ("dtype", "warps", "card"),
    [
        *[(tile.float32, 3, "H100"), (tile.int32, 5, "H100"), (tile.uint64, 2, "H100"), full(tile.float32, 32, "T4")],
        *[full(tile.int32, 3, "T4"), full(tile.int64, 1, "H100"), full(tile.float64, 6, "H100")],
    ],
)
def test_reductions(device, dtype, warps, card):
    block = tile.Block(warps=warps, all=tile.Reducer())

    @nbkern.kernel(block)
    def reduce(x: tile.Input(dtype, 1), out: tile.Output(dtype)):
        i = tile.thread_index()
        out[0, i], out[1, i], out[2, i] = tile.warp_sum(x[i]), tile.warp_max(x[i]), tile.warp_min(x[i], lanes=4)
        out[3, i], out[4, i] = tile.warp_cumsum(x[i]), block.all.cumsum(x[i])
        out[5, i], out[6, i] = block.all.sum((x[i], x[i] > 0))
        out[7, i], out[8, i] = block.all.max(x[i]), block.all.min(x[i])

    x = np.random.default_rng(0).integers(-999, 999, 32 * warps).astype(dtype.numpy)
    for values in [x] + [np.where(np.arange(len(x)) == 40, np.nan, x)] * (dtype.kind == "float"):
        out, of_warps = Guarded((9, len(x)), dtype.numpy), values.reshape(-1, 32)
        with nbkern.options(card=card):
            reduce[1](values, out.array)
        expected = [of_warps.sum(1), of_warps.max(1), values.reshape(-1, 4).min(1), of_warps.cumsum(1), values.cumsum()]
        expected += [values.sum(), (values > 0).sum(), values.max(), values.min()]
        for got, wanted in zip(out.read(), expected, strict=True):
            np.testing.assert_array_equal(got, np.repeat(wanted, len(x) // wanted.size))


@pytest.mark.parametrize("dtype", [tile.int32, full(tile.int64), full(tile.uint32), full(tile.uint64)])
def test_atomics_give_what_was_there(device, dtype):
    block = tile.Block(warps=2, shared=tile.Tile(8, 8, dtype))

    @nbkern.kernel(block)
    def update(x: tile.Input(dtype, 1), cells: tile.Output(dtype, 1), old: tile.Output(dtype)):
        i = tile.thread_index()
        block.shared[i // 8, i % 8] = 5
        tile.sync_block()
        old[0, i], old[1, i] = cells.atomic_add(0, 2), block.shared.atomic_add((7, 1), 2)
        old[2, i], old[3, i] = cells.atomic_exchange(1, x[i]), cells.atomic_add(4 + i, 1)
        old[4, i], old[5, i] = cells.atomic_min(2, x[i]), cells.atomic_max(3, x[i])

    x = random_array(np.random.default_rng(0), 64, dtype.numpy)
    held, old = Guarded.holding(np.array([5, 5, x[0], x[0]], x.dtype)), np.empty((6, 64), x.dtype)
    update[1](x, held.array, old)
    cells = held.read()
    assert sorted([*old[0], cells[0]]) == [*range(5, 135, 2)] and sorted(old[1]) == [*range(5, 133, 2)]
    assert sorted([*old[2], cells[1]]) == sorted([5, *x]) and not old[3].any()
    assert (cells[2], cells[3], old[4].max(), old[5].min()) == (x.min(), x.max(), x[0], x[0])


@nbkern.kernel(WARP)
def generate(
    counters: tile.Input(tile.uint32), keys: tile.Input(tile.uint64, 1), words: tile.Output(tile.uint32, vec=4)
):
    i = tile.thread_index()
    counter = counters[i, 0], counters[i, 1], counters[i, 2], counters[i, 3]
    words.vectors[i, 0] = tile.Vector(tile.philox(counter, keys[i]))


def test_philox_gives_the_known_answers_of_random123(device):
    counters = np.uint32([[0] * 4, [0xFFFFFFFF] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]])
    words = np.empty_like(counters)
    generate[1](counters, np.uint64([0, 2**64 - 1, 0x299F31D0_A4093822]), words)
    assert words.tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_uniform_numbers_avoid_both_ends(device):
    @nbkern.kernel(WARP)
    def spread(words: tile.Input(tile.uint32, 1), out: tile.Output(tile.float32, 1)):
        out[tile.thread_index()] = tile.uniform(words[tile.thread_index()])

    out = np.empty(3, np.float32)
    spread[1](np.uint32([0, 2**31, 2**32 - 1]), out)
    assert out.tolist() == [2**-24, 0.5 + 2**-24, 1 - 2**-24]


def wrong_length(x, y):
    y.vectors[0, 0] = x.vectors[0, 0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (wrong_length, "declared with vec=2"),
        (lambda x, y: x.vectors[0, 0] + y.vectors[0, 0], "4 and 2 elements"),
        (lambda x, y: x.vectors[0, 0] == 0, "cannot be compared"),
        (lambda x, y: tile.warp_sum(x[0, 0], 3), "lanes is 3"),
        (lambda x, y: tile.warp_max(x.vectors[0, 0]), "a number from each thread"),
        (lambda x, y: y.atomic_max((0, 0), 1), "atomic_max takes an array of int32"),
        (lambda x, y: tile.philox((x[0, 0],), 0), "takes integers"),
    ],
)
def test_mistakes_are_named(device, mistake, message):
    @nbkern.kernel(WARP)
    def kernel(x: tile.Input(tile.float32, vec=4), y: tile.Output(tile.float32, vec=2)):
        mistake(x, y)

    with pytest.raises(CompileError, match=message):
        kernel[1](*np.ones((2, 1, 4), np.float32))
