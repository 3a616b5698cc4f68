"""Seeded mutations of text, for the readers of what users write."""

import contextlib
import random
import re
import time

import pytest

from support.marks import full

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
_ODD = (
    *'{}[]()<>,;:.@!%$|+-_="\n\t\f\0',
    "/*",
    "*/",
    "//",
    "...",
    "\ufeff",
    "\xa0",
    "²",
    "٣",
    "0",
    "9" * 12,
    "1" * 5000,
)


def rounds(quick, long):
    """Gives a test an `rng` and a `count`."""

    def decorate(test):
        cases = [(random.Random(0), quick), full(random.Random(1), long)]
        return pytest.mark.parametrize(("rng", "count"), cases, ids=["quick", "long"])(test)

    return decorate


def mutated(rng, text, words=()):
    """A few of its tokens are dropped, repeated or replaced, or it is cut short."""
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, length = rng.randrange(len(tokens) + 1), rng.choice((1, 1, 1, 2, 5))
        others = rng.choice([it for it in (tokens, tokens, _ODD, words) if it])
        tokens[at : at + length] = rng.choice(
            [[], tokens[at : at + length] * 2, [rng.choice(others)], [rng.choice(others), *tokens[at : at + length]]]
        )
    return "".join(tokens[: rng.randrange(len(tokens) + 1)] if rng.random() < 0.03 else tokens)


def stretched(rng, text, size=60_000):
    """A few neighbouring tokens come so often that a pattern which backtracks takes many seconds."""
    tokens = _TOKEN.findall(text)
    at = rng.randrange(len(tokens))
    run = "".join(tokens[at : at + rng.choice((1, 1, 2, 3, 4, 6))]) if rng.random() < 0.8 else rng.choice(_ODD)
    return "".join(tokens[:at]) + run * (size // len(run) + 1) + "".join(tokens[at:]) * rng.randrange(2)


@contextlib.contextmanager
def promptly(given, refusals, seconds=3):
    """The block may raise one of the refusals, and nothing else. Its time is the thread's own."""
    start = time.thread_time()
    try:
        yield
    except refusals as refusal:
        assert len(str(refusal)) > 15, _shortened(given)
    except Exception as error:
        raise AssertionError(f"{error!r:.200} for {_shortened(given)}") from error
    assert time.thread_time() - start < seconds, _shortened(given)


def _shortened(given):
    return re.sub(r"(.{1,60}?)\1{20,}", r"<<\1>>", repr(given))[:3000]
