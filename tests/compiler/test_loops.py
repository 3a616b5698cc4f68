"""Loops run as Python's do."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from numba import cuda
from support.kernels import assert_as_python, evaluate, function_kernel, ptx_of

from nbkern.compiler import device_function, numba_type, unrolled
from nbkern.plan.dtypes import int32

TOP, BOTTOM = 2**31 - 1, -(2**31)
PAIRS = np.int32(list(itertools.product(range(-1, 7), repeat=2))).T


def test_ranges_of_any_step_end_where_pythons_do(device):
    @device_function
    def walk(start, stop, step):
        count, last = 0, 0
        for last in range(start, stop, step):  # noqa: B007
            count += 1
        up, down, fixed = 0, 0, 0
        for _ in range(start, stop, 2**30):
            up += 1
        for _ in range(start, stop, -(2**30)):
            down += 1
        for i in range(TOP - 5, TOP, 3):
            fixed += i & 7
        for i in range(2**40, 2**40 - 3, -1):
            fixed += i
        return count, last, up, down, fixed

    small = itertools.product((-5, 0, 4), (-6, 0, 9), (-4, -1, 1, 3))
    edges = [(TOP - 4, TOP, 3), (BOTTOM + 4, BOTTOM, -3), (BOTTOM, TOP, TOP), (TOP, BOTTOM, BOTTOM), (TOP - 2, TOP, 1)]
    assert_as_python(device, walk, *np.int32([*small, *edges]).T)


def test_an_unsigned_range_does_not_wrap(device):
    @device_function
    def walk(start, stop):
        count = 0
        for _ in range(start, stop, 100):
            count += 1
        return (count,)

    assert_as_python(device, walk, *np.uint8([(0, 255), (200, 255), (9, 3), (0, 200)]).T)


@device_function
def first_multiple(n, m):
    for i in range(1, n):
        for j in range(m):
            if i * j == 6:
                return i
    return -1


def test_break_continue_else_and_nesting(device):
    @device_function
    def jumps(n, m):
        a = b = c = d = e = f = 0
        for i in range(n):
            if i % 2:
                continue
            if i == m:
                break
            a += i + 1
        else:
            a += 100
        for i in range(n):
            for j in range(i, m):
                if j == 4:
                    break
                if j == 1:
                    continue
                b += i * j + 1
            else:
                continue
            b += 1000
        for i in range(n):
            for j in range(m):  # never comes round
                c += i + j + 1
                break
        while True:
            for j in range(m):
                d += j + 2
                break
            d += 1
            if d > n:
                break
        k = n
        while k > 0:
            k -= 1
            for j in range(k):
                if j < m:
                    e += j
                elif j == 4:
                    e += 7
        for i in range(n):
            while i < m:
                i += 2  # does not move the loop
                f += 1
            n = 0  # nor does this
        return a, b, c, d, e, f, n

    assert_as_python(device, jumps, *PAIRS)


def test_a_return_leaves_nested_loops(device):
    (got,) = evaluate(device, lambda n, m: [first_multiple(n, m)], *PAIRS)
    assert got.tolist() == [first_multiple.function(n, m) for n, m in PAIRS.T.tolist()]


def test_bodies_too_long_for_a_short_jump(device):
    def filler(depth):
        return "\n".join(f"{'    ' * depth}total = (total * 3 + i + {n}) % 1009" for n in range(24))

    source = f"""
def long(n, m):
    total = 0
    for i in range(n):
        if i == 1:
            continue
        for j in range(m):
            if j == 2:
                continue
{filler(3)}
            if j == 4:
                break
        for j in range(m):
{filler(3)}
            break
        if i == 3:
            continue
        total += 1
    return (total,)
"""
    names = {}
    exec(source, names)
    assert_as_python(device, device_function(names["long"]), *PAIRS)


@dataclass(frozen=True)
class Halves:
    """A record that a kernel can loop over. Its count starts as a constant."""

    value: int
    count: int = 0

    def cursor(self):
        return self

    @property
    def more(self):
        return self.value > 0

    @property
    def item(self):
        return self.count, self.value

    def following(self):
        return Halves(self.value // 2, self.count + 1)


def test_types_settle_across_a_loop(device):
    @device_function
    def settle(n, wide):
        a, b, c, flag = 0, 0.0, 1, False
        for i in range(n):
            a, b, c, flag = b + 1, c + 0.1, wide * i, flag ^ (i > 1)
        first, second = 1, 2
        for _ in range(n):
            first, second = second, first + second
        return a, b, c, flag, first, second

    assert_as_python(device, settle, PAIRS[0], PAIRS[1] * 2.0**-30)


def test_a_record_can_be_looped_over(device):
    @device_function
    def weigh(n):
        total = 0
        for count, value in Halves(n):
            total += count * value
        return (total,)

    n = np.arange(40, dtype=np.int32)
    np.testing.assert_array_equal(evaluate(device, weigh, n)[0], sum(i * (n >> i) for i in range(6)))


@pytest.mark.parametrize("count", [1, 70])
def test_unrolled_loops_keep_an_array_in_registers(device, count):
    element = numba_type(int32)

    @device_function
    def reverse(n):
        held = cuda.local.array(count, element)
        for i in unrolled(count):
            held[i] = n * i + 1
        total = 0
        for i in unrolled(count):
            total = total * 3 % 1009 + held[count - 1 - i]
        return (total,)

    n, expected = np.arange(8, dtype=np.int32), 0
    for i in reversed(range(count)):
        expected = expected * 3 % 1009 + n * i + 1
    np.testing.assert_array_equal(evaluate(device, reverse, n)[0], expected)
    assert ".local" not in ptx_of(function_kernel(reverse, ["int32"]))


def test_assignment_expressions(device):
    def halved(x):
        return x // 2

    @device_function
    def walk(a, b):
        total = 0
        if odd := a % 2:
            total += odd
        if (half := halved(b)) > 1:
            total += half + (half := halved(a)) * half
        while (a := halved(a)) > 0:
            total += b - (b := halved(b + 7))
        return total, half, a

    assert_as_python(device, walk, *PAIRS)
