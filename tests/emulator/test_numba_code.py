"""PTX as NVVM writes it for ordinary Numba code, libdevice included, against the same function run by Python."""

import math
import struct

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types

from nbkern.compiler.numba_setup import numba_targeting
from nbkern.emulator import Memory, Module
from nbkern.plan.card import H100

COUNT = 64
UNARY = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "erf",
    "erfc",
    "lgamma",
    "gamma",
    "sqrt",
    "floor",
    "ceil",
]


def run_elementwise(function, a, b):
    device_function = cuda.jit(device=True)(function)

    def kernel(out, a, b):
        thread = cuda.threadIdx.x
        out[thread] = device_function(a[thread], b[thread])

    pointer = types.CPointer(getattr(types, a.dtype.name))
    with numba_targeting((9, 0)):
        ptx, _ = cuda.compile_ptx(kernel, (pointer,) * 3, cc=(9, 0), lineinfo=True)
    memory = Memory()
    addresses = [memory.allocate(a.nbytes) for _ in range(3)]
    for address, array in zip(addresses[1:], (a, b), strict=True):
        memory.view(address, a.nbytes)[:] = array.view(np.uint8)
    Module(ptx).launch(memory, struct.pack("3Q", *addresses), blocks=1, threads=len(a), shared_bytes=0, card=H100)
    return memory.view(addresses[0], a.nbytes).view(a.dtype)


def check_floats(function, a, b):
    expected = [function(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    tolerance = 16 * np.finfo(a.dtype).eps
    np.testing.assert_allclose(run_elementwise(function, a, b), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestLibdevice:
    @pytest.mark.parametrize(
        "name",
        [name if name in ("exp", "tanh", "erf") else pytest.param(name, marks=pytest.mark.full) for name in UNARY],
    )
    def test_unary(self, name, dtype):
        function, a = getattr(math, name), np.random.default_rng(0).uniform(0.01, 9, COUNT).astype(dtype)
        check_floats(lambda x, y: function(x), a, a)

    @pytest.mark.parametrize(
        "function",
        [lambda x, y: math.pow(x, y), lambda x, y: math.atan2(x, y) / math.hypot(x, y), lambda x, y: math.fmod(x, y)],
        ids=["pow", "atan2", "fmod"],
    )
    def test_binary(self, function, dtype):
        check_floats(function, *np.random.default_rng(0).uniform(0.1, 9, (2, COUNT)).astype(dtype))

    def test_the_slow_path_of_sine(self, dtype):
        a = (10 ** np.random.default_rng(0).uniform(0, 30, COUNT)).astype(dtype)
        check_floats(lambda x, y: math.sin(x), a, a)


def mixed(a, b):
    total = a // b + a % b + (a >> 3 ^ b << 2) + min(a, b) * 7 // 5 + abs(a - b) % 1000
    while b:
        a, b = b, a % b
    return total + a + (3, 1, 4, 1, 5)[total % 5]


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
def test_integer_code(dtype):
    limit = min(np.iinfo(dtype).max, 2**50)
    a, b = np.random.default_rng(0).integers(-limit, limit, (2, COUNT), dtype)
    expected = np.array([mixed(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]).astype(dtype)
    assert (run_elementwise(mixed, a, b) == expected).all()
