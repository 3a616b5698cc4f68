"""Rows that the main loops get wrong, and that are made again: huge values, and NaN that a `score_mod` excludes."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from support.attention import (
    assert_attention,
    offsets_of,
    on_every_path_if_full,
    poison_unused,
    random_mask,
    random_qkv,
    run_attention,
)
from support.checking import bfloat16
from support.marks import full

import nbkern

pytestmark = on_every_path_if_full


@pytest.mark.parametrize("keys", [40, full(1100)], ids=["whole", "split"])
@pytest.mark.parametrize("dtype", [bfloat16, full(np.float32), full(np.float64)], ids=lambda it: it.__name__)
def test_values_from_the_tiniest_to_the_largest(device, path, dtype, keys):
    """Each column has its own size. Powers of two commute with attention, so the reference need not meet them."""
    (q, k, v), limits = random_qkv(1, 1, 2, keys, 8, dtype), ml_dtypes.finfo(dtype)
    sizes = np.ldexp(1.0, [limits.maxexp - 1] * 3 + [limits.maxexp - 5, limits.maxexp // 2, 0, limits.minexp + 8, 0])
    v[..., 0], v[..., 1] = float(limits.max) / sizes[0], -float(limits.max) / sizes[0]
    v[..., 2:] = np.clip(v[..., 2:] + 1, 0.25, 1.75)
    taken = {np.float32: path.replace("sm90", "sm80"), np.float64: "portable"}.get(dtype, path)
    report, out, lse = run_attention(device, taken, q, k, (v * sizes).astype(dtype), arch=path)
    assert (report.config.key_parts > 1) == (keys > 40)
    assert_attention((out / sizes).astype(dtype), lse, q, k, v, context=report)


@pytest.mark.full
@pytest.mark.parametrize("mask_dtype", [bool, bfloat16], ids=["bool", "bfloat16"])
def test_huge_values_under_every_feature(device, path, mask_dtype):
    (q, k, v), mask = random_qkv(2, 2, 2, 70, 8, bfloat16, key_heads=1, value_dim=40), random_mask((2, 70), mask_dtype)
    keywords = {"window": (35, 0), "causal_align": "bottom_right", "kv_lengths": [70, 45], "softcap": 2.0}
    v[...] = np.clip(v + 1, 0.25, 1.75)
    assert poison_unused(q, k, v, mask, **keywords)
    report, out, lse = run_attention(device, path, q, k, v * bfloat16(2.0**127), mask, **keywords)
    assert_attention(out / bfloat16(2.0**127), lse, q, k, v, mask, context=report, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(1, 100_000), (700, 900)])
def test_huge_values_in_many_tasks(device, path, queries, keys):
    q, k, v = random_qkv(1, 2 if queries == 1 else 40, queries, keys, 64, bfloat16)
    v[...] = np.clip(v + 1, 0.25, 1.75)
    keywords = {"is_causal": True, "causal_align": "bottom_right"}
    report, out, lse = run_attention(device, path, q, k, v * bfloat16(2.0**123), **keywords)
    assert_attention(out / bfloat16(2.0**123), lse, q, k, v, context=report, **keywords)


def test_an_infinite_or_nan_value_that_is_used_shows_in_its_column(device, path):
    q, k, v = random_qkv(1, 1, 3, 40, 8, bfloat16)
    v[..., 5, :3] = np.inf, -np.inf, np.nan
    _, out, lse = run_attention(device, path, q, k, v)
    np.testing.assert_array_equal(out[0, 0, :, :3].astype(np.float32), [[np.inf, -np.inf, np.nan]] * 3)
    assert_attention(out[..., 3:], lse, q, k, v[..., 3:])


@nbkern.score_mod
def without_every_third(score, batch, head, i, j):
    return -math.inf if j % 3 == head // 2 + batch else score + 0.125 * (j - i)


@pytest.mark.parametrize("lengths", [((3, 2), (37, 9)), full(((2,), (1100,)))], ids=["whole", "split"])
def test_nan_in_keys_that_only_a_score_mod_excludes(device, path, lengths):
    def formula(score, batch, head, i, j):
        return np.where(j % 3 == head // 2 + batch, -np.inf, score + 0.125 * (j - i))

    offsets, heads = tuple(map(offsets_of, lengths)), 4 if len(lengths[0]) > 1 else 2
    q, k, v = random_qkv((), heads, *map(sum, lengths), 8, key_heads=heads // 2)
    bad_k, bad_v = k.copy(), v.copy()
    for key_head, (sequence, (first, end)) in itertools.product(
        range(len(k)), enumerate(itertools.pairwise(offsets[1]))
    ):
        excluded = key_head, slice(first + key_head + sequence, end, 3)
        bad_k[excluded], bad_v[excluded] = np.nan, [np.nan, np.inf] * 4
    keywords = {"offsets": offsets, "causal_align": "bottom_right"}
    report, out, lse = run_attention(device, path, q, bad_k, bad_v, score_mod=without_every_third, **keywords)
    assert (report.config.key_parts > 1) == (heads == 2)
    assert_attention(out, lse, q, k, v, context=report, formula=formula, **keywords)
