"""Causality, windows, lengths, masks and softcap; and what they exclude never reaches the result."""

import ml_dtypes
import numpy as np
import pytest
from support.attention import (
    assert_attention,
    check_attention,
    on_every_path_if_full,
    poison_unused,
    random_mask,
    random_qkv,
    repacks,
    run_attention,
)
from support.checking import bfloat16
from support.marks import full

import nbkern

pytestmark = on_every_path_if_full
both_alignments = pytest.mark.parametrize("causal_align", ["top_left", "bottom_right"])
mask_dtypes = pytest.mark.parametrize("mask_dtype", [bool, np.float16, full(np.float32)])


@pytest.mark.parametrize("length", [70, 260, full(700)])
def test_causal(device, path, length):
    check_attention(device, path, *random_qkv(2, 2, length, length), is_causal=True)


@both_alignments
@pytest.mark.parametrize(("queries", "keys"), [(40, 200), (200, 40), (1, 130), full(600, 300), full(257, 640)])
def test_causal_with_unequal_lengths(device, path, causal_align, queries, keys):
    check_attention(device, path, *random_qkv(2, 2, queries, keys), is_causal=True, causal_align=causal_align)


@both_alignments
@pytest.mark.parametrize("window", [(0, 0), (17, 5), (130, None), (None, 3), full((128, 127)), full((2**70, 2**31))])
def test_windows(device, path, causal_align, window):
    check_attention(device, path, *random_qkv(2, 2, 135, 270, 16), window=window, causal_align=causal_align)


@both_alignments
def test_a_causal_window_with_more_queries_than_keys(device, path, causal_align):
    qkv = random_qkv(2, 2, 280, 100, 16)
    check_attention(device, path, *qkv, window=[20, 9], is_causal=True, causal_align=causal_align)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"is_causal": True, "causal_align": "bottom_right"},
        {"is_causal": True, "causal_align": "top_left"},
        {"window": (40, 2), "causal_align": "bottom_right"},
    ],
    ids=str,
)
def test_kv_lengths(device, path, dtype, keywords):
    qkv = random_qkv(5, 2, 12, 200, dtype=bfloat16, key_heads=1)
    check_attention(device, path, *qkv, kv_lengths=np.array([200, 0, 5, 128, 131], dtype), **keywords)


@pytest.mark.parametrize("kv_lengths", [[[3, 40, 17], [0, 9, 33]], [[7], [31]], 11], ids=str)
def test_kv_lengths_over_several_batch_axes(device, path, kv_lengths):
    check_attention(device, path, *random_qkv((2, 3), 1, 4, 40, dtype=bfloat16), kv_lengths=kv_lengths)


@pytest.mark.parametrize(
    "kv_lengths", [np.int32([-1, 151, 2**31 - 1, -(2**31), 70]), [2**32 + 5, -(2**40), 2**62, -1, 70]]
)
def test_bad_lengths_on_the_device_are_clamped(device, path, kv_lengths):
    qkv = random_qkv(5, 1, 9, 150, dtype=bfloat16)
    keywords = {"is_causal": True, "causal_align": "bottom_right"}
    _, out, lse = run_attention(device, path, *qkv, kv_lengths=kv_lengths, **keywords)
    assert_attention(out, lse, *qkv, kv_lengths=np.clip(kv_lengths, 0, 150), **keywords)


@mask_dtypes
@pytest.mark.parametrize(
    "shape", [(2, 4, 37, 144), (2, 1, 1, 144), (37, 144), (4, 1, 144), (2, 1, 37, 1), (144,), ()], ids=str
)
def test_masks_broadcast(device, path, mask_dtype, shape):
    qkv = random_qkv(2, 4, 37, 144, 16, key_heads=2)
    report, *_ = check_attention(device, path, *qkv, random_mask(shape, mask_dtype))
    assert sum(report.scratch) < 2 * 4 * 37 * 144 and (shape[-1:] != (144,) or not repacks(report)), report


@mask_dtypes
@pytest.mark.parametrize("layout", ["contiguous", *map(full, ("transposed", "reversed", "misaligned", "byte_swapped"))])
def test_masks_in_any_layout(device, path, mask_dtype, layout):
    mask, layouts = random_mask((2, 1, 70, 139), mask_dtype), (*["padded"] * 4, layout)
    check_attention(device, path, *random_qkv(2, 2, 70, 139, 16), mask, layouts=layouts, layout="bshd")


@mask_dtypes
def test_whole_blocks_and_rows_masked(device, path, mask_dtype):
    mask = random_mask((4, 1, 24, 400), mask_dtype)
    excluded, included = (False, True) if mask_dtype is bool else (-np.inf, 0)
    mask[0, ..., :256] = mask[1, ..., 100:390] = mask[2] = mask[:, :, 5] = excluded
    mask[3, :, 6:, :300] = included
    _, out, lse = check_attention(device, path, *random_qkv(4, 1, 24, 400, 16), mask)
    assert not out[2].any() and not out[:, :, 5].any() and (lse[2] == -np.inf).all()


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [(np.float16, np.float16), full(np.float16, np.float32), full(bfloat16, bfloat16)]
)
def test_the_least_finite_mask_excludes_nothing(device, path, dtype, mask_dtype):
    """A row that has nothing else still averages its values, as in PyTorch."""
    mask = np.zeros((8, 160), mask_dtype)
    mask[:4, :140] = mask[4:] = ml_dtypes.finfo(mask_dtype).min
    mask[7, 3:] = -np.inf
    _, out, lse = check_attention(device, path, *random_qkv(2, 2, 8, 160, dtype=dtype), mask)
    assert np.isfinite(lse).all() and out.astype(np.float32).any(-1).all()


@pytest.mark.full
def test_the_greatest_finite_mask_picks_its_key(device, path):
    q, k, v = random_qkv(2, 2, 8, 160)
    mask = np.full((8, 160), np.finfo(np.float32).min)
    mask[:, 150] = np.finfo(np.float32).max
    _, out, _ = check_attention(device, path, q, k, v, mask)
    np.testing.assert_array_equal(out, np.broadcast_to(v[:, :, 150:151], out.shape))


@pytest.mark.parametrize(("softcap", "scale"), [(2.0, None), (30.0, 1.0), (0.5, -0.3), (1e4, None)])
def test_softcap(device, path, softcap, scale):
    check_attention(device, path, *random_qkv(2, 2, 40, 140), softcap=softcap, scale=scale)


def test_softcap_does_not_bring_back_what_is_excluded(device, path):
    check_attention(device, path, *random_qkv(2, 2, 70, 70), softcap=1.0, is_causal=True)


@pytest.mark.full
@pytest.mark.parametrize("mask_dtype", [bool, np.float32])
def test_everything_at_once(device, path, mask_dtype):
    qkv, mask = random_qkv(3, 6, 150, 400, 96, key_heads=2), random_mask((3, 6, 150, 400), mask_dtype)
    keywords = {"kv_lengths": [400, 77, 290], "is_causal": True, "causal_align": "bottom_right", "window": (200, None)}
    assert poison_unused(*qkv, mask, **keywords)
    check_attention(device, path, *qkv, mask, softcap=3.0, scale=0.2, layout="bshd", **keywords)


@pytest.mark.parametrize("scale", [0.0, -0.0, -0.2, 1, 1e-30])
@pytest.mark.parametrize("mask_dtype", [None, bool, np.float16])
def test_any_scale(device, path, scale, mask_dtype):
    """Scaling after the exclusions would turn their -inf into NaN or +inf."""
    mask = mask_dtype and random_mask((20, 144), mask_dtype)
    keywords = {"is_causal": True, "causal_align": "bottom_right", "scale": scale}
    check_attention(device, path, *random_qkv(2, 2, 20, 144, 16), mask, **keywords)


@pytest.mark.parametrize("scale", [1.0, -1.0, 2.0**40, 1.4 * 2.0**101])
def test_huge_scores(device, path, scale):
    """The last scale takes the greatest score so near float32's limit that it overflows when times log2(e)."""
    q, k, v = random_qkv(2, 2, 6, 140, 16)
    q[...], k[...] = 0, 0
    q[..., 0], k[..., 0] = 2.0**13 * np.array([1, -1] * 3), 64 * np.random.default_rng(0).permutation(np.arange(1, 141))
    check_attention(device, path, q, k, v, scale=scale)


def test_values_near_the_limit_of_their_type(device, path):
    q, k, v = random_qkv(2, 2, 6, 300, 16)
    check_attention(device, path, q / 8, k, np.where(v > -1, 60000, -60000).astype(v.dtype))


@pytest.mark.full
def test_the_largest_values_whose_sum_is_promised_to_fit_float32(device, path):
    q, k, v = random_qkv(2, 2, 6, 300, dtype=bfloat16)
    check_attention(device, path, q, k, np.full_like(v, 2.0**125 / 300))


@pytest.mark.parametrize("bias", [-1e9, np.finfo(np.float32).min])
def test_parts_of_the_keys_keep_their_shares_under_a_huge_bias(device, path, bias):
    q, k, v = random_qkv(1, 1, 1, 2049)
    q[...], v[...], v[..., -1, :] = 0, 0, 2048
    with nbkern.options(arch=path):
        mask = np.full((1, 2049), bias, np.float32)
        report = nbkern.explain(nbkern.attention, q, k, v, mask)
        assert (report.path, report.config.key_parts > 1) == (path, True)
        np.testing.assert_allclose(nbkern.attention(q, k, v, mask), 2048 / 2049, atol=1e-3)


def test_rows_beyond_a_sequence_change_none_of_its_bits(device, path):
    q, k, v = (x.swapaxes(0, 1) for x in random_qkv((), 1, 16, 640))
    offsets = [0, 4, 16], [0, 600, 640]
    with nbkern.options(arch=path, sms=1):
        first = nbkern.attention_varlen(q, k, v, *offsets)[:4]
        for factor in (0, 50, np.nan):
            changed = np.concatenate([q[:4], q[4:] * np.float16(factor)])
            np.testing.assert_array_equal(nbkern.attention_varlen(changed, k, v, *offsets)[:4], first)


def test_a_late_dominant_weight_is_not_rounded(device, path):
    q, k, v = random_qkv(2, 2, 6, 300, dtype=bfloat16)
    q[...], k[...], v[...] = 0, -100, 2 - 2**-6
    q[..., 0], k[..., 0, 0], k[..., -1, 0] = 1, 0, 1
    with nbkern.options(arch=path, sms=1):  # one SM, so that the keys are not split
        # The last key weighs 64.24 times the first, which bfloat16 would round to 64.
        np.testing.assert_array_equal(nbkern.attention(q, k, v, scale=np.log(64.24)), v[..., :6, :])


@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True, "causal_align": "top_left"},
        {"window": (30, 0), "causal_align": "bottom_right"},
        {"window": (None, 101), "causal_align": "top_left"},
    ],
    ids=str,
)
def test_nan_outside_the_band(device, path, keywords):
    qkv = random_qkv(2, 2, 45, 300, 16)
    assert poison_unused(*qkv, **keywords)
    check_attention(device, path, *qkv, **keywords)


@pytest.mark.parametrize("keywords", [{}, {"window": (20, 0), "causal_align": "bottom_right"}], ids=str)
def test_nan_beyond_kv_lengths(device, path, keywords):
    qkv, keywords = random_qkv(4, 2, 9, 200, dtype=bfloat16), {"kv_lengths": [1, 0, 130, 199], **keywords}
    assert poison_unused(*qkv, **keywords)
    check_attention(device, path, *qkv, **keywords)


@mask_dtypes
@pytest.mark.parametrize("rows", [1, 140])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_in_masked_keys(device, path, mask_dtype, rows, poison):
    (q, k, v), mask = random_qkv(2, 2, 140, 160, 16), random_mask((2, 1, rows, 160), mask_dtype)
    mask[0, ..., 3::7] = mask[1, ..., 100:] = False if mask_dtype is bool else -np.inf
    assert poison_unused(q, k, v, mask)
    check_attention(device, path, q, *(np.where(np.isnan(x), x.dtype.type(poison), x) for x in (k, v)), mask)


@mask_dtypes
def test_nan_in_keys_that_only_mask_and_causality_together_exclude(device, path, mask_dtype):
    qkv, mask = random_qkv(2, 2, 144, 144, 16), random_mask((144, 144), mask_dtype)
    for key in (5, 70, 127, 140):
        mask[key:, key] = False if mask_dtype is bool else -np.inf
    assert poison_unused(*qkv, mask, is_causal=True) >= 4 * 4
    check_attention(device, path, *qkv, mask, is_causal=True)


@mask_dtypes
@pytest.mark.parametrize(("keys", "by_vectors"), [(272, True), (275, False)])
def test_each_key_is_found_by_the_one_query_that_uses_it(device, path, mask_dtype, keys, by_vectors):
    rng, qkv = np.random.default_rng(0), random_qkv(2, 1, 150, keys, 16)
    keep = np.zeros((2, 1, 150, keys), bool)
    keep[:, :, rng.integers(0, 150, keys), np.arange(keys)] = rng.random((2, 1, keys)) < 0.8
    mask = keep if mask_dtype is bool else np.where(keep, 0.0, -np.inf).astype(mask_dtype)
    keywords = {"window": (101, 37), "causal_align": "bottom_right", "kv_lengths": [keys, 203]}
    assert poison_unused(*qkv, mask, **keywords) > keys // 4
    report, *_ = check_attention(device, path, *qkv, mask, **keywords)
    assert ("ld.global.v4" in report.launches[0].ptx) == by_vectors


def test_a_nan_that_is_used_shows_and_stays_in_its_head(device, path):
    q, k, v = random_qkv(2, 2, 20, 140, 16)
    clean = k.copy(), v.copy()
    k[0, 0, 133, 2] = v[0, 1, 7, 3] = np.nan
    _, out, lse = run_attention(device, path, q, k, v)
    assert np.isnan(out[0, 0]).all() and np.isnan(out[0, 1, :, 3]).all()
    assert_attention(out[1], lse[1], q[1], *(x[1] for x in clean))


@pytest.mark.full
@pytest.mark.parametrize("mask_dtype", [None, bool])
@pytest.mark.parametrize("kv_lengths", [[4200, 0], [70, 3001]], ids=str)
def test_split_keys_with_empty_parts(device, path, mask_dtype, kv_lengths):
    qkv = random_qkv(2, 4, 2, 4200, 128, bfloat16, key_heads=1)
    mask = mask_dtype and random_mask((2, 4, 2, 4200)) & (np.arange(4200) > 2500)
    assert poison_unused(*qkv, mask, kv_lengths=kv_lengths)
    with nbkern.options(sms=16):
        report, *_ = check_attention(device, path, *qkv, mask, kv_lengths=kv_lengths)
    assert report.config.key_parts > 1, report
