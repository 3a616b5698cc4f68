"""At a model's sizes, ptxas finds nothing to slow the scaled and grouped kernels, but as docs/scaled.md says."""

import re

import pytest
from support.cards import B200, CARDS, assert_compiles_cleanly, compiled_for, unfilled

import nbkern
from nbkern.plan.card import H100

pytestmark = pytest.mark.full
FP8 = "float8_e4m3fn"


def scaled(a_scales, b_scales, **keywords):
    a, b = unfilled((4096, 4096), FP8), unfilled((4096, 4096), FP8).T
    return nbkern.scaled_matmul(a, b, unfilled(a_scales, "float32"), unfilled(b_scales, "float32"), **keywords)


def grouped(*indices):
    a, b = unfilled((8192, 1024), "bfloat16"), unfilled((8, 1024, 2048), "bfloat16")
    return nbkern.grouped_matmul(a, b, unfilled((8,), "int32"), **{it: unfilled((8192,), "int64") for it in indices})


CALLS = {
    "blocks": lambda: scaled((4096, 32), (32, 32), block_a=(1, 128), block_b=(128, 128)),
    "blocks of one column": lambda: scaled((4096, 32), (32, 4096), block_a=(1, 128), block_b=(128, 1)),
    "indexed": lambda: grouped("gather", "scatter"),
    "rows": lambda: scaled((4096, 1), (1, 4096)),
    "fast": lambda: scaled((), (), fast_accumulate=True),
    "grouped": grouped,
}


@pytest.mark.parametrize("name", CALLS)
def test_hopper(name):
    assert_compiles_cleanly(H100, CALLS[name])


@pytest.mark.parametrize("card", [card for card in CARDS if card != H100], ids=lambda card: card.name)
@pytest.mark.parametrize("name", ["blocks", "indexed"])
def test_other_cards(card, name):
    assert_compiles_cleanly(card, CALLS[name], spare_bytes=128 if (card, name) == (B200, "blocks") else 0)


@pytest.mark.parametrize("scales", [((), ()), ((4096, 1), (1, 4096)), ((4096, 32), (1, 4096))], ids=str)
def test_care_for_extreme_scales_takes_no_decision_for_each_element(scales):
    keywords = {"block_a": (1, 128) if scales[0] == (4096, 32) else None, "config": nbkern.GemmConfig(tile=(128, 256))}
    _, images = compiled_for(H100, lambda: scaled(*scales, **keywords))
    ptx = max((image.ptx for image in images), key=len)
    elements = 128  # of a thread
    # A row's comparisons are made again for each piece.
    assert len(re.findall(r"\bsetp\.\w+\.f32|\bselp\.f32", ptx)) < elements // 2
    assert len(re.findall(r"\bbra ", ptx)) < elements
