"""How Hopper's blocks share tiles: any division gives the gradients, and the chosen one fills the card."""

import numpy as np
import pytest
from support.attention import offsets_of, poison_unused, random_mask, random_qkv
from support.attention_backward import check_backward
from support.checking import bfloat16, random_array
from support.dry_runs import TABLES
from support.marks import full

from nbkern.launch.memo import Memo
from nbkern.ops.attention.backward import division
from nbkern.ops.attention.backward.division import Division

CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}


@pytest.fixture
def divide(monkeypatch):
    """Forces a division, on a card so small that a few tiles make several waves."""
    for table in TABLES:
        monkeypatch.setattr(f"nbkern.launch.{table}", Memo(16))

    def force(tiles_per_unit, parts, sms):
        def of(problem, kernel, tasks, tiles, _):
            return Division(tasks, tiles, tiles_per_unit, parts, sms)

        monkeypatch.setattr(Division, "of", of)

    return force


def added(report):
    return [it.purpose.removeprefix("add the parts of ") for it in report.launches if "the parts" in it.purpose]


def check_shared(device, *arrays, **keywords):
    report, gradients = check_backward(device, "sm90", *arrays, **keywords)
    assert "dk and dv" in added(report)
    assert ("dq" in added(report)) != report.config.sums_dq_atomically
    return gradients


def test_one_head_of_keys_is_shared_among_blocks(device):
    check_shared(device, *random_qkv(1, 12, 20, 30, key_heads=1))


@pytest.mark.parametrize(("tiles_per_unit", "parts", "sms"), [(2, 2, 3), full(1, 4, 7), full(2, 5, 9)])
@pytest.mark.parametrize("deterministic", [False, full(True)])
def test_whole_waves_and_then_parts(device, divide, tiles_per_unit, parts, sms, deterministic):
    """Three heads of three tiles: one unit has two heads' middle tiles, and the last has no second."""
    divide(tiles_per_unit, parts, sms)
    check_shared(device, *random_qkv(1, 3, 260, 260), deterministic=deterministic, **CAUSAL)


@pytest.mark.full
@pytest.mark.parametrize("dim", [48, 80, 128, 144, 256])
def test_any_width(device, divide, dim):
    divide(2, 3, 5)
    check_shared(device, *random_qkv(1, 4, 130, 150, dim, bfloat16, key_heads=2, value_dim=dim - 11), **CAUSAL)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [bool, np.float16])
def test_masks_and_unused_keys(device, divide, dtype):
    divide(2, 3, 50)
    q, k, v = random_qkv(2, 2, 270, 400, 16, key_heads=1)
    mask = random_mask((2, 2, 270, 400), dtype)
    mask[..., 128:256] = mask[:, 0, 128:256] = mask[..., 5] = False if dtype is bool else -np.inf
    keywords = {"kv_lengths": np.int32([400, 260]), **CAUSAL}
    poison_unused(q, k, v, mask, **keywords)
    check_shared(device, q, k, v, mask, layouts=("padded",) * 6 + ("ragged",), **keywords)


@pytest.mark.full
@pytest.mark.parametrize("deterministic", [False, True])
def test_sequences_of_different_lengths(device, divide, deterministic):
    divide(1, 3, 50)
    offsets = offsets_of([0, 270, 31, 64, 1]), offsets_of([5, 150, 260, 0, 49])
    q, k, v = random_qkv((), 2, 371, 470, 16, key_heads=1)
    grad_out = random_array(np.random.default_rng(4), q.shape, q.dtype)
    poison_unused(q, k, v, offsets=offsets, window=(100, None), **CAUSAL)
    keywords = {"offsets": offsets, "window": (100, None), "deterministic": deterministic, **CAUSAL}
    check_shared(device, q, k, v, grad_out=grad_out, **keywords)


@pytest.mark.full
def test_keys_that_the_batch_shares(device, divide):
    divide(1, 2, 50)
    q, k, v = random_qkv(2, 2, 40, 50, 16, bfloat16, key_heads=1)
    check_shared(device, q, k[:1], v[:1])


@pytest.mark.parametrize("deterministic", [False, full(True)])
def test_a_score_s_gradient_beyond_float16(device, divide, deterministic):
    divide(1, 2, 50)
    q, k, v = random_qkv(1, 2, 40, 50, key_heads=1)
    grad_lse = 4e6 * np.random.default_rng(5).standard_normal(q.shape[:-1], np.float32)
    check_shared(device, q, k, v, grad_lse=grad_lse, scale=2.0**-10, deterministic=deterministic)


@pytest.mark.parametrize("shortest", [0, 8], ids=["whole", "causal"])
def test_long_tiles_fill_the_card_with_bounded_scratch(shortest):
    for tasks in range(1, 600):
        parts, folds = divmod(division._cheapest(tasks, 4000, shortest, 2**17, 132), 2)
        chosen = Division(tasks, tasks, 1 + folds, parts, 132)
        assert chosen.shared_tasks * parts <= 8 * 132
        waves = (chosen.units - chosen.shared + 131) // 132 + (chosen.shared * parts + 131) // 132 / parts
        assert chosen.units / 132 / waves > 0.75
