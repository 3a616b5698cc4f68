"""Routines on registers and plain memory: convert, math, integer, thread, memory, grid and setmaxnreg."""

import ml_dtypes
import numpy as np
from routines.harness import Out, kernel_of, memory, put_all, random_words, runs, thread, thread_index
from support.kernels import Array, spec_of, thread_number
from support.quantize import assert_same_numbers

from nbkern.compiler import bind, convert, reinterpret, shared_memory, when
from nbkern.launch import cache
from nbkern.plan.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8, uint16, uint32, uint64

_convert, _grid, _registers = bind("convert"), bind("grid"), bind("setmaxnreg")
_cluster, _integer, _math = bind("cluster"), bind("integer"), bind("math")
WORDS = Array(uint32)


def conversions(singles, doubles, halves, narrowed, wide):
    i = thread_number()
    x, neighbour = singles[i], singles[i ^ 1]
    for place, dtype in enumerate((float16, bfloat16)):
        pair = _convert.pack_pair(x, neighbour, type=dtype)
        results = _convert.narrow(x, type=dtype, source=float32), convert(pair, uint16), convert(pair >> 16, uint16)
        for offset, bits in enumerate(results):
            narrowed.put(7 * i + 3 * place + offset, bits)
    narrowed.put(7 * i + 6, _convert.narrow(doubles[i], type=float16, source=float64))
    wide.put(3 * i, _convert.widen_half(halves[i]))
    wide.put(3 * i + 1, reinterpret(_convert.round_to_tf32(x), float32))
    wide.put(3 * i + 2, reinterpret(convert(_convert.truncate_pair(x, neighbour), uint32) << 16, float32))


CONVERSIONS = kernel_of(conversions, Array(float32), Array(float64), Array(uint16), Array(uint16), Array(float32))


def test_conversions(device):
    rng, count = np.random.default_rng(0), 256
    ties = [1 + odd * 2.0**-bits for bits in (8, 11) for odd in (1, 3)] + [2.0**-25, 3 * 2.0**-25, 65520]
    special = np.array([0, np.inf, 65504, 65519.99, 2.0**-24, 1e-40, 3e38, *ties])
    special = np.array([np.nan, *special, *-special])
    spread = rng.standard_normal(count - len(special)) * 2.0 ** rng.integers(-28, 18, count - len(special))
    singles = np.concatenate([special, spread]).astype(np.float32)
    doubles = singles.astype(np.float64) * (1 + 2.0**-40)  # just past each tie, which rounding twice would miss
    with np.errstate(over="ignore"):
        halves, brains, from_doubles = singles.astype("f2"), singles.astype(ml_dtypes.bfloat16), doubles.astype("f2")
    tf32 = np.where(np.isfinite(singles), (singles.view("u4") + 0x1000 & 0xFFFFE000).view("f4"), singles)
    truncated = (singles.clip(-np.finfo("f4").max, np.finfo("f4").max).view("u4") & 0xFFFF0000).view("f4")
    outputs = Out((count, 7), "uint16"), Out((count, 3), "float32")
    for narrowed, wide in runs(device, CONVERSIONS, singles, doubles, halves.view("u2"), *outputs, blocks=count // 32):
        swap = np.arange(count) ^ 1
        for got, expected in zip(
            narrowed.T, (halves, halves, halves[swap], brains, brains, brains[swap], from_doubles), strict=True
        ):
            assert_same_numbers(got.view(expected.dtype), expected)
        assert_same_numbers(wide[:, 0], halves)
        assert_same_numbers(wide[:, 1], tf32)
        assert_same_numbers(wide[:, 2], truncated)


def meetings(words, out, elected):
    _grid.wait_for_previous()
    _grid.admit_next()
    i, shared = thread_index(), shared_memory()
    word = words[i]
    elected.put(i, thread.elect())
    memory.store_shared_vector(shared + 8 * i, (word, ~word), type=uint32, count=2)
    thread.sync_warp()
    results = [memory.load_shared(shared + 8 * (i ^ 5), type=uint32), thread.from_first_lane(word)]
    results += [thread.exchange(word, mask) for mask in (1, 16, 31)]
    with when(i >= 64):
        thread.leave()
    thread.sync_block()
    put_all(out, [*results, memory.load_shared(shared + 8 * (i ^ 32) + 4, type=uint32)])


MEETINGS = kernel_of(meetings, WORDS, WORDS, Array(int32), warps=3, kilobytes=1, overlaps_previous=True)


def test_threads_exchange_meet_and_leave(device):
    words, i = random_words(1, 96), np.arange(64)
    expected = [words[i ^ 5], words[i & 32], words[i ^ 1], words[i ^ 16], words[i ^ 31], ~words[i ^ 32]]
    for out, elected in runs(device, MEETINGS, words, Out((96, 6), "uint32"), Out((3, 32), "int32")):
        np.testing.assert_array_equal(out[:64].T, expected)
        assert (out[64:] == 2**32 - 1).all()
        np.testing.assert_array_equal(np.sort(elected), [[0] * 31 + [1]] * 3)


def accesses(words, loaded, stored, swapped):
    i = thread_index()
    source, target, active = words.pointer + 16 * i, stored.pointer + 48 * i, i % 3 != 0
    scalars = [memory.load_global(source + at, active, type=t) for at, t in ((3, uint8), (6, uint16), (8, uint32))]
    pair, four = memory.load_global_2(source + 8, active), memory.load_global_4(source, active)
    for at, dtype in ((1, uint8), (2, uint16), (4, uint32)):
        memory.store_global(target + at, four[0], active, type=dtype)
    memory.store_global_vector(target + 8, pair, active, count=2)
    memory.store_global_vector(target + 16, four, active, count=4)
    swapped.put(i, i)
    found = memory.compare_and_swap(swapped.address(i), i & ~1, 100 + i)
    put_all(loaded, [*scalars, *pair, *four, found, memory.load_relaxed(swapped.address(i))])


ACCESSES = kernel_of(accesses, WORDS, WORDS, WORDS, WORDS)


def test_loads_stores_and_atomics(device):
    words, i = random_words(2, 32, 4), np.arange(32)
    active, after_swap = (i % 3 != 0)[:, None], np.where(i % 2, i, 100 + i)
    read = np.column_stack([words[:, 0] >> 24, words[:, 1] >> 16, words[:, 2], words[:, 2:], words]) * active
    source, written = words.view(np.uint8), np.full((32, 48), 0xFF, np.uint8)
    written[:, 1:32] = np.where(
        active, np.hstack([source[:, :1], source[:, :2], source[:, :4], source[:, 8:], source]), 0xFF
    )
    outputs = Out((32, 11), "uint32"), Out((32, 48), "uint8"), Out((32,), "uint32")
    for loaded, stored, swapped in runs(device, ACCESSES, words, *outputs):
        np.testing.assert_array_equal(loaded, np.column_stack([read, i, after_swap]))
        np.testing.assert_array_equal(stored, written)
        np.testing.assert_array_equal(swapped, after_swap)


def trade(words, out):
    i = thread_index()
    word, group = words[i], thread.from_first_lane(i // 128)
    with when(group == 0):
        _registers.shrink(count=56)
        out.put(i, word + 1)
        thread.leave()
    _registers.grow(count=200)
    out.put(i, word + 2)


TRADE = kernel_of(trade, WORDS, WORDS, warps=8, resident_blocks=2)


def test_warpgroups_trade_registers(device):
    image = cache.get_image(spec_of(TRADE), "sm_90a")
    assert image.registers == 128  # with fewer, `grow` would wait for ever
    assert "C75" not in image.ptxas_log
    words = random_words(3, 2, 128)
    for (out,) in runs(device, TRADE, words, Out((2, 128), "uint32")):
        np.testing.assert_array_equal(out, words + np.uint32([[1], [2]]))


def approximations(values, out):
    x = values[thread_index()]
    put_all(out, [_math.exp2(x), _math.reciprocal(x)])


def comparisons(values, larger, votes):
    i = thread_index()
    x, neighbour = values[i], values[i ^ 1]
    memory.prefetch(values.address(i), i % 2 == 0, level="L2")
    put_all(
        larger,
        [
            _math.larger(x, neighbour, type=float32),
            *(_math.extreme_or_nan(x, neighbour, extreme=it) for it in ("min", "max")),
        ],
    )
    put_all(votes, [thread.ballot(x > 0), *(convert(thread.any_lane(x > bound), uint32) for bound in (50, np.inf))])


APPROXIMATIONS = kernel_of(approximations, Array(float32), Array(float32))
COMPARISONS = kernel_of(comparisons, Array(float32), Array(float32), WORDS)
SPREAD = np.float32([np.nan, 1, 0, -np.inf, np.inf, 200, *np.random.default_rng(4).uniform(-100, 100, 26)])


def test_approximations_are_within_two_units_of_the_last_place(device):
    with np.errstate(over="ignore", divide="ignore"):
        expected = np.column_stack([np.exp2(SPREAD.astype("f8")), 1 / SPREAD.astype("f8")]).astype("f4")
    for (out,) in runs(device, APPROXIMATIONS, SPREAD, Out((32, 2), "float32"), same_bits=False):
        np.testing.assert_allclose(out, expected, rtol=2.0**-22)


def test_comparisons_and_votes(device):
    positive = sum(1 << lane for lane in np.flatnonzero(SPREAD > 0).tolist())
    for larger, votes in runs(device, COMPARISONS, SPREAD, Out((32, 3), "float32"), Out((32, 3), "uint32")):
        pairs = SPREAD, SPREAD[np.arange(32) ^ 1]
        np.testing.assert_array_equal(larger.T, [np.fmax(*pairs), np.minimum(*pairs), np.maximum(*pairs)])
        np.testing.assert_array_equal(votes, [[positive, 1, 0]] * 32)


def nearest_integers(values, out):
    i = thread_index()
    out.put(i, _math.nearest_integer(values[i], type=float32))


NEAREST = kernel_of(nearest_integers, Array(float32), Array(float32))


def test_a_tie_rounds_to_the_even_integer(device):
    values = np.float32([0.5, 1.5, -2.5, 1e30, *SPREAD[:28]])
    for (out,) in runs(device, NEAREST, values, Out((32,), "float32")):
        np.testing.assert_array_equal(out, np.rint(values))


def small_steps(values, words, out, addresses):
    i = thread_index()
    x, word = values[i], words[i]
    total = _math.add_product(x, x, values[i ^ 1], i % 3 != 0, type=float32)
    results = [_convert.round_down(x * 1e8, source=float32), _convert.round_down(x, source=float32)]
    results += [thread.from_lane(word, 2, span=28 * 256 + 31), _integer.share_a_bit(word, 9), reinterpret(total, int32)]
    put_all(out, [convert(result, int32) for result in results])
    addresses.put(i, _integer.step_from(convert(2**40 - 1, int64), word, words[i ^ 1]))


SMALL_STEPS = kernel_of(small_steps, Array(float32), Array(int32), Array(int32), Array(int64))


def test_rounding_down_bits_and_addresses(device):
    values, words, i = np.float32([-1, *SPREAD[1:]]), random_words(5, 32).view("i4"), np.arange(32)
    values[2] = -0.5
    floors = [np.clip(np.floor(x.astype("f8")), -(2**31), 2**31 - 1) for x in (values * np.float32(1e8), values)]
    with np.errstate(invalid="ignore"):
        totals = np.where(i % 3, values + values.astype("f8") * values[i ^ 1], values).astype("f4")
    for out, addresses in runs(
        device, SMALL_STEPS, values, words, Out((32, 5), "int32"), Out((32,), "int64"), same_bits=False
    ):
        np.testing.assert_array_equal(out[:, :4].T, [*floors, words[i & 28 | 2], words & 9 != 0])
        np.testing.assert_array_equal(out[:, 4].copy().view("f4"), totals)
        np.testing.assert_array_equal(addresses, 2**40 - 1 + words.astype("i8") * words[i ^ 1])


def additions(values, sums, from_shared):
    i, shared = thread_index(), shared_memory()
    x = values[i]
    sums.put(i, 0.0)
    memory.store_shared_vector(shared + 8 * i, (0, 0), type=uint32, count=2)
    thread.sync_block()
    memory.add_to_global(sums.address(i % 4), x, i < 30, type=float32)
    memory.add_to_global_vector(sums.address(4 + i % 2 * 4), (x, -x, x + 1, x * 2), i < 30, count=4)
    memory.add_to_shared(shared + 4 * (i % 4), x, type=float32)
    thread.sync_block()
    put_all(from_shared, [reinterpret(word, float32) for word in memory.load_shared_vector(shared, count=4)])


ADDITIONS = kernel_of(additions, *[Array(float32)] * 3, kilobytes=1)


def test_atomic_additions(device):
    x = np.random.default_rng(6).integers(-999, 999, 32).astype("f4")  # exact in any order
    vectors = np.column_stack([x, -x, x + 1, x * 2])[:30].reshape(15, 8).sum(0)
    for sums, from_shared in runs(device, ADDITIONS, x, Out((32,), "float32"), Out((32, 4), "float32")):
        np.testing.assert_array_equal(sums, [*(x[first:30:4].sum() for first in range(4)), *vectors, *[0] * 20])
        np.testing.assert_array_equal(from_shared, [x.reshape(8, 4).sum(0)] * 32)


def pairs(values, out):
    i, shared = thread_index(), shared_memory()
    memory.store_shared_vector(shared + 16 * i, (values[i], -values[i ^ 1]), type=float64, count=2)
    thread.sync_block()
    put_all(out, memory.load_shared_pair(shared + 16 * (31 - i), type=float64))


PAIRS = kernel_of(pairs, Array(float64), Array(float64), kilobytes=1)


def test_a_pair_is_loaded_from_shared_memory(device):
    x = np.random.default_rng(6).standard_normal(32)
    for (out,) in runs(device, PAIRS, x, Out((32, 2), "float64")):
        np.testing.assert_array_equal(out, np.column_stack([x, -x[np.arange(32) ^ 1]])[::-1])


def updates(words, out, counters):
    i, shared, fields = thread_index(), shared_memory(), {"operation": "add", "type": uint32, "form": uint32}
    counters.put(i, 0)
    memory.store_shared(shared + 4 * i, 0, type="u32")
    thread.sync_block()
    found = (
        memory.update_global(counters.pointer, 1, i < 30, bits=32, **fields),
        memory.update_shared(shared, 1, **fields),
    )
    put_all(out, [*found, *(thread.reduce(words[i], operation=it, type=uint32) for it in ("add", "min", "max"))])


UPDATES = kernel_of(updates, WORDS, WORDS, WORDS, kilobytes=1)


def test_atomics_give_the_old_value_and_a_warp_reduces(device):
    words = random_words(7, 32)
    for out, counters in runs(device, UPDATES, words, Out((32, 5), "uint32"), Out((32,), "uint32"), same_bits=False):
        assert (sorted(out[:, 0]), sorted(out[:, 1]), counters[0]) == ([0, 0, *range(30)], [*range(32)], 30)
        np.testing.assert_array_equal(out[:, 2:], [[words.sum(dtype="u4"), words.min(), words.max()]] * 32)


def set_bits(places, out):
    i, shared = thread_index(), shared_memory()
    memory.store_shared(shared + 4 * i, 0, type="u32")
    thread.sync_block()
    memory.set_in_shared(shared + 4 * (i % 4), 1 << places[i])
    thread.sync_block()
    out.put(i, memory.load_shared(shared + 4 * i, type=int32))


SET_BITS = kernel_of(set_bits, *[Array(int32)] * 2, kilobytes=1)


def test_bits_are_set_atomically(device):
    places = np.random.default_rng(7).integers(0, 12, 32).astype("i4")
    for (out,) in runs(device, SET_BITS, places, Out((32,), "int32")):
        np.testing.assert_array_equal(out, [*np.bitwise_or.reduce(1 << places.reshape(8, 4)), *[0] * 28])


def swap_in_cluster(values, out):
    i, shared, rank = thread_index(), shared_memory(), _cluster.rank()
    _cluster.meet()
    _cluster.store_pair(shared + 8 * i, 1 - rank, (values[32 * rank + i], -values[32 * rank + i]))
    _cluster.meet()
    for place in (0, 1):
        out.put(2 * (32 * rank + i) + place, memory.load_shared(shared + 8 * (i ^ 1) + 4 * place, type=float32))


SWAP = kernel_of(swap_in_cluster, Array(float32), Array(float32), kilobytes=1, cluster=2)


def test_blocks_write_to_each_other_and_meet(device):
    values = np.random.default_rng(7).standard_normal(64).astype("f4")
    for (out,) in runs(device, SWAP, values, Out((64, 2), "float32"), blocks=2):
        np.testing.assert_array_equal(out, values[np.arange(64) ^ 33, None] * np.float32([1, -1]))


def tell_in_cluster(words, out):
    i, shared, rank = thread_index(), shared_memory(), _cluster.rank()
    _cluster.meet()
    _cluster.store_word(shared + 4 * i, 1 - rank, words[32 * rank + i])
    _cluster.meet()
    out.put(32 * rank + i, memory.load_shared(shared + 4 * (i ^ 1), type=int32))


TELL = kernel_of(tell_in_cluster, Array(int32), Array(int32), kilobytes=1, cluster=2)


def test_blocks_write_single_words_to_each_other(device):
    words = np.arange(-32, 32, dtype="i4")
    for (out,) in runs(device, TELL, words, Out((64,), "int32"), blocks=2):
        np.testing.assert_array_equal(out, words[np.arange(64) ^ 33])


def read_in_cluster(words, out):
    i, shared, rank = thread_index(), shared_memory(), _cluster.rank()
    memory.store_shared(shared + 4 * i, words[32 * rank + i], type="u32")
    _cluster.meet()
    found = _cluster.load_vector(shared + 16 * (i % 8), i // 8 % 2, i < 16)
    for place in range(4):
        out.put(4 * (32 * rank + i) + place, found[place])
    _cluster.meet()


READ = kernel_of(read_in_cluster, Array(uint32), Array(uint32), kilobytes=1, cluster=2)


def test_blocks_read_each_other(device):
    words = np.random.default_rng(7).integers(1, 2**32, 64, "u4")
    for (out,) in runs(device, READ, words, Out((2, 128), "uint32"), blocks=2):
        np.testing.assert_array_equal(out, [[*words, *[0] * 64]] * 2)


def on_bytes_and_pairs(words, out, largest):
    i, shared = thread_index(), shared_memory()
    memory.store_shared(shared + 4 * i, words[i], type="u32")
    thread.sync_warp()
    word, other = words[i], memory.load_shared(shared + 4 * (i ^ 1), type=uint32)
    pairs = [_math.larger_magnitudes(other & 0x7FFF7FFF, word, type=dtype) for dtype in (float16, bfloat16)]
    picked = _integer.byte_at(convert(other, uint64) << 32 | word, i % 8)
    chosen = _integer.if_bit(word, word, other, mask=16, type=uint32)
    put_all(out, [_integer.pick_bytes(word, other, order=0x5172), *pairs, picked, chosen])
    memory.raise_global(largest.pointer, word, i < 31)


ON_BYTES_AND_PAIRS = kernel_of(on_bytes_and_pairs, WORDS, WORDS, Array(int32), kilobytes=1)


def test_bytes_are_picked_and_magnitudes_compared(device):
    words = random_words(7, 32)
    words[:4], words[31] = [0xFFFF0001, 0x7C00FF80, 0x80000000, 0x00018002], 0x7FFFFFFF
    both = np.stack([words, words[np.arange(32) ^ 1]], axis=1)
    for out, largest in runs(device, ON_BYTES_AND_PAIRS, words, Out((32, 5), "uint32"), Out((1,), "int32")):
        np.testing.assert_array_equal(out[:, 4], np.where(words & 16, *both.T))
        np.testing.assert_array_equal(out[:, 3], both.view(np.uint8)[np.arange(32), np.arange(32) % 8])
        np.testing.assert_array_equal(out.view(np.uint8)[:, :4], both.view(np.uint8)[:, [2, 7, 1, 5]])
        for place, dtype in enumerate((np.float16, ml_dtypes.bfloat16), 1):
            with np.errstate(invalid="ignore"):
                expected = np.abs(both.view(dtype).astype(np.float64)).reshape(32, 2, 2).max(axis=1)
            assert_same_numbers(out.view(dtype)[:, 2 * place :][:, :2], expected)
        assert largest[0] == words[:31].view(np.int32).max()


def on_pairs(words, out):
    x, y, z = (words[3 * thread_index() + at] for at in range(3))
    put_all(out, [_math.multiply_add_pairs(x, y, z, type=dtype) for dtype in (float16, bfloat16)])


ON_PAIRS = kernel_of(on_pairs, WORDS, WORDS)


def test_pairs_are_rounded_once_and_keep_subnormals(device):
    words = random_words(8, 96).reshape(32, 3) & np.uint32(0x87FF87FF) | np.uint32(0x38003800)
    words[0] = 0x00010040, 0x74007400, 0x80008000
    for (out,) in runs(device, ON_PAIRS, words, Out((32, 2), "uint32")):
        for place, dtype in enumerate((np.float16, ml_dtypes.bfloat16)):
            x, y, z = words.view(dtype).astype(np.float64).reshape(32, 3, 2).swapaxes(0, 1)
            mantissas, exponents = np.frexp(x * y + z)  # ml_dtypes would round to float32 first
            unit = 2.0 ** -(ml_dtypes.finfo(dtype).nmant + 1)
            np.testing.assert_array_equal(
                out.view(dtype)[:, 2 * place :][:, :2], np.ldexp(np.rint(mantissas / unit) * unit, exponents)
            )


def divisions(xs, ys, out):
    i = thread_number()
    reciprocal = _math.rounded_reciprocal(ys[i])
    results = (
        reciprocal,
        _math.divide_by_known(xs[i], ys[i], reciprocal),
        convert(_convert.round_to_int8(xs[i]), float32),
    )
    for place, result in enumerate(results):
        out.put(3 * i + place, result)


DIVISIONS = kernel_of(divisions, *[Array(float32)] * 3, warps=32)


def test_division_by_a_known_reciprocal_is_correctly_rounded(device):
    rng, count = np.random.default_rng(8), 2**14
    xs, ys = np.float32(64 * rng.standard_normal(count)), np.float32(2.0 ** rng.uniform(-60, 100, count))
    xs[:10], ys[10:74] = [0, -0.0, np.nan, 0.5, 1.5, -2.5, 127.5, -128.5, 1e6, -1e6], 2 - 2.0**-23 * np.arange(64)
    for (out,) in runs(device, DIVISIONS, xs, ys, Out((count, 3), "float32"), blocks=count // 1024):
        assert_same_numbers(out[:, :2], np.stack([1 / ys, xs / ys], axis=1))
        np.testing.assert_array_equal(out[:, 2], np.nan_to_num(np.rint(xs)).clip(-128, 127))


KERNELS = [ADDITIONS, APPROXIMATIONS, COMPARISONS, CONVERSIONS, MEETINGS, ACCESSES, SMALL_STEPS, SWAP, TRADE, NEAREST]
KERNELS += [ON_PAIRS, ON_BYTES_AND_PAIRS, DIVISIONS, SET_BITS, UPDATES, READ, TELL, PAIRS]
