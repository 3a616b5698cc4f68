"""Inputs that broke other libraries, with their answers written out; and random calls."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from support.attention import (
    assert_attention,
    check_attention,
    offsets_of,
    on_every_path,
    poison_unused,
    random_call,
    random_mask,
    random_qkv,
    run_attention,
)
from support.checking import bfloat16
from support.marks import full

import nbkern
from nbkern import attention

pytestmark = on_every_path


def test_rows_with_no_key_are_zero(device, path):
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    _, out, lse = check_attention(device, path, *random_qkv(1, 1, 8, 8, 8), mask)
    assert out[0, 0, :4].all() and not out[0, 0, 4:].any() and (lse[0, 0, 4:] == -np.inf).all()


@pytest.mark.parametrize(
    ("values", "causal_align", "answer"),
    [
        (range(5), "top_left", [0, 0.5]),
        (range(5), "bottom_right", [1.5, 2]),
        ((1, 3), "top_left", [1, 2, 2, 2, 2]),
        ((1, 3), "bottom_right", [0, 0, 0, 1, 2]),
    ],
)
def test_the_two_alignments(device, path, values, causal_align, answer):
    v = np.array(values, np.float16).reshape(1, 1, -1, 1)
    q, k = np.zeros((1, 1, len(answer), 8), np.float16), np.zeros((1, 1, len(values), 8), np.float16)
    _, out, _ = check_attention(device, path, q, k, v, is_causal=True, causal_align=causal_align)
    assert out.ravel().tolist() == answer


def test_a_cache_with_nan_in_its_free_slots(device, path):
    (q, k, v), lengths = random_qkv(4, 2, 1, 128, dtype=bfloat16), [32, 64, 96, 48]
    v[...] = 1
    assert poison_unused(q, k, v, kv_lengths=lengths)
    _, out, _ = check_attention(device, path, q, k, v, kv_lengths=lengths)
    assert (out == 1).all()


@pytest.mark.parametrize(
    "shape",
    [(9, 1, 4, 64), (1, 9, 4, 64)]
    + [pytest.param(shape, marks=pytest.mark.gpu) for shape in ((65536, 8, 4, 64), (1, 65536, 4, 64))],
    ids=str,
)
def test_many_batch_entries_and_heads(device, path, shape):
    """Each head's values are one number, 1 or more, so that a head that is left out or mixed up shows."""
    numbers = (1 + np.arange(shape[0] * shape[1]) % 7).astype(np.float16).reshape(*shape[:2], 1, 1)
    v = np.ascontiguousarray(np.broadcast_to(numbers, shape))
    there = nbkern.to_device(v)
    with nbkern.options(arch=path):
        report = nbkern.explain(attention, there, there, there)
        out = nbkern.to_host(attention(there, there, there))
    assert (report.device, report.path) == (device, path)
    wrong = np.argwhere((out.view(np.uint16) != v.view(np.uint16)).any((2, 3)))
    assert not len(wrong), f"{len(wrong)} heads are wrong, from (batch, head) {wrong[0]}: {out[*wrong[0], :, 0]}"


@pytest.mark.parametrize("lengths", [(143, 59), pytest.param((1743, 1559), marks=pytest.mark.gpu)], ids=str)
def test_causal_sequences_are_as_separate_calls(device, path, lengths):
    qkv, offsets = random_qkv((), 1, sum(lengths), sum(lengths)), offsets_of(lengths)
    keywords = {"is_causal": True, "causal_align": "top_left"}
    report, out, lse = run_attention(device, path, *qkv, offsets=(offsets, offsets), **keywords)
    for rows in map(slice, offsets, offsets[1:]):
        assert_attention(out[:, rows], lse[:, rows], *(x[:, rows] for x in qkv), context=report, **keywords)


@pytest.mark.parametrize(
    ("dtype", "mask_dtype", "keywords"),
    [
        (np.float16, None, {"window": (50, 3), "causal_align": "bottom_right", "layout": "bshd", "scale": -0.2}),
        (np.float16, None, {"softcap": 1.5, "is_causal": True, "causal_align": "top_left"}),
        (np.float16, np.float16, {"is_causal": True, "causal_align": "top_left"}),
        (bfloat16, None, {"kv_lengths": [70], "is_causal": True, "causal_align": "bottom_right"}),
    ],
    ids=["window", "softcap", "float mask", "kv_lengths"],
)
def test_each_feature_with_grouped_heads_and_nan_in_unused_keys(device, path, dtype, mask_dtype, keywords):
    qkv = random_qkv(1, 3, 19, 150, 40, dtype, key_heads=1, value_dim=24)
    mask = mask_dtype and random_mask((19, 150), mask_dtype)
    assert poison_unused(*qkv, mask, **keywords)
    check_attention(device, path, *qkv, mask, **keywords)


@pytest.mark.parametrize(
    ("dtype", "dims", "mask_dtype", "is_varlen", "has_lengths", "softcap"),
    [
        (np.float16, (1, 64), None, False, False, None),
        (np.float16, (1, 64), bool, False, False, None),
        (np.float16, (1, 64), None, True, False, None),
        full(np.float16, (1, 64), np.float16, False, False, None),
        full(bfloat16, (1, 64), None, False, True, None),
        full(bfloat16, (65, 128), bfloat16, False, True, None),
        full(np.float16, (65, 128), None, True, True, None),
        full(np.float16, (129, 256), bool, False, False, 5.0),
        full(bfloat16, (129, 256), np.float32, False, False, None),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_random_calls(device, path, dtype, dims, mask_dtype, is_varlen, has_lengths, softcap):
    count, longest = (12, 500) if device == "gpu" else {"sm90": (6, 300), "sm80": (3, 200), "portable": (2, 80)}[path]
    for seed in range(count):
        rng = np.random.default_rng([seed, dims[1], mask_dtype is None, is_varlen, has_lengths])
        arrays, keywords = random_call(rng, dtype, dims, mask_dtype, is_varlen, has_lengths, softcap, longest)
        check_attention(device, path, *arrays, **keywords)


@pytest.mark.parametrize("keys", [40, full(1100)], ids=["whole", "split"])
@pytest.mark.parametrize("dtype", [bfloat16, full(np.float32), full(np.float64)], ids=lambda it: it.__name__)
def test_values_from_the_tiniest_to_the_largest(device, path, dtype, keys):
    """Each column has its own size. Powers of two commute with attention, so the reference need not meet them."""
    (q, k, v), limits = random_qkv(1, 1, 2, keys, 8, dtype), ml_dtypes.finfo(dtype)
    sizes = np.ldexp(1.0, [limits.maxexp - 1] * 3 + [limits.maxexp - 5, limits.maxexp // 2, 0, limits.minexp + 8, 0])
    v[..., 0], v[..., 1] = float(limits.max) / sizes[0], -float(limits.max) / sizes[0]
    v[..., 2:] = np.clip(v[..., 2:] + 1, 0.25, 1.75)
    report, out, lse = run_attention(
        device, path if dtype == bfloat16 else "portable", q, k, (v * sizes).astype(dtype), arch=path
    )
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
