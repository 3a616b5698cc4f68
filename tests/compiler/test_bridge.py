"""Records, cells and device functions give the right values."""

import enum
import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda
from support.kernels import assert_as_python, evaluate, function_kernel, ptx_of, thread_number

import nbkern
from nbkern.compiler import Cell, device_function, invariant, numba_type, when
from nbkern.errors import KernelFault
from nbkern.plan.dtypes import bool_, float64, int32, int64

N = np.arange(-3, 37, dtype=np.int32)


@dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: float

    def moved(self, by=1):
        return replace(self, x=self.x + by)

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)


class Span(NamedTuple):
    first: Point
    length: int


def test_records_merge_across_branches_and_loops(device):
    @device_function
    def merging(n):
        point = Point(1, 0.5) if n % 2 else Point(n, 2)
        span, other = Span(Point(0, 0.0), 3), Point(2**40, -1.0)
        for i in range(n):
            span = Span(span.first + point, span.length + i)
            point, other = other.moved(by=i), point
        move = point.moved if n > 9 else other.moved
        return point.x, point.y, span.first.x, span.first.y, span.length, move().x

    assert_as_python(device, merging, N)


class Colour(enum.IntEnum):
    RED = 1


class Size(enum.IntEnum):
    SMALL = 1


@dataclass(frozen=True)
class Box:
    content: object

    def spelling(self):
        return sum(map(ord, repr(self.content)))


def test_constants_that_compare_equal_stay_apart(device):
    a, b, c, d, e, f, g = map(Box, (1, True, 1.0, 0.0, -0.0, Colour.RED, Size.SMALL))

    @device_function
    def spell(n):
        return a.spelling(), b.spelling(), c.spelling(), d.spelling(), e.spelling(), f.spelling(), g.spelling()

    assert_as_python(device, spell, N)


@dataclass(frozen=True)
class Doubled:
    value: int
    is_used: bool = field(default=False)

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)

    @functools.cached_property
    def following(self):
        return self.value + 1


def test_post_init_runs_once_and_a_branch_on_a_field_is_dropped(device):
    constant = Doubled(5)
    assert constant.following == 11

    @device_function
    def use(n):
        made = Doubled(n)
        if constant.is_used:
            return made.no_such_field
        return made.value, made.following, made.following, constant.following

    assert_as_python(device, use, N)


def test_cells_in_loops_branches_and_device_functions(device):
    steps, wide, real, flag = Cell("steps"), Cell("wide", int64), Cell("real", float64), Cell("flag", bool_)

    @device_function
    def bump(cell, by):
        if by % 2:
            cell.write(cell.read() + by)

    def mark_if(test):
        with when(test):
            flag.write(True)
            with when(steps.read() > 20):
                real.write(0.1)

    def remade():
        return Cell("steps")

    @device_function
    def count(n):
        before = steps.read()
        for i in range(n):
            bump(remade(), i)
            bump(wide, 2**40 + 1)
        first, second = steps, wide
        first, second = second, first
        mark_if(n % 3 == 0)
        return before, first.read(), second.read(), flag.read(), real.read()

    turns = np.maximum(N, 0).astype(np.int64)
    odd_sum, marked = (turns // 2) ** 2, N % 3 == 0
    expected = 0, turns * (2**40 + 1), odd_sum, marked, np.where(marked & (odd_sum > 20), 0.1, 0)
    for got, wanted in zip(evaluate(device, count, N), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert ".local" not in ptx_of(function_kernel(count, ["int32"]))


def test_a_device_function_that_is_typed_twice_keeps_its_versions_apart(device):
    @device_function
    def halve(x):
        return x / 2

    @device_function
    def is_odd(x):
        return halve(x) * 2 != x // 2 * 2

    @device_function
    def use(n):
        total = 0
        for i in range(n):
            total += int64(2**33) + is_odd(total) + is_odd(i)
        return total, halve(total), halve(n)

    def reference(n):
        total = 0
        for i in range(n):
            total += 2**33 + total % 2 + i % 2
        return total, total / 2, n / 2

    np.testing.assert_array_equal(evaluate(device, use, N), np.transpose([reference(n) for n in N.tolist()]))


def test_invariants_may_share_a_name_and_use_each_other(device):
    def multiple(factor):
        return invariant(lambda: thread_number() * factor)

    double, triple, tenfold = multiple(2), multiple(3), multiple(10)
    following = invariant(lambda: tenfold() + 1)

    @device_function
    def ask(n):
        return double() if n > 5 else -1, triple(), following()

    thread = np.arange(len(N))
    expected = np.where(N > 5, 2 * thread, -1), 3 * thread, 10 * thread + 1
    np.testing.assert_array_equal(evaluate(device, ask, N), expected)


def test_device_functions_take_arrays_keywords_and_other_types(device):
    element = numba_type(int32)

    @cuda.jit(device=True)
    def scaled(x, by=3):
        return x * by if x > 0 else -x

    @device_function
    def fill(array, first):
        for i in range(int32(len(array))):
            array[i] = scaled(first + i)

    def fill_both(one, other, first):
        fill(one, first)
        fill(other, first=-first)

    @device_function
    def use(n):
        one, other = cuda.local.array(3, element), cuda.local.array((2, 4), element)
        fill_both(one, other[1], n)
        return one[n % 3], other[1, -1], scaled(n, by=0.5), scaled(-2)

    def reference(x, by=3):
        return np.where(x > 0, x * by, -x)

    expected = reference(N + N % 3), reference(3 - N), reference(N, 0.5), 2
    for got, wanted in zip(evaluate(device, use, N), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("statement", ["assert n < 99", "if n >= 99: raise ValueError('large')"])
def test_an_exception_stops_the_whole_kernel(device, statement):
    names = {}
    exec(f"def check(n):\n    {statement}\n    return (n + 1,)", names)  # out of reach of pytest's own `assert`
    check = device_function(names["check"])
    assert_as_python(device, check, N)
    # On a GPU, a trap would take the context from the tests that follow.
    with nbkern.options(device="emulator"), pytest.raises(KernelFault, match="trap"):
        evaluate("emulator", check, np.int32([1, 99, 2]))
