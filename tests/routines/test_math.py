"""The routines that users' functions are made of."""

import numpy as np
import pytest
from routines.harness import Out, kernel_of, put_all, runs, thread_index
from support.kernels import Array, evaluate

from nbkern.compiler import bind, convert
from nbkern.plan.dtypes import float32, float64, int64, uint64

_math = bind("math")


def steps(values, integers, out):
    x, n = values[thread_index()], integers[thread_index()]
    put_all(out, [_math.rsqrt(x), _math.tanh(x), _math.toward_zero(n, type=float32, source=int64)])


STEPS = kernel_of(steps, Array(float32), Array(int64), Array(float32))


def quotients(above, below, out):
    x, y = above[thread_index()], below[thread_index()]
    put_all(out, [_math.divide_integers(convert(x, float64) / convert(y, float64), x, y)])


QUOTIENTS = kernel_of(quotients, Array(uint64), Array(uint64), Array(float64))
KERNELS = [STEPS, QUOTIENTS]


def test_approximations_and_a_conversion_toward_zero(device):
    rng = np.random.default_rng(0)
    x, n = np.float32([1e-40, *10 ** rng.uniform(-3, 2, 31)]), rng.integers(-(2**50), 2**50, 32)
    for (out,) in runs(device, STEPS, x, n, Out((32, 3), "float32"), same_bits=False):
        np.testing.assert_allclose(out[:, 0], x.astype(float) ** -0.5, rtol=2**-22.9)
        np.testing.assert_allclose(out[:, 1], np.tanh(x.astype(float)), rtol=2**-11)
        np.testing.assert_array_equal(out[:, 2], (n.astype(float).view(np.int64) >> 29 << 29).view(float))


def test_a_quotient_of_integers_at_ties_and_at_the_ends(device):
    ties = [(3 * (2**53 + odd) + off, 3) for odd in (1, 3) for off in (-1, 0, 1)]
    ends = [1, 2**53 + 1, 2**63, 2**64 - 2, 2**64 - 1]
    pairs = [*ties, *((x, y) for x in ends for y in ends), (0, 2**60)]
    x, y = np.array(pairs, np.uint64).T.copy()
    for (out,) in runs(device, QUOTIENTS, x, y, Out((32, 1), "float64")):
        assert out[:, 0].tolist() == [x / y for x, y in pairs]


@pytest.mark.gpu
def test_the_rounded_reciprocal_of_every_mantissa(device):
    x = np.arange(0x3F800000, 0x40000000, dtype=np.uint32).view(np.float32)
    (got,) = evaluate(device, lambda x: [_math.rounded_reciprocal(x)], x, most=1)
    np.testing.assert_array_equal(got, 1 / x)
