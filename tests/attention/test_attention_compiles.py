"""Attention's kernels fit every card, and ptxas finds nothing to slow them."""

import numpy as np
import pytest
from support.cards import CARDS, assert_clean, assert_compiles_cleanly, unfilled
from support.checking import bfloat16
from support.marks import full

import nbkern
from nbkern.kernels.attention.plan import Cache, Scoring
from nbkern.launch import cache
from nbkern.ops.attention import tilings
from nbkern.ops.builder import spec_of
from nbkern.plan import dtypes
from nbkern.plan.card import A100, H100


@nbkern.score_mod
def alibi(score, batch, head, i, j, slope: nbkern.PerHead):
    return score + slope * (j - i)


def attend(dim, mask_dtype=None, score_mod=None):
    def call():
        x, mask = unfilled((4, 16, 4096, dim), bfloat16), mask_dtype and unfilled((4096, 4096), mask_dtype)
        nbkern.attention(x, x, x, mask, is_causal=True, score_mod=score_mod)

    return call


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("card", [card if card is H100 else full(card) for card in CARDS], ids=lambda c: c.target)
def test_without_a_mask(card, dim):
    is_known_to_spill = dim == 128 and card.capability in ((8, 6), (8, 9))  # three registers
    assert_compiles_cleanly(card, attend(dim), spare_bytes=16 if is_known_to_spill else 0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dim", "tiling"), [(dim, it) for dim, its in tilings._PLAIN.items() for it in its], ids=lambda it: str(it)[:36]
)
def test_each_of_hopper_s_tilings(dim, tiling):
    kernel = tilings.kernel_of(tiling, dtypes.bfloat16, Scoring(), (dim, dim), H100)
    spare_bytes = 32 if dim in (96, 160) and tiling.rows == 192 else 0  # outside the mainloop
    assert_clean(image := cache.get_image(spec_of("attention.sm90", kernel), H100.target, False), H100, spare_bytes)
    assert image.shared_bytes <= H100.shared_for_each_of(tiling.resident)


@pytest.mark.full
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (576, 512)], ids=str)
@pytest.mark.parametrize("narrow", [None, dtypes.BY_NAME["float8_e4m3fn"]], ids=str)
def test_the_tallest_tiling_on_pages(dims, narrow):
    """A block that widens FP8 has the most warps, and so starts with the fewest registers."""
    scoring = Scoring(scales_first=bool(narrow), scales_keys=bool(narrow))
    tiling, kept = tilings.tilings_for(scoring, dims)[-1], Cache(True, narrow, is_shared=True)
    kernel = tilings.kernel_of(tiling, dtypes.bfloat16, scoring, dims, H100, kept)
    spare_bytes = 448 if narrow else 256  # ptxas 13.5 spills up to 440
    assert_clean(image := cache.get_image(spec_of("attention.sm90", kernel), H100.target, False), H100, spare_bytes)
    assert image.shared_bytes <= H100.shared_for_each_of(tiling.resident)


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("mask_dtype", [bool, bfloat16], ids=["bool", "bfloat16"])
def test_with_a_mask_on_hopper(mask_dtype, dim):
    # Smaller blocks of keys would not spill, but are much slower. ptxas 13.0 keeps to 128 bytes; 13.5 spills more,
    # most of it in the producer.
    assert_compiles_cleanly(H100, attend(dim, mask_dtype), spare_bytes=256)


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("card", [A100, H100], ids=lambda c: c.target)
def test_with_alibi(card, dim):
    spare_bytes = 12 if (card, dim) == (H100, 64) else 0  # three registers, outside the mainloop
    assert_compiles_cleanly(card, attend(dim, score_mod=alibi(slope=np.ones(16, np.float32))), spare_bytes)
