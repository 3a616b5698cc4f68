"""Deformable attention's kernels fit every card, and ptxas finds nothing to slow them."""

import numpy as np
import pytest
from support.cards import CARDS, assert_clean, compiled_for
from support.checking import bfloat16
from support.deformable import BACKWARD, GATHER, MIXED, PIPELINES, TMA, Ragged, operands_of, random_problem, ways
from support.marks import full

from nbkern.plan.card import H100


def assert_compiles_cleanly(card, way, counts=None, **sizes):
    operands = operands_of(Ragged(counts, **sizes).problem if counts else random_problem(**sizes))
    for image in compiled_for(card, lambda: way.call(*operands, points_per_level=counts))[1]:
        # ptxas parks a few values that the innermost loop does not use, to keep more loads in flight.
        assert_clean(image, card, spare_bytes=64 if "backward" in image.name else 24)


@ways(GATHER, *PIPELINES, BACKWARD)
@pytest.mark.parametrize(
    ("dtypes", "channels"),
    [(MIXED, 32), full(bfloat16, 32), full(np.float32, 32), full(MIXED, 24), full(MIXED, 256), full(np.float32, 256)],
)
def test_on_hopper(way, dtypes, channels):
    assert_compiles_cleanly(H100, way, dtypes=dtypes, channels=channels)


@pytest.mark.full
@pytest.mark.parametrize("channels", [32, 64])
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.target)
def test_short_rounds(card, channels):
    assert_compiles_cleanly(card, GATHER, channels=channels, points=2)


@ways(GATHER, TMA, BACKWARD)
@pytest.mark.parametrize("dtypes", [MIXED, full(np.float32)])
def test_with_points_per_level(way, dtypes):
    assert_compiles_cleanly(H100, way, (3, 6, 3), dtypes=dtypes)


@pytest.mark.full
@ways(GATHER, BACKWARD)
@pytest.mark.parametrize("counts", [None, (3, 6, 3)], ids=str)
@pytest.mark.parametrize(("dtypes", "channels"), [(MIXED, 32), (bfloat16, 3), (np.float32, 32), (np.float64, 32)])
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.target)
def test_on_every_card(card, way, counts, dtypes, channels):
    assert_compiles_cleanly(card, way, counts, dtypes=dtypes, channels=channels)
