import itertools
import math
import operator
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.traced import Trace, atomic, decided, gcd, least, pinned


@dataclass(frozen=True)
class Pair:
    first: object
    second: object


def traced(function, *numbers):
    """The compiled trace, whose result is in a `Pair` so that it cannot be taken for a guard's."""
    trace = Trace()
    with trace.recording():
        result = function(*(trace.variable(at, number) for at, number in enumerate(numbers)))
    return trace.compiled(Pair(result, None))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (ceil_div(a, 7), -3 * a % 5, 1 * a + 0, a // 1 - 0, 1 // a, (a << 2 | 1) & b, abs(a - b) >> 1),
        lambda a, b: [*divisor(a).values(), np.int64(3) * b, b / 4],
        lambda a, b: Pair(least(a, b), (gcd(a, b, 16), math.prod((a, b)), sum((a, b)))),
        lambda a, b: (a if a > b else -b, sorted([a, b, 9]), a in (1, 2, b), (a, b) == (b, a)),
        lambda a, b: ({4: "four"}.get(a % 5), list(range(b % 3)), [0] * (a % 2), math.sqrt(b % 4), int(a % 3)),
        lambda a, b: (decided(lambda pair: pair.first * pair.second > 50, Pair(a, b)), a + b),
    ],
)
def test_a_trace_gives_the_functions_result_or_none(function):
    rng, served = random.Random(0), 0
    for _ in range(20):
        bind = traced(function, rng.randint(1, 20), rng.randint(1, 20))
        for numbers in ((rng.randint(1, 20), rng.randint(1, 20)) for _ in range(100)):
            if isinstance(found := bind(numbers), Pair):
                served += 1
                assert found.first == function(*numbers)
    assert served > 5


def otherwise(fallback, function, *numbers):
    try:
        return function(*numbers)
    except ZeroDivisionError:
        return fallback


@pytest.mark.parametrize("divide", [operator.floordiv, atomic(operator.floordiv), partial(decided, operator.floordiv)])
def test_an_exception_that_is_caught_leaves_a_guard(divide):
    bind = traced(partial(otherwise, -1, divide), 6, 0)
    assert bind((6, 0)).first == -1 and type(bind((6, 2))) is tuple


USES = [
    lambda a, b: a + b,
    lambda a, b: a % 3,
    lambda a, b: a if a else b,
    lambda a, b: a if a == b else 2,
    lambda a, b: max(a, b),
    lambda a, b: least(a, b),
    lambda a, b: int(a),
    lambda a, b: round(math.sqrt(a * 5)),
    lambda a, b: {1: b}.get(a, 3),
    lambda a, b: decided(lambda x: x // 2, a),
]


@pytest.mark.parametrize("seed", range(4))
def test_uses_of_one_number_in_any_order_keep_their_guards(seed):
    rng = random.Random(seed)
    for _ in range(100):
        steps = [(rng.choice(USES), rng.randrange(2 + at), rng.randrange(2 + at)) for at in range(4)]

        def function(*numbers, steps=steps):
            for use, first, second in steps:
                numbers += (use(numbers[first], numbers[second]),)
            return numbers

        bind = traced(function, *(start := (rng.randrange(4), rng.randrange(4))))
        assert bind(start).first == function(*start)
        for numbers in itertools.product(range(4), repeat=2):
            assert type(found := bind(numbers)) is tuple or found.first == function(*numbers)


def test_a_pinned_float_keeps_its_sign_and_may_be_nan():
    assert isinstance(traced(pinned, 0.0)((-0.0,)), tuple)
    assert math.isnan(traced(pinned, math.nan)((math.nan,)).first)


def test_a_number_that_outlives_its_trace_is_a_constant():
    kept = []
    traced(lambda a: kept.append(a + 1), 4)
    assert type(kept[0] * 2) is int and traced(lambda a: (a + kept[0], kept[0]), 1)((7,)).first == (12, 5)


def test_a_pinned_number_comes_out_plain():
    bind = traced(lambda a: (int(a), Pair(2, (a, 3)), decided(repr, (a,))), 4)
    assert repr(bind((4,)).first) == repr((4, Pair(2, (4, 3)), "(4,)"))
