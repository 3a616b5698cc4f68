"""Sequences of different lengths, one after another."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.attention import (
    assert_attention,
    check_attention,
    offsets_of,
    on_every_path_if_full,
    poison_unused,
    random_qkv,
    run_attention,
)
from support.checking import bfloat16
from support.marks import full

import nbkern
from nbkern import attention_varlen

QUERIES, KEYS = (5, 0, 131, 0, 40, 1, 9), (70, 3, 140, 0, 17, 129, 0)
BANDS = [
    {},
    {"is_causal": True, "causal_align": "top_left"},
    {"is_causal": True, "causal_align": "bottom_right"},
    {"window": (12, 3), "causal_align": "bottom_right"},
]


def sequences(queries=QUERIES, keys=KEYS, heads=2, dim=32, dtype=np.float16, *, spare=0, index=np.int32, **keywords):
    qkv = random_qkv((), heads, sum(queries) + spare, sum(keys) + spare, dim, dtype, **keywords)
    return qkv, (offsets_of(queries, index), offsets_of(keys, index))


@on_every_path_if_full
@pytest.mark.parametrize("keywords", BANDS, ids=str)
def test_sequences_see_only_their_own_keys(device, path, keywords):
    qkv, offsets = sequences()
    check_attention(device, path, *qkv, offsets=offsets, **keywords)


@on_every_path_if_full
def test_grouped_heads_and_wide_offsets(device, path):
    qkv, offsets = sequences(heads=6, key_heads=2, value_dim=24, index=np.int64)
    check_attention(device, path, *qkv, offsets=(offsets[0], offsets[1].astype(np.int32)), **BANDS[2])


@on_every_path_if_full
@pytest.mark.parametrize("count", [40, full(700)])
def test_many_short_sequences(device, path, count):
    qkv, offsets = sequences(*np.random.default_rng(0).integers(0, 4, (2, count)), heads=1)
    check_attention(device, path, *qkv, offsets=offsets, return_lse=False)


@pytest.mark.full
@on_every_path_if_full
@pytest.mark.parametrize("dim", [128, 256])
def test_wide_heads_with_kv_lengths_and_softcap(device, path, dim):
    qkv, offsets = sequences(heads=4, dim=dim, dtype=bfloat16, key_heads=2)
    keywords = {"offsets": offsets, "kv_lengths": [33, 3, 129, 0, 0, 128, 0], **BANDS[2]}
    assert poison_unused(*qkv, **keywords)
    check_attention(device, path, *qkv, softcap=4.0, **keywords)


def test_kv_lengths_count_from_each_sequence_s_first_key(device):
    qkv, offsets = sequences()
    keywords = {"offsets": offsets, "kv_lengths": [33, 3, 129, 0, 0, 128, 0], **BANDS[2]}
    assert poison_unused(*qkv, **keywords)
    check_attention(device, "sm90", *qkv, **keywords)


@pytest.mark.full
@pytest.mark.parametrize(("path", "dtype"), [("sm80", np.float32), ("portable", np.float32), ("portable", np.float64)])
def test_wide_types(device, path, dtype):
    qkv, offsets = sequences(dtype=dtype)
    check_attention(device, path, *qkv, offsets=offsets, **BANDS[3])


@on_every_path_if_full
def test_nan_in_a_neighbouring_sequence(device, path):
    (q, k, v), offsets = sequences((20, 30, 20), (21, 50, 140))
    clean = q.copy(), k.copy(), v.copy()
    q[:, 20:50] = k[:, 21:71] = v[:, 21:71] = np.nan
    _, out, lse = run_attention(device, path, q, k, v, offsets=offsets)
    assert np.isnan(out[:, 20:50]).all()
    for queries, keys in ((slice(20), slice(21)), (slice(50, None), slice(71, None))):
        assert_attention(out[:, queries], lse[:, queries], clean[0][:, queries], *(x[:, keys] for x in clean[1:]))


@on_every_path_if_full
@pytest.mark.parametrize(("queries", "keys"), [((7, 30), (9, 20)), ((0, 0), (0, 4)), ((), ())], ids=str)
def test_queries_after_the_last_sequence_give_zeros(device, path, queries, keys):
    qkv, offsets = sequences(queries, keys, spare=150)
    qkv[0][:, sum(queries) :] = 100
    assert poison_unused(*qkv, offsets=offsets)
    check_attention(device, path, *qkv, offsets=offsets)


@on_every_path_if_full
def test_no_keys_at_all(device, path):
    qkv, offsets = sequences((3, 4), (0, 0))
    check_attention(device, path, *qkv, offsets=offsets)


@on_every_path_if_full
@pytest.mark.parametrize(
    "bad",
    [[0, 90, 20, 100], [-50, 10, 20, 30], [0, 50, 101, 5000], [100, 60, 30, 0], [0, 2**31 - 1, -(2**31), 2**31 - 1]],
    ids=str,
)
@pytest.mark.parametrize("side", [0, 1])
def test_bad_offsets_on_the_device_touch_nothing_outside(device, path, bad, side):
    """The guard bands catch a write. They hold NaN, so a read shows in a row that was written."""
    qkv, offsets = sequences((30, 30, 40), (30, 30, 40))
    offsets = [np.int32(bad) if at == side else good for at, good in enumerate(offsets)]
    _, out, _ = run_attention(device, path, *qkv, offsets=offsets, **BANDS[2])
    is_written = out.view(np.uint16) != 0xFFFF
    assert np.isfinite(out[is_written]).all()


def test_host_offsets_and_hints_change_nothing(device):
    qkv, offsets = sequences()
    _, expected, _ = check_attention(device, "sm90", *qkv, offsets=offsets, layouts=("contiguous",) * 4)
    by_token = [np.ascontiguousarray(x.swapaxes(0, 1)) for x in qkv]
    for hint in (None, 1, np.int64(10**6)):
        got = attention_varlen(*by_token, *offsets, max_seqlen_q=hint, max_seqlen_k=hint)
        np.testing.assert_array_equal(got.swapaxes(0, 1), expected)


def test_equal_offsets_need_no_alignment(device):
    qkv, (offsets, _) = sequences((5, 30), (5, 30))
    by_token, there = [x.swapaxes(0, 1) for x in qkv], Guarded.holding(offsets).array
    for pair in ((there, there), (there, there[:]), (offsets, offsets.copy())):
        got = nbkern.to_host(attention_varlen(*by_token, *pair, is_causal=True))
        assert_attention(got.swapaxes(0, 1), None, *qkv, offsets=(offsets, offsets), is_causal=True)


def test_bad_offsets_on_the_device_leave_no_stale_memory_in_new_results(device):
    """Only the first call's arrays hold NaN, and the second's results take their memory."""

    def both_passes(value, offsets):
        x, offsets = nbkern.to_device(np.full((100, 2, 64), value, np.float16)), nbkern.to_device(np.int32(offsets))
        saved = attention_varlen(x, x, x, offsets, offsets, return_lse=True)
        gradients = nbkern.attention_varlen_backward(x, x, x, x, *saved, offsets, offsets)
        return [nbkern.to_host(it) for it in (*saved, *gradients)]

    assert all(np.isnan(it).all() for it in both_passes(np.nan, [0, 30, 60, 100]))
    out, *others = both_passes(1, [70, 80, 90, 100])
    assert not out[:70].any() and (out[70:] == 1).all()
    assert not any(np.isnan(it).any() for it in others)
    for falling in ([0, 90, 10, 100], [0, 100, 0, 50], [-5, 200, 40, 7]):
        both_passes(np.nan, [0, 30, 60, 100])
        assert not any(np.isnan(it).any() for it in both_passes(1, falling)[:2]), falling


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "last"), [(100, 100, 19, "repack the result"), full(10, 3000, 64, "merge the parts")]
)
def test_bad_offsets_bring_no_stale_scratch_into_new_results(device, queries, keys, dim, last):
    q, k = (nbkern.to_device(np.ones(shape, np.float16)) for shape in ((queries, 2, dim), (keys, 1, dim)))
    offsets = [nbkern.to_device(np.int32([7, 8, 10]) * it // 10) for it in (queries, keys)]
    with nbkern.options(sms=16):
        assert nbkern.explain(attention_varlen, q, k, k, *offsets).launches[-1].purpose == last
        saved = attention_varlen(q, k, k, *offsets, return_lse=True)
        gradients = nbkern.attention_varlen_backward(q, q, k, k, *saved, *offsets)
    out, lse, *gradients = map(nbkern.to_host, (*saved, *gradients))
    assert (out[7 * queries // 10 :] == 1).all() and not np.isnan(lse).any()
    assert not any(it[: 7 * len(it) // 10].any() for it in (out, *gradients))


def test_falling_offsets_bring_no_stale_row_stats_into_the_gradients(device):
    """The keys' tiles visit queries that the search for a tile's sequence never finds."""
    x, lse = nbkern.to_device(np.full((500, 1, 64), 0.25, np.float16)), np.full((1, 500), 9, np.float32)
    offsets = [nbkern.to_device(np.int32(it)) for it in ([0, 241, 386, 493, 0, 500], [0, 111, 129, 216, 236, 287])]
    gradients = nbkern.attention_varlen_backward(x, x, x, x, x, lse, *offsets)
    assert all(np.isfinite(nbkern.to_host(it)).all() for it in gradients)


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "last"), [(100, 100, 19, "repack the result"), (10, 3000, 64, "merge the parts")]
)
def test_bad_offsets_bring_no_stale_scratch_into_out(device, queries, keys, dim, last):
    def attend(value, starts):
        q, k = (nbkern.to_device(np.full(shape, value, np.float16)) for shape in ((queries, 2, dim), (keys, 1, dim)))
        offsets = [nbkern.to_device(np.int32(starts) * it // 10) for it in (queries, keys)]
        out = nbkern.to_device(np.zeros(q.shape, np.float16))
        assert nbkern.explain(attention_varlen, q, k, k, *offsets, out=out).launches[-1].purpose == last
        return nbkern.to_host(attention_varlen(q, k, k, *offsets, out=out))

    with nbkern.options(sms=16):
        assert (attend(2, [0, 5, 10]) == 2).all()  # which its scratch then holds
        out = attend(1, [7, 8, 10])
        attend(2, [0, 5, 10])
        assert np.isin(attend(1, [0, 9, 2]), (0, 1)).all()
    assert (out[: 7 * queries // 10] == 0).all() and (out[7 * queries // 10 :] == 1).all()


def test_split_keys_take_no_launch_to_check_the_offsets(device):
    q, k = (nbkern.empty(shape, np.float16) for shape in ((10, 2, 64), (3000, 1, 64)))
    offsets = [nbkern.to_device(np.int32([0, 5, 10]) * it) for it in (1, 300)]
    with nbkern.options(sms=16):
        launches = nbkern.explain(attention_varlen, q, k, k, *offsets, return_lse=True).launches
    assert [it.purpose for it in launches] == ["attend", "merge the parts"]


@pytest.mark.parametrize("memory_limit", [None, 2**30])  # with one, host arrays are staged
def test_bad_offsets_bring_no_stale_memory_into_an_out_on_the_host(device, memory_limit):
    def attend(value, offsets):
        x, out = np.full((100, 2, 64), value, np.float16), np.full((100, 2, 64), 3, np.float16)
        return attention_varlen(x, x, x, offsets, offsets, out=out)

    with nbkern.options(memory_limit=memory_limit):
        assert (attend(2, [0, 30, 100]) == 2).all()
        out = attend(1, nbkern.to_device(np.int32([70, 80, 100])))
    assert (out[:70] == 3).all() and (out[70:] == 1).all()
