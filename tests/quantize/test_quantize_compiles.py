"""The usual kernels fit every card with no spills, and read 16 bytes at a time."""

import numpy as np
import pytest
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.checking import bfloat16
from support.marks import full
from support.quantize import E4M3, INT8

import nbkern
from nbkern.plan.card import H100


@pytest.mark.parametrize(
    "block", [(1, 128), (128, 128), (128, 1), full((1, None)), full((None, 1)), full(None)], ids=str
)
@pytest.mark.parametrize(
    ("card", "source", "target", "order"),
    [
        pytest.param(
            card, *rest, id=f"{card.target}-{index}", marks=[pytest.mark.full] * (index or card.name != "H100")
        )
        for card in CARDS
        for index, rest in enumerate([(bfloat16, E4M3, "C"), (np.float32, INT8, "F")])
    ],
)
def test_no_spills(card, source, target, order, block):
    _, images = compiled_for(card, lambda: nbkern.quantize(np.zeros((256, 1024), source, order), target, block=block))
    assert "ld.global.v4" in images[-1].ptx
    for image in images:
        assert_clean(image, card)


@pytest.mark.full
@pytest.mark.parametrize("card", [it for it in CARDS if it.capability >= H100.capability], ids=lambda card: card.target)
@pytest.mark.parametrize(
    ("is_transposed", "block"), [(False, (None, 1)), (True, (1, None)), (True, (None, 1))], ids=str
)
def test_strips(card, is_transposed, block):
    def call():
        x = unfilled((8192, 8192), bfloat16)
        return nbkern.quantize(x.T if is_transposed else x, E4M3, block=block)

    (image,) = compiled_for(card, call)[1]
    assert_clean(image, card, spare_bytes=32)  # two blocks share an SM, which leaves a thread 64 registers
