"""Dropout: every path and both passes have one pattern, and it is as good as random."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.attention import (
    check_attention,
    offsets_of,
    on_every_path_if_full,
    poison_unused,
    random_mask,
    random_qkv,
    run_attention,
)
from support.attention_backward import check_backward, on_every_scheme
from support.dropout import pattern
from support.marks import full

import nbkern

DROPOUT = {"dropout_p": 0.3, "seed": 0x9A3C_51E7_0000_2B67}
CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}


@on_every_path_if_full
def test_the_result(device, path):
    q, k, v = random_qkv(2, 2, 70, 150, key_heads=1)
    report, _, _ = check_attention(device, path, q, k, v, **CAUSAL, **DROPOUT)
    assert "dropout" in str(report)


@on_every_scheme
def test_the_gradients(device, path, deterministic):
    q, k, v = random_qkv(2, 2, 140, 150, key_heads=1) if path == "sm90" else random_qkv(2, 2, 70, 75, key_heads=1)
    grad_lse = np.random.default_rng(3).standard_normal(q.shape[:-1], np.float32)
    check_backward(device, path, q, k, v, grad_lse=grad_lse, deterministic=deterministic, **CAUSAL, **DROPOUT)


@on_every_scheme
def test_sequences_count_from_their_own_starts(device, path, deterministic):
    q, k, v = random_qkv((), 2, 100, 110, key_heads=1)
    keywords = {"offsets": (offsets_of([13, 0, 75, 9]), offsets_of([21, 5, 70, 11])), **CAUSAL, **DROPOUT}
    poison_unused(q, k, v, **keywords)
    check_attention(device, path, q, k, v, **keywords)
    check_backward(device, path, q, k, v, deterministic=deterministic, **keywords)


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "dim"),
    [
        *(("sm90", bfloat16, dim) for dim in (32, 96, 128, 256)),
        ("sm80", bfloat16, 128),
        ("sm80", np.float32, 64),
        ("sm80", np.float32, 128),
        ("portable", np.float64, 20),
    ],
)
def test_other_tiles(device, path, dtype, dim):
    q, k, v = random_qkv(1, 1, *((140, 200) if path == "sm90" else (70, 90)), dim, dtype)
    check_attention(device, path, q, k, v, **DROPOUT)
    check_backward(device, path, q, k, v, **DROPOUT)


@pytest.mark.full
@pytest.mark.parametrize("mask_dtype", [bool, np.float16])
def test_beside_a_mask_and_a_soft_cap(device, mask_dtype):
    arrays = *random_qkv(1, 2, 70, 140), random_mask((70, 140), mask_dtype)
    check_attention(device, "sm90", *arrays, softcap=1.5, **DROPOUT)
    check_backward(device, "sm90", *arrays, softcap=1.5, **DROPOUT)


@pytest.mark.full
def test_packed_heads_split_keys_and_sinks(device):
    q, k, v = random_qkv(1, 3, 5, 2000, key_heads=1)
    report, _, _ = check_attention(device, "sm90", q, k, v, sinks=np.float32([7, 8, -1]), **DROPOUT)
    assert report.config.packed_heads == 3 and report.config.key_parts > 1


def test_batch_axes_that_do_not_merge(device):
    q, _, _ = random_qkv((2, 2, 2), 1, 5, 9)
    _, k, v = random_qkv((2, 1, 2), 1, 5, 9)
    report, _, _ = check_attention(device, "sm90", q, k, v, **DROPOUT)
    assert "repeated" in str(report)


@pytest.mark.full
@on_every_path_if_full
def test_rows_that_are_made_again(device, path):
    """The sums of these values overflow before they are divided."""
    q, k, v = random_qkv(1, 1, 11, 100, dtype=bfloat16)
    check_attention(device, path, q * 0, k, np.full_like(v, 1e38), **DROPOUT)


def test_the_seed_may_be_on_the_device(device):
    q, k, v = random_qkv(1, 1, 9, 70)
    _, expected, _ = check_attention(device, "sm90", q, k, v, dropout_p=0.3, seed=2**64 - 5)
    for seed in (-5, np.int64([-5]), np.array(2**64 - 5, np.uint64)):
        assert (run_attention(device, "sm90", q, k, v, dropout_p=0.3, seed=seed)[1] == expected).all()


def test_none_or_all_are_dropped(device):
    q, k, v = random_qkv(1, 1, 9, 70)
    assert nbkern.explain(nbkern.attention, q, k, v, dropout_p=0.0) == nbkern.explain(nbkern.attention, q, k, v)
    out, lse = nbkern.attention(q, k, v, dropout_p=1, seed=1, return_lse=True)
    gradients = nbkern.attention_backward(q, q, k, v, out, lse, dropout_p=1, seed=1)
    assert not any(it.any() for it in (out, *gradients))


def test_a_graph_reads_its_seed_at_each_replay(device):
    arrays, seed = list(map(nbkern.to_device, random_qkv(1, 1, 9, 70))), nbkern.to_device(np.int64([[3]]))
    expected = [nbkern.to_host(nbkern.attention(*arrays, dropout_p=0.3, seed=it)) for it in (3, 9)]
    with pytest.raises(ValueError, match="every replay"):
        nbkern.capture(nbkern.attention, *arrays, dropout_p=0.3, seed=3)
    graph = nbkern.capture(nbkern.attention, *arrays, dropout_p=0.3, seed=seed[0])
    first = nbkern.to_host(graph())
    seed *= 3
    assert (first == expected[0]).all() and (nbkern.to_host(graph()) == expected[1]).all()
    assert (expected[0] != expected[1]).any()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"dropout_p": 0.1}, TypeError, "seed is None"),
        ({"dropout_p": 0.1, "seed": 1.0}, TypeError, "seed is 1.0"),
        ({"dropout_p": 0.1, "seed": 2**64}, ValueError, "64 bits"),
        ({"dropout_p": 0.1, "seed": np.int32([1])}, TypeError, "seed has dtype int32"),
        ({"dropout_p": 0.1, "seed": np.int64([1, 2])}, ValueError, "one number"),
        *(({"dropout_p": it, "seed": 1}, ValueError, "from 0 to 1") for it in (-0.1, 1.5, np.nan, True)),
        ({"dropout_p": np.float32([0.1]), "seed": 1}, TypeError, "dropout_p is no number"),
    ],
)
def test_refusals(device, keywords, error, message):
    with pytest.raises(error, match=message):
        nbkern.attention(*random_qkv(1, 1, 3, 3), **keywords)


@pytest.mark.parametrize("dropout_p", [0.1, full(0.5)])
def test_the_pattern_is_as_good_as_random(dropout_p):
    """Of the reference, which the other tests hold the kernels to. Each statistic is about a standard normal."""
    places = np.ogrid[:2, :2, :512, :512]
    kept, other = (pattern(*places, dropout_p, seed) for seed in (0, 1))
    x, y = ((it - (1 - dropout_p)) / np.sqrt(dropout_p * (1 - dropout_p)) for it in (kept, other))
    corners = [x * np.roll(x, lag, 2) for lag in (1, 8, 64)]
    for terms in (x, x * y, x[0] * x[1], x[:, 0] * x[:, 1], *(it * np.roll(it, 8, 3) for it in corners)):
        assert abs(terms.sum()) < 4 * np.sqrt(terms.size)
    by_lag = np.fft.irfft2(np.abs(np.fft.rfft2(x)) ** 2).sum((0, 1)).ravel()[1:] / np.sqrt(x.size)
    assert np.abs(by_lag).max() < 5.5
    for axis in (2, 3):
        assert 0.88 < x.sum(axis).var() / 512 < 1.12
