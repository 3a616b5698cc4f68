"""Arrays beyond 32-bit counts, and the kernels of large ones on every card."""

import operator

import numpy as np
import pytest
from support.arithmetic import assert_as_numpy, placed
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.dry_runs import TABLES

import nbkern
from nbkern.launch.memo import Memo


@pytest.mark.parametrize(
    "expression", ["x + x[0]", "x.argmin()", "x.mean(1)", "x.T.argmin(1)", "x.reshape(-1)[1:].mean()"]
)
def test_axes_too_long_to_count_are_cut_into_pieces(device, monkeypatch, expression):
    monkeypatch.setattr("nbkern.ops.arrays.walks.MAX_LENGTH", 100)
    for table in TABLES:
        monkeypatch.setattr(f"nbkern.launch.{table}", Memo(8))
    values = np.random.default_rng(0).integers(-300, 300, (3, 260)).astype(np.float32)
    assert len(nbkern.explain(eval, expression, {"x": placed(values)}).launches) > 2
    assert_as_numpy(device, eval(expression, {"x": placed(values)}), eval(expression, {"x": values}))


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements(device):
    x = nbkern.zeros(2**32 + 5, np.int8)
    x[-2] = 3
    x += 1
    assert (x.sum().item(), x.argmax().item(), x[[-2]].item()) == (2**32 + 8, 2**32 + 3, 4)


@pytest.mark.parametrize(
    "call",
    [lambda x: x + x[0], operator.methodcaller("sum", 0), operator.methodcaller("argmax", 1), lambda x: x[[0, 1]]],
    ids=["add", "sum", "argmax", "take"],
)
@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        pytest.param(card, dtype, id=f"{card.target}-{dtype}", marks=[pytest.mark.full] * (at or card.name != "T4"))
        for card in CARDS
        for at, dtype in enumerate(["bfloat16", "float32", "int64"])
    ],
)
def test_the_usual_kernels_read_16_bytes_at_a_time_and_do_not_spill(card, dtype, call):
    _, images = compiled_for(card, lambda: call(unfilled((2048, 1024), dtype)))
    assert "ld.global.v4" in images[0].ptx
    for image in images:
        assert_clean(image, card)
