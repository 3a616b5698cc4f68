"""The backward kernels fit every card, and ptxas finds nothing to slow them."""

import numpy as np
import pytest
from support.cards import CARDS, assert_compiles_cleanly, unfilled
from support.checking import bfloat16
from support.marks import full

import nbkern
from nbkern.plan.card import H100


def backward(dim, deterministic=False, **keywords):
    def call():
        shape = (4, 16, 4096, dim)
        x, lse = unfilled(shape, np.float16 if dim == 64 else bfloat16), unfilled(shape[:-1], np.float32)
        nbkern.attention_backward(x, x, x, x, x, lse, is_causal=True, deterministic=deterministic, **keywords)

    return call


@pytest.mark.parametrize("dim", [full(32), 64, full(80), full(128)])
@pytest.mark.parametrize("deterministic", [False, full(True)])
def test_on_hopper(dim, deterministic):
    # The spills are the producer's, which has few registers and much time.
    assert_compiles_cleanly(H100, backward(dim, deterministic), spare_bytes=208)


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_dropout_on_hopper(dim):
    assert_compiles_cleanly(H100, backward(dim, dropout_p=0.1, seed=1), spare_bytes=272)


@pytest.mark.full
@pytest.mark.parametrize("dim", [144, 192, 240, 256])
def test_wide_heads_on_hopper(dim):
    assert_compiles_cleanly(H100, backward(dim))


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "dim"), [("sm_75", 128), ("sm_80", 64), ("sm_80", 128), ("sm_89", 256), ("sm_120", 128)]
)
def test_on_other_cards(target, dim):
    (card,) = (card for card in CARDS if card.target == target)
    assert_compiles_cleanly(card, backward(dim), spare_bytes=96)
