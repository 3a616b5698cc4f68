"""append_kv writes the slots that it should, and no other byte."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.attention import assert_attention, offsets_of
from support.checking import bfloat16, random_array
from support.marks import full

import nbkern

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
HEADS, PAGE = 2, 4


def check_append(news, lengths, *, table=None, slots=12, dtype=bfloat16, cache_dtype=None, dims=(16, 8), **keywords):
    """`news` is the number of new keys, or a list of them for `cu_seqlens`. All is on the device, and so unchecked."""
    rng, lengths, is_varlen = np.random.default_rng(0), np.asarray(lengths), isinstance(news, list)
    memory, is_by_token = keywords.pop("memory", "padded"), is_varlen or keywords.get("layout") == "bshd"
    turned = (lambda x: x.swapaxes(-2, -3)) if is_by_token else (lambda x: x)
    new_shape = (HEADS, sum(news) + 2) if is_varlen else (*lengths.shape, HEADS, news)
    cache_shape = (*lengths.shape, HEADS, slots) if table is None else (7, HEADS, PAGE)
    new = [random_array(rng, (*new_shape, dim), dtype) for dim in dims]
    expected = [random_array(rng, (*cache_shape, dim), np.float32).astype(cache_dtype or dtype) for dim in dims]
    caches, inputs = ([Guarded.holding(turned(x), memory) for x in its] for its in (expected, new))
    further = {"page_table": table, "cu_seqlens": offsets_of(news) if is_varlen else None}
    further = {name: nbkern.to_device(np.asarray(it)) for name, it in further.items() if it is not None}

    arrays = (it.array for it in (*caches, *inputs))
    assert nbkern.append_kv(*arrays, nbkern.to_device(lengths), **further, **keywords) is None

    for cache, x, name in zip(expected, new, ("k_scale", "v_scale"), strict=True):
        if cache_dtype:
            largest = float(ml_dtypes.finfo(cache_dtype).max)
            scale = np.asarray(keywords.get(name, 1), np.float32)[..., None, None]
            x = np.clip(x.astype(np.float32) / scale, -largest, largest).astype(cache_dtype)
        for entry, length in np.ndenumerate(lengths):
            own = x[:, sum(news[: entry[0]]) :][:, : news[entry[0]]] if is_varlen else x[entry]
            for at, key in enumerate(range(length - own.shape[1], length)):
                if table is None and 0 <= key < slots:
                    cache[entry][:, key] = own[:, at]
                elif (
                    table is not None
                    and 0 <= key < PAGE * len(table[0])
                    and 0 <= (page := table[entry[0]][key // PAGE]) < 7
                ):
                    cache[page, :, key % PAGE] = own[:, at]
    for cache, meant in zip(caches, expected, strict=True):
        np.testing.assert_array_equal(turned(cache.read()).astype(np.float64), meant.astype(np.float64))
    for it in inputs:
        it.assert_untouched()


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("table", [None, [[5, 0, 3], [6, 2, -1]]], ids=["dense", "paged"])
def test_the_slots_end_at_the_lengths(device, layout, table):
    check_append(3, [12, 5], table=table, layout=layout)


@pytest.mark.parametrize("table", [None, [[5, 0, 3], [1, -1, -1], [6, 2, -1], [4, -1, -1]]], ids=["dense", "paged"])
def test_sequences_with_their_own_counts(device, table):
    check_append([1, 0, 6, 1], [9, 2, 6, 1], table=table)


def test_bad_values_on_the_device_drop_their_writes(device):
    check_append(3, [13, 1, -5, 2**40, 2**32 + 4])
    check_append(6, [10, 14], table=[[5, 7, 3], [-1, 2, 2**32]])


def test_tokens_before_the_first_sequence_are_dropped(device):
    k_cache, v_cache = caches = nbkern.zeros((2, 2, 6, 1, 8), bfloat16)
    new = np.arange(1, 7).repeat(8).reshape(6, 1, 8).astype(bfloat16)
    nbkern.append_kv(k_cache, v_cache, new, new, [5, 3], cu_seqlens=nbkern.to_device(np.array([2, 3, 5])))
    assert nbkern.to_host(caches)[..., 0, 0].tolist() == [[[0, 0, 0, 0, 3, 0], [0, 4, 5, 0, 0, 0]]] * 2


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(bfloat16, E4M3), full(np.float16, E5M2), full(np.float32, E4M3)])
def test_fp8_saturates(device, dtype, cache_dtype):
    scales = {"k_scale": np.array([1e-5, 0.3]), "v_scale": 3}
    check_append(3, [12, 5], table=[[5, 0, 3], [6, 2, -1]], dtype=dtype, cache_dtype=cache_dtype, **scales)


@pytest.mark.parametrize("memory", [it if it in ("stepped", "byte_swapped") else full(it) for it in LAYOUTS])
def test_any_strides_and_batch_axes(device, memory):
    check_append(2, np.arange(2, 14).reshape(2, 3, 2), dims=(5, 3), dtype=np.float64, slots=13, memory=memory)


def test_new_keys_that_lie_in_the_cache(device):
    values = random_array(np.random.default_rng(0), (2, 1, 1, 300, 16), bfloat16)
    k_cache, v_cache = cache = nbkern.to_device(values)
    nbkern.append_kv(k_cache, v_cache, v_cache[:, :, :290], k_cache[:, :, :290], 295)
    values[:, :, :, 5:295] = values[::-1, :, :, :290].copy()
    np.testing.assert_array_equal(nbkern.to_host(cache), values)


def test_decoding_on_host_arrays(device):
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (1, HEADS, 10, 64), np.float16) for _ in range(3))
    pools, table = [np.full((3, HEADS, 8, 64), np.nan, np.float16) for _ in range(2)], [[2, 0]]
    for start, end in ((0, 9), (9, 10)):
        nbkern.append_kv(*pools, k[:, :, start:end], v[:, :, start:end], [end], page_table=table)
    assert_attention(nbkern.attention(q, *pools, page_table=table, kv_lengths=[10]), None, q, k, v)


NEW, POOL = np.ones((2, HEADS, 3, 8), np.float16), np.zeros((7, HEADS, PAGE, 8), np.float16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_lengths": [2, 8]}, ValueError, r"kv_lengths\[0\] is 2; it must be from 3 to 8"),
        ({"kv_lengths": [4, 9]}, ValueError, r"kv_lengths\[1\] is 9"),
        ({"kv_lengths": [5, 8]}, ValueError, r"page_table\[0, 1\] is 7"),
        ({"page_table": None}, ValueError, r"k_cache has shape \(7, 2, 4, 8\).* must be \(2, 2, 4, 8\)"),
        ({"layout": "bshd"}, ValueError, r"read as \(pages, page size, key heads, dim\)"),
        ({"layout": "sbhd"}, ValueError, "layout is 'sbhd'"),
        ({"v": NEW[:, :, :2]}, ValueError, "alike but for dim"),
        ({"v": NEW[..., :4]}, ValueError, "v_cache has shape"),
        ({"k": NEW.astype(np.float32), "v": NEW.astype(np.float32)}, TypeError, "they must share k's, float32"),
        ({"k_scale": 2.0}, ValueError, "k_scale is for a cache of FP8"),
        ({"cu_seqlens": [0, 1, 2]}, ValueError, r"must be \(total, key heads, dim\)"),
    ],
)
def test_refusals(device, changes, error, message):
    caches = POOL.copy(), POOL.copy()
    with pytest.raises(error, match=message):
        nbkern.append_kv(
            *caches, **{"k": NEW, "v": NEW, "kv_lengths": [4, 8], "page_table": [[0, 7], [2, 3]]} | changes
        )
    assert not np.any(caches)
