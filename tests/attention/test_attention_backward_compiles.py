"""The backward kernels fit every card, and ptxas finds nothing to slow them."""

import pytest
from support.cards import CARDS, assert_clean

from nbkern.launch.cache import get_image
from nbkern.ops.attention.backward.planner import plan_backward
from nbkern.plan.card import H100
from nbkern.plan.dtypes import bfloat16, float16, float32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request


def images(card, dim, deterministic=False):
    array = Layout.contiguous((4, 16, 4096, dim), float16 if dim == 64 else bfloat16)
    operands = dict.fromkeys(("grad_out", "q", "k", "v", "out"), array)
    operands["lse"] = Layout.contiguous(array.shape[:-1], float32)
    settings = (deterministic, True, None, None, None, None, False, "bhsd")
    program = plan_backward(tuple(operands), Request(tuple(operands.values()), None, False, card, "auto", settings))
    return [get_image(launch.kernel, card.target) for launch in program.launches]


@pytest.mark.parametrize("dim", [64, pytest.param(128, marks=pytest.mark.full)])
@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_on_hopper(dim, deterministic):
    for image in images(H100, dim, deterministic):
        assert_clean(image, H100, spare_bytes=160)  # the producer's, which has few registers and much time


@pytest.mark.full
@pytest.mark.parametrize("dim", [192, 256])
def test_wide_heads_on_hopper(dim):
    for image in images(H100, dim):
        assert_clean(image, H100)


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "dim"), [("sm_75", 128), ("sm_80", 64), ("sm_80", 128), ("sm_89", 256), ("sm_120", 128)]
)
def test_on_other_cards(target, dim):
    (card,) = (card for card in CARDS if card.target == target)
    for image in images(card, dim):
        assert_clean(image, card, spare_bytes=96)
