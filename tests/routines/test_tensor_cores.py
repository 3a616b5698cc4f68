"""ldmatrix, stmatrix, mma and wgmma, with the layouts of the PTX manual."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from routines.harness import (
    Out,
    copy_from_shared,
    copy_to_shared,
    kernel_of,
    put_all,
    runs,
    swizzled,
    thread,
    thread_index,
)
from support.kernels import Array

from nbkern.compiler import bind, shared_memory
from nbkern.plan.dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
    uint32,
)

_fence, _ldmatrix, _mma, _stmatrix, _wgmma = map(bind, ("fence", "ldmatrix", "mma", "stmatrix", "wgmma"))
WORDS = Array(uint32)
GROUP, TERM = np.divmod(np.arange(32), 4)  # of each lane
STORED = {float16: np.float16, bfloat16: ml_dtypes.bfloat16, tfloat32: np.float32, float64: np.float64}


def row_of(array, count):
    return tuple(array[thread_index() * count + place] for place in range(count))


def matrices(image, lines, loaded, stored):
    shared, line = shared_memory(), 16 * lines[thread_index()]
    copy_to_shared(shared, image, 512)
    thread.sync_warp()
    transposed = _ldmatrix.load_transposed(shared + line)
    put_all(loaded, _ldmatrix.load(shared + line) + transposed)
    _stmatrix.store(shared + 512 + line, transposed)
    _stmatrix.store_transposed(shared + 1024 + line, transposed)
    thread.sync_warp()
    copy_from_shared(stored.pointer, shared + 512, 1024)


MATRICES = kernel_of(matrices, WORDS, Array(int32), WORDS, WORDS, kilobytes=2)


def test_matrices_move_between_shared_memory_and_registers(device):
    rng = np.random.default_rng(0)
    image, lines = rng.integers(0, 2**16, (32, 8), np.uint16), rng.permutation(32).astype(np.int32)
    four = image[lines].reshape(4, 8, 8)
    in_lanes = np.concatenate([four, four.mT]).reshape(8, 32, 2).swapaxes(0, 1)
    for loaded, stored in runs(device, MATRICES, image, lines, Out((32, 8, 2), "uint16"), Out((64, 8), "uint16")):
        np.testing.assert_array_equal(loaded, in_lanes)
        np.testing.assert_array_equal(stored[lines], four.mT.reshape(32, 8))
        np.testing.assert_array_equal(stored[32:], image)


def operands(dtype, m, n, k):
    """Exact in their type. Rows 1 to 3 of `a` hold a NaN, an infinity, and nothing but subnormals."""
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
    sums = rng.standard_normal((m, n)).astype(np.float64 if dtype == float64 else np.float32)
    a[1, 2], a[2, 1], sums[3] = np.nan, np.inf, 0
    a[3] *= float(ml_dtypes.finfo(STORED[dtype]).smallest_normal) / 4
    a, b = a.astype(STORED[dtype]), b.astype(STORED[dtype])
    if dtype == tfloat32:
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    return a, b, sums


def assert_sums(got, a, b, sums):
    """Each term may cost one unit in the last place of the sum of magnitudes, since tensor cores truncate."""
    a, b, kind = a.astype(np.float64), b.astype(np.float64), np.finfo(got.dtype)
    with np.errstate(invalid="ignore"):
        expected, magnitude = a @ b + sums, np.abs(a) @ np.abs(b) + np.abs(sums)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    bound = (a.shape[1] + 1) * (float(kind.eps) * magnitude[finite] + 2 * float(kind.smallest_subnormal))
    np.testing.assert_array_less(np.abs(got[finite] - expected[finite]), bound)


def places_of_sums(warps, columns):
    """The row and the column of each register of each thread."""
    register, lane = np.arange(columns // 2), np.arange(32 * warps)[:, None]
    return lane // 32 * 16 + lane % 32 // 4 + register // 2 % 2 * 8, register // 4 * 8 + lane % 4 * 2 + register % 2


def sums_dtype(dtype):
    return int32 if dtype.is_integer else float32


def mma_kernel(routine, dtype, count=2):
    def multiply(a, b, sums, out):
        put_all(out, routine(row_of(sums, 4), row_of(a, 2 * count), row_of(b, count)))

    operand, result = (Array(float64),) * 2 if dtype == float64 else (WORDS, Array(sums_dtype(dtype)))
    return kernel_of(multiply, operand, operand, result, result)


MMA = [
    (dtype, depth, mma_kernel(partial(_mma.multiply, type=dtype, depth=depth), dtype))
    for dtype, depth in ((float16, 16), (bfloat16, 16), (tfloat32, 8))
]
MMA += [(float64, 4, mma_kernel(it, float64, 1)) for it in (_mma.multiply_double, _mma.multiply_double_in_halves)]
MMA += [(float64, 8, mma_kernel(_mma.multiply_double_deep, float64))]


def warp_products(device, kernel, a, b, sums):
    packed = max(4 // a.itemsize, 1)  # elements in a register
    terms = [(TERM[:, None] + first) * packed + np.arange(packed) for first in range(0, len(b) // packed, 4)]
    a_registers = np.hstack([a[GROUP[:, None] + half, k] for k in terms for half in (0, 8)])
    b_registers = np.hstack([b[k, GROUP[:, None]] for k in terms])
    places = places_of_sums(1, 8)
    arrays = a_registers, b_registers, sums[places], Out((32, 4), sums.dtype)
    for (out,) in runs(device, kernel, *arrays, same_bits=False):
        got = np.empty_like(sums)
        got[places] = out
        yield got


@pytest.mark.parametrize(
    ("dtype", "depth", "kernel"), MMA, ids=["f16", "bf16", "tf32", "f64", "f64 in halves", "deep f64"]
)
def test_a_warp_multiplies(device, dtype, depth, kernel):
    a, b, sums = operands(dtype, 16, 8, depth)
    for got in warp_products(device, kernel, a, b, sums):
        assert_sums(got, a, b, sums)


SIDE = 64


def for_bytes(routines, a_type, b_type):
    return partial(routines.multiply_fp8 if a_type.is_fp8 else routines.multiply_int8, a_type=a_type, b_type=b_type)


def wgmma_kernel(dtype, swizzle, a_transposed=False, b_transposed=False, b_type=None):
    """Operands are one swizzle deep. One product is added to the given sums, and a second one replaces them."""
    size, steps = SIDE * swizzle, swizzle // 32
    high = 8 * swizzle // 16 | {128: 1, 64: 2, 32: 3}[swizzle] << 30
    fields = {"n": SIDE, "registers": SIDE // 2, "a_high": high, "b_high": high}
    routine, wide = for_bytes(_wgmma, dtype, b_type) if b_type else _wgmma.multiply_tf32, sums_dtype(dtype)
    if dtype.bits == 16:
        routine = partial(_wgmma.multiply, type=dtype, a_transposed=a_transposed, b_transposed=b_transposed)

    def low(offset, transposed, step):
        start = (shared_memory() & 0x3FFFF) + offset + step * (16 * swizzle if transposed else 32)
        return start // 16 | (swizzle * swizzle // 2 // 16 if transposed else 1) << 16

    def multiply(image, given, out):
        copy_to_shared(shared_memory(), image, 2 * size, threads=128)
        _fence.shared_to_async()
        thread.sync_block()
        results = ()
        for keeps in (True, False):
            sums = _wgmma.pin(row_of(given, SIDE // 2), registers=SIDE // 2, type=wide)
            _wgmma.fence()
            for step in range(steps):
                lows = low(0, a_transposed, step), low(size, b_transposed, step)
                sums = routine(sums, *lows, keeps or step > 0, **fields)
            _wgmma.commit()
            _wgmma.wait(pending=0)
            results += _wgmma.pin(sums, registers=SIDE // 2, type=wide)
        put_all(out, results)

    return kernel_of(multiply, WORDS, Array(wide), Array(wide), warps=4, kilobytes=2 * size // 1024)


WGMMA = [
    (float16, 128, False, False),
    (bfloat16, 128, True, True),
    (bfloat16, 64, False, True),
    (float16, 64, True, False),
    (float16, 32, False, True),
    (tfloat32, 128, False, False),
]


def warpgroup_products(device, kernel, a, b, sums, a_transposed=False, b_transposed=False):
    """Each with the sums that it started from."""
    depth, places = len(b), places_of_sums(4, SIDE)
    # A transposed operand lies in panels of `depth` rows, each with a line for every term.
    parts = [x.reshape(-1, depth, depth).mT if turned else x for x, turned in ((a, a_transposed), (b.T, b_transposed))]
    image = np.concatenate([swizzled(part, depth * a.itemsize) for part in parts])
    for (out,) in runs(device, kernel, image, sums[places], Out((128, 2, SIDE // 2), sums.dtype), same_bits=False):
        for index, start in enumerate((sums, 0 * sums)):
            got = np.empty_like(sums)
            got[places] = out[:, index]
            yield got, start


@pytest.mark.parametrize(("dtype", "swizzle", "a_transposed", "b_transposed"), WGMMA, ids=str)
def test_a_warpgroup_multiplies(device, dtype, swizzle, a_transposed, b_transposed):
    a, b, sums = operands(dtype, SIDE, SIDE, swizzle // dtype.itemsize)
    kernel = wgmma_kernel(dtype, swizzle, a_transposed, b_transposed)
    for got, start in warpgroup_products(device, kernel, a, b, sums, a_transposed, b_transposed):
        assert_sums(got, a, b, start)


def from_registers(image, a, given, out):
    """`b` is 16 x 64, row-major."""
    copy_to_shared(shared_memory(), image, 16 * 128, threads=128)
    _fence.shared_to_async()
    thread.sync_block()
    sums = _wgmma.pin(row_of(given, SIDE // 2), registers=SIDE // 2, type=float32)
    operand, low = _wgmma.pin(row_of(a, 4), registers=4, type=uint32), (shared_memory() & 0x3FFFF) // 16 | 128 << 16
    fields = {"n": SIDE, "registers": SIDE // 2, "type": bfloat16, "b_high": 64 | 1 << 30, "b_transposed": True}
    _wgmma.fence()
    sums = _wgmma.multiply_from_registers(sums, operand, low, True, **fields)
    _wgmma.commit()
    _wgmma.end_basic_block(thread_index() < 0)
    _wgmma.wait(pending=0)
    put_all(out, _wgmma.pin(sums, registers=SIDE // 2, type=float32))


FROM_REGISTERS = kernel_of(from_registers, WORDS, WORDS, Array(float32), Array(float32), warps=4, kilobytes=2)


def test_a_warpgroup_multiplies_from_registers(device):
    a, b, sums = operands(bfloat16, SIDE, SIDE, 16)
    places = places_of_sums(4, SIDE)
    arrays = swizzled(b, 128), a[places_of_sums(4, 16)], sums[places], Out((128, SIDE // 2), "float32")
    for (out,) in runs(device, FROM_REGISTERS, *arrays, same_bits=False):
        got = np.empty_like(sums)
        got[places] = out
        assert_sums(got, a, b, sums)


FP8_PAIRS, INTEGER_PAIRS = [(float8_e4m3fn, float8_e5m2), (float8_e5m2, float8_e4m3fn)], [(int8, uint8)]
BYTE_KERNELS = {
    (a, b): (mma_kernel(for_bytes(_mma, a, b), a), wgmma_kernel(a, 128, b_type=b)) for a, b in FP8_PAIRS + INTEGER_PAIRS
}


def byte_products(device, a, b, sums, types):
    """A warp's, of a corner of the operands, and a warpgroup's: each as (result, a, b, starting sums)."""
    of_warp, of_warpgroup = BYTE_KERNELS[types]
    corner = a[:16, :32], b[:32, :8], sums[:16, :8]
    yield from ((got, *corner) for got in warp_products(device, of_warp, *corner))
    yield from ((got, a, b, start) for got, start in warpgroup_products(device, of_warpgroup, a, b, sums))


@pytest.mark.parametrize("types", INTEGER_PAIRS, ids=str)
def test_products_of_bytes_are_exact_and_wrap(device, types):
    rng = np.random.default_rng(2)
    a, b = (rng.integers(0, 256, (SIDE, 128), np.uint8).view(it.numpy) for it in types)
    sums = rng.choice(np.array([2**31 - 1, -(2**31), 12345], np.int32), (SIDE, SIDE))
    for got, x, y, start in byte_products(device, a, b.T, sums, types):
        np.testing.assert_array_equal(got, (x.astype(np.int64) @ y + start).astype(np.int32))


@pytest.mark.parametrize("types", FP8_PAIRS, ids=str)
def test_products_of_fp8_are_right_to_a_dozen_bits(device, types):
    rng = np.random.default_rng(3)
    a, b = (rng.standard_normal((SIDE, 128)).astype(it.numpy) for it in types)
    for got, *given in byte_products(device, a, b.T, rng.standard_normal((SIDE, SIDE), np.float32), types):
        x, y, start = (it.astype(np.float64) for it in given)
        np.testing.assert_array_less(np.abs(got - (x @ y + start)), 2.0**-11 * (np.abs(x) @ np.abs(y) + np.abs(start)))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("types", FP8_PAIRS, ids=str)
def test_the_tensor_cores_take_every_fp8_code_at_its_value(device, types):
    """A row of `a` holds one code, and `b` is all ones."""
    b, sums = np.ones((128, SIDE), types[1].numpy), np.zeros((SIDE, SIDE), np.float32)
    for first in range(0, 256, 16):
        a = np.zeros((SIDE, 128), np.uint8)
        a[np.arange(16), 2 * np.arange(16)] = first + np.arange(16)
        for got, x, _, _ in byte_products(device, a.view(types[0].numpy), b, sums, types):
            np.testing.assert_array_equal(got[:, 0], x.astype(np.float64).sum(axis=1))


def test_a_warpgroup_loses_small_fp8_terms_beside_a_large_sum(device):
    a, b = (np.full((SIDE, 128), 2.0**-6, it.numpy) for it in FP8_PAIRS[0])
    sums = np.full((SIDE, SIDE), 1024, np.float32)
    for got, start in warpgroup_products(device, BYTE_KERNELS[FP8_PAIRS[0]][1], a, b.T, sums):
        np.testing.assert_array_equal(got, np.where(start, start, 2.0**-5))


KERNELS = [MATRICES, FROM_REGISTERS, *(kernel for *_, kernel in MMA), wgmma_kernel(*WGMMA[0]), wgmma_kernel(*WGMMA[-1])]
KERNELS += [kernel for pair in BYTE_KERNELS.values() for kernel in pair]
