"""The intrinsics, in kernels that Numba compiles and launches by itself."""

import struct

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from support.checking import assert_product, bfloat16, random_array
from support.manual import blocks_of
from support.toolkit import MANUAL

from nbkern import toolchain
from nbkern.compiler.numba_setup import numba_targeting
from nbkern.emulator import Memory, Module
from nbkern.plan.card import H100
from nbkern.tile import intrinsics

ON_BOTH = pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])


def launch(place, kernel, threads, *arrays):
    """Gives the last array, as the kernel leaves it."""
    if place == "gpu":
        on_device = [cuda.to_device(array) for array in arrays]
        kernel[1, threads](*on_device)
        return on_device[-1].copy_to_host()
    kinds = tuple(types.Array(getattr(types, it.dtype.name), it.ndim, "C") for it in arrays)
    with numba_targeting((9, 0)):
        ptx, _ = cuda.compile_ptx(kernel.py_func, kinds, cc=(9, 0), abi="numba")
    toolchain.assemble(ptx, "sm_90")
    memory, parameters = Memory(), b""
    for array in arrays:
        address = memory.allocate(array.nbytes)
        memory.view(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
        fields = 0, 0, array.size, array.itemsize, address, *array.shape, *array.strides  # Numba's layout of an array
        parameters += struct.pack(f"{len(fields)}Q", *fields)
    Module(ptx).launch(memory, parameters, blocks=1, threads=threads, shared_bytes=0, card=H100, seed=1)
    return memory.view(address, array.nbytes).view(array.dtype).reshape(array.shape)


@ON_BOTH
def test_the_manuals_product(place):
    names = {"np": np, "__name__": "manual"}
    (block,) = (block for block in blocks_of(MANUAL) if "numba" in block.packages)
    exec(block.code, names)
    a, b = random_array(np.random.default_rng(0), (2, 16, 16), np.float16)
    assert_product(launch(place, names["product"], 32, a, b, np.full((16, 16), np.nan, np.float32)), a, b)


@cuda.jit
def handed_over(a, b, c):
    """One warp copies the steps of a bfloat16 product, and another multiplies them. The last step is half zeros."""
    tiles, barriers = cuda.shared.array((2, 16, 16), np.uint16, alignment=16), cuda.shared.array(2, np.uint64)
    lane = cuda.threadIdx.x % 32
    row, column = lane % 16, lane // 16 * 8
    if cuda.threadIdx.x < 2:
        intrinsics.mbarrier_init(barriers, lane, 32)
    cuda.syncthreads()
    zero = np.float32(0)
    sums = zero, zero, zero, zero
    for k in range(0, a.shape[1], 16):
        if cuda.threadIdx.x >= 32:
            intrinsics.mbarrier_wait(barriers, 1, (k // 16 + 1) % 2)
            at, valid = (k + column, 16) if k + column < a.shape[1] else (0, 0)
            intrinsics.cp_async(tiles, (0, row, column), a, (row, at), valid)
            intrinsics.cp_async(tiles, (1, row, column), b, (row % 8, at), valid)
            intrinsics.mbarrier_arrive_on_copies(barriers, 0)
        else:
            intrinsics.mbarrier_wait(barriers, 0, k // 16 % 2)
            left, right = intrinsics.ldmatrix(tiles, (0, row, column)), intrinsics.ldmatrix(tiles, (1, row, column))
            sums = intrinsics.mma_bfloat16(left, (right[0], right[2]), sums)
            intrinsics.mbarrier_arrive(barriers, 1)
    cuda.syncthreads()
    if cuda.threadIdx.x < 32:
        for i in range(4):
            c[lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2] = sums[i]


@ON_BOTH
def test_mbarriers_track_copies(place):
    a, b = (random_array(np.random.default_rng(rows), (rows, 56), bfloat16) for rows in (16, 8))
    c = launch(place, handed_over, 64, a.view(np.uint16), b.view(np.uint16), np.full((16, 8), np.nan, np.float32))
    assert_product(c, a, b.T)


def test_a_barrier_needs_eight_bytes():
    @cuda.jit
    def kernel(out):
        intrinsics.mbarrier_init(cuda.shared.array(2, np.int32), 0, 1)

    with pytest.raises(Exception, match="takes an array of uint64, not of int32"):
        launch("emulator", kernel, 1, np.zeros(1))
