"""Attention's kernels fit every card, and ptxas finds nothing to slow them."""

import pytest
from support.cards import CARDS, assert_clean

import nbkern
from nbkern.launch.cache import get_image
from nbkern.ops.attention.planner import plan_attention
from nbkern.ops.functions.marked import bind
from nbkern.ops.functions.roles import SCORE_MOD
from nbkern.plan.card import A100, H100
from nbkern.plan.dtypes import bfloat16, bool_, float32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request


@nbkern.score_mod
def alibi(score, batch, head, i, j, slope: nbkern.PerHead):
    return score + slope * (j - i)


def images(card, dim, mask_dtype=None, score_mod=None):
    operands = dict.fromkeys("qkv", Layout.contiguous((4, 16, 4096, dim), bfloat16))
    if mask_dtype:
        operands["attn_mask"] = Layout.contiguous((4096, 4096), mask_dtype)
    binding, arrays = bind(score_mod, SCORE_MOD)
    operands |= arrays
    settings = (True, None, None, None, None, False, "bhsd", binding)
    request = Request(tuple(operands.values()), None, False, card, "auto", settings)
    return [get_image(launch.kernel, card.target) for launch in plan_attention(tuple(operands), request).launches]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "card",
    [card if card is H100 else pytest.param(card, marks=pytest.mark.full) for card in CARDS],
    ids=lambda c: c.target,
)
def test_without_a_mask(card, dim):
    (image,) = images(card, dim)
    is_known_to_spill = dim == 128 and card.capability in ((8, 6), (8, 9))  # three registers
    assert_clean(image, card, spare_bytes=16 if is_known_to_spill else 0)


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("mask_dtype", [bool_, bfloat16], ids=str)
def test_with_a_mask_on_hopper(mask_dtype, dim):
    for image in images(H100, dim, mask_dtype):
        assert_clean(image, H100, spare_bytes=128)  # smaller blocks of keys would not spill, but are much slower


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("card", [A100, H100], ids=lambda c: c.target)
def test_with_alibi(card, dim):
    (image,) = images(card, dim, score_mod=alibi(slope=Layout.contiguous((16,), float32)))
    assert_clean(image, card)
