"""`einsum` reads subscripts as NumPy does, or refuses them."""

import contextlib
import itertools

import numpy as np
import pytest
from support.contractions import draw_contraction
from support.fuzz import mutated, promptly, rounds, stretched

import nbkern
from nbkern.ops.arrays.contractions.subscripts import LETTERS, einsum_equation, lengths_of
from nbkern.plan.dtypes import float32
from nbkern.plan.layout import Layout
from nbkern.runtime.options import overriding

WORDS = "->", "...", "..", ",", " ", "a", "Z", "ß", "- >"


@pytest.fixture(autouse=True)
def plans_alone():
    """Calls are planned, and give zeros."""
    with overriding(device="emulator", note_kernel=lambda build: None):
        yield


def as_read(subscripts, operands):
    """By NumPy, from the equation that nbkern has read."""
    layouts = {str(at): Layout.contiguous(it.shape, float32) for at, it in enumerate(operands)}
    lengths = lengths_of(equation := einsum_equation(subscripts, layouts), layouts)
    *sublists, result = ([list(lengths).index(it) for it in modes] for modes in (*equation.operands, equation.result))
    return np.einsum(*itertools.chain(*zip(operands, sublists, strict=True)), result)


@rounds(200, 5000)
def test_mutated_subscripts(rng, count):
    numbers, accepted = np.random.default_rng(rng.randrange(100)), 0
    for _ in range(count):
        subscripts, shapes = draw_contraction(numbers)
        subscripts = mutated(rng, " ".join(subscripts).replace("- >", "->").replace(". . .", "..."), WORDS)
        subscripts = subscripts.replace("\0", "0")  # NumPy would stop reading there
        operands, got, meant = [numbers.integers(-3, 4, it).astype(np.float32) for it in shapes], None, None
        with promptly((subscripts, shapes), ValueError):
            got = nbkern.einsum(subscripts, *operands)
        with contextlib.suppress(ValueError):
            meant = np.einsum(subscripts, *operands)
        assert (got is None) == (meant is None), (subscripts, shapes)
        if got is not None:
            assert got.shape == meant.shape
            np.testing.assert_array_equal(as_read(subscripts, operands), meant, strict=True)
            accepted += 1
    assert accepted > count / 10


@rounds(20, 300)
def test_long_subscripts_take_time_in_proportion(rng, count):
    operands = np.ones((2, 2, 2, 2), np.float32)
    for subscripts in (stretched(rng, "a b...,b c ...->...a c") for _ in range(count)):
        with promptly(subscripts, ValueError):
            nbkern.einsum(subscripts, *operands)


def test_sublists_and_axes_of_any_kind():
    x = np.ones((2, 2), np.float32)
    odd = None, "ab", b"ab", 2.0, [[0]], [0, None], [2**70, 0], [-1, 0], [..., ...], range(10**12), itertools.count()
    for it in (*odd, itertools.repeat(0), np.ones(2), {0: 1}):
        for call in (
            lambda: nbkern.einsum(x, it),  # noqa: B023
            lambda: nbkern.einsum(x, [0, 1], it),  # noqa: B023
            lambda: nbkern.tensordot(x, x, it),  # noqa: B023
            lambda: nbkern.tensordot(x, x, (it, it)),  # noqa: B023
        ):
            with promptly(it, (TypeError, ValueError)):
                call()


def test_the_most_operands_and_axes():
    ring = ",".join(LETTERS[at % 52] + LETTERS[(at + 1) % 52] for at in range(64))
    deep = np.ones((1,) * 64, np.float32)
    with promptly("the most", (), seconds=10):
        assert nbkern.einsum(ring + "->", *np.ones((64, 2, 2), np.float32)).shape == ()
        assert nbkern.einsum(",".join(["a" * 64] * 64), *[deep] * 64).shape == ()
    for call in (lambda x: nbkern.tensordot(x, x, 0), lambda x: nbkern.einsum("a...,...b", x, x)):
        with pytest.raises(ValueError, match=r"axes.*64"):
            call(nbkern.to_device(deep))
