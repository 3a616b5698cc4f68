"""The backward kernels fit every card, and ptxas finds nothing to slow them."""

import numpy as np
import pytest
from support.cards import CARDS, assert_compiles_cleanly, compiled_for, unfilled
from support.checking import bfloat16
from support.marks import full
from support.user_functions import relative, sloped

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
@pytest.mark.parametrize("dim", [64, 128])
def test_alibi_on_hopper_shares_distances_and_takes_no_product_by_its_slope(dim):
    alibi = backward(dim, score_mod=sloped(slope=np.ones(16, np.float32)))
    assert_compiles_cleanly(H100, alibi, spare_bytes=304)
    plain, sloping = (compiled_for(H100, it)[0].launches for it in (backward(dim), alibi))
    plain, sloping = (next(it.ptx for it in each if it.purpose == "sum dk and dv") for each in (plain, sloping))
    scores = plain.count("ex2.approx")
    assert 0 < sloping.count("cvt.rn.f32.s32") < 0.6 * scores
    assert sloping.count("mul.f32") <= plain.count("mul.f32")


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a", "sm_120"])
def test_the_gradients_of_operands(target):
    (card,) = (card for card in CARDS if card.target == target)
    mod = relative(table=np.ones(9, np.float32), slope=1.0, share=1.0, gain=1.0)
    assert_compiles_cleanly(card, backward(128, score_mod=mod, return_grad_operands=["table"]), spare_bytes=304)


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
