"""mma.sp and wgmma.sp. Their sums are small integers, so the hardware and the emulator must agree bit for bit."""

from functools import partial

import numpy as np
import pytest
from routines.harness import Out, copy_to_shared, kernel_of, put_all, runs, swizzled, thread
from routines.test_tensor_cores import GROUP, SIDE, TERM, WORDS, places_of_sums, row_of, sums_dtype
from support.kernels import Array

from nbkern.compiler import bind, shared_memory
from nbkern.plan.dtypes import bfloat16, float8_e4m3fn, float16, int8
from nbkern.tile import thread_index

_fence, _sparse, _wgmma = map(bind, ("fence", "sparse", "wgmma"))
DTYPES = float16, bfloat16, float8_e4m3fn, int8


def warp_kernel(dtype):
    fields = {"depth": 64 // dtype.itemsize, "a_type": dtype, "b_type": dtype}
    routine = _sparse.int8_by_warp if dtype == int8 else partial(_sparse.by_warp, **fields)

    def multiply(a, b, metadata, sums, out):
        put_all(out, routine(row_of(sums, 4), row_of(a, 4), row_of(b, 4), metadata[thread_index()]))

    return kernel_of(multiply, WORDS, WORDS, WORDS, *[Array(sums_dtype(dtype))] * 2)


def warpgroup_kernel(dtype):
    """`b` has a swizzle of 64 bytes, and then `a` one of 32."""
    wide, fields = (
        sums_dtype(dtype),
        {"n": SIDE, "registers": SIDE // 2, "a_high": 16 | 3 << 30, "b_high": 32 | 2 << 30},
    )
    routine = {
        int8: _sparse.int8_by_warpgroup,
        float8_e4m3fn: partial(_sparse.fp8_by_warpgroup, a_type=dtype, b_type=dtype),
    }.get(dtype, partial(_sparse.by_warpgroup, type=dtype, b_transposed=False))

    def multiply(image, metadata, given, out):
        copy_to_shared(shared_memory(), image, 96 * SIDE, threads=128)
        _fence.shared_to_async()
        thread.sync_block()
        sums = _wgmma.pin(row_of(given, SIDE // 2), registers=SIDE // 2, type=wide)
        (word,), low = (
            _wgmma.pin(row_of(metadata, 1), registers=1, type="b32"),
            (shared_memory() & 0x3FFFF) // 16 | 1 << 16,
        )
        _wgmma.fence()
        sums = routine(sums, (low + 4 * SIDE, word), low, True, **fields)
        _wgmma.commit()
        _wgmma.wait(pending=0)
        put_all(out, _wgmma.pin(sums, registers=SIDE // 2, type=wide))

    return kernel_of(multiply, WORDS, WORDS, Array(wide), Array(wide), warps=4, kilobytes=6)


BY_DTYPE = {dtype: (warp_kernel(dtype), warpgroup_kernel(dtype)) for dtype in DTYPES}


def metadata_of(places, dtype):
    """Of each thread. In 16 bits, the lanes that give none hold what would be invalid."""
    words, terms = [], 16 if dtype.bits == 16 else 32
    for lane in range(2 * len(places)):
        row, t = lane // 32 * 16 + lane % 32 // 4, lane % 4
        own = places[[row, row + 8], t * 8 :][:, :8] if terms == 16 else places[row + 8 * (t % 2), t // 2 * 16 :][:16]
        words.append(sum(int(it) << 2 * at for at, it in enumerate(own.ravel())))
    return np.array(words, np.uint32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_value_meets_the_term_that_its_metadata_names(device, dtype):
    rng, depth = np.random.default_rng(0), 64 // dtype.itemsize
    places = np.sort(rng.random((SIDE, depth // 4, 4)).argsort()[..., :2]).reshape(SIDE, -1)
    a, b, sums = (rng.integers(-4, 5, it) for it in ((SIDE, depth // 2), (depth, SIDE), (SIDE, SIDE)))
    expected = sums + np.einsum("rv,rvc->rc", a, b[places + np.arange(depth // 2) // 2 * 4])
    a, b, sums, metadata = (
        a.astype(dtype.numpy),
        b.astype(dtype.numpy),
        sums.astype(sums_dtype(dtype).numpy),
        metadata_of(places, dtype),
    )

    count = 4 // dtype.itemsize  # in a register
    terms = [(TERM[:, None] + first) * count + np.arange(count) for first in range(0, 16, 4)]
    of_a = np.hstack([a[GROUP[:, None] + half, k] for k in terms[:2] for half in (0, 8)])
    of_warp = of_a, np.hstack([b[k, GROUP[:, None]] for k in terms]), metadata[:32]
    of_warpgroup = np.concatenate([swizzled(b.T, 64), swizzled(a, 32)]), metadata
    for kernel, arrays, own in zip(
        BY_DTYPE[dtype], (of_warp, of_warpgroup), (places_of_sums(1, 8), places_of_sums(4, SIDE)), strict=True
    ):
        for (out,) in runs(device, kernel, *arrays, sums[own], Out(sums[own].shape, sums.dtype)):
            np.testing.assert_array_equal(out, expected[own])


KERNELS = [kernel for dtype in DTYPES[1:] for kernel in BY_DTYPE[dtype]]
