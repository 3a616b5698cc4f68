"""Paged and FP8 caches, sinks, and work that the device balances."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import Guarded, uninitialised
from support.attention import (
    assert_attention,
    check_attention,
    offsets_of,
    on_every_path,
    on_every_path_if_full,
    random_call,
    random_mask,
    random_qkv,
)
from support.caches import check_cached, in_pages
from support.checking import bfloat16
from support.marks import full

import nbkern

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
DECODING = {"is_causal": True, "causal_align": "bottom_right"}
WEIGH = "weigh the sequences"


@pytest.fixture(autouse=True)
def small_caches_are_balanced(monkeypatch):
    monkeypatch.setattr("nbkern.ops.attention.balance._FEWEST_BYTES", 0)


def purposes(report):
    return [launch.purpose for launch in report.launches]


@nbkern.score_mod
def tilted(score, batch, head, i, j):
    return score + 0.01 * (head + batch) * (j - i)


@on_every_path
def test_pages(device, path):
    q, k, v = random_qkv(2, 4, 3, 70 if path == "portable" else 200, key_heads=2)
    check_cached(device, path, q, k, v, page_size=16, kv_lengths=[k.shape[2] - 3, 33], **DECODING)


@pytest.mark.full
@pytest.mark.parametrize(("queries", "dim"), [(3, 24), (70, 128)])
def test_pages_of_float32(device, queries, dim):
    q, k, v = random_qkv(2, 4, queries, 200, dim, np.float32, key_heads=2)
    check_cached(device, "sm80", q, k, v, arch="auto", page_size=16, kv_lengths=[197, 83], **DECODING)


@pytest.mark.parametrize("page_size", [8, 24, 64, 128, 200, 512])
def test_page_sizes_for_tma(device, page_size):
    q, k, v = random_qkv(2, 4, 3, 450, key_heads=2)
    check_cached(device, "sm90", q, k, v, page_size=page_size, kv_lengths=[450, 130], layout="bshd", **DECODING)


@pytest.mark.parametrize("page_size", [1, 7])
def test_threads_copy_other_pages(device, page_size):
    q, k, v = random_qkv(2, 4, 3, 200, key_heads=2)
    check_cached(device, "sm80", q, k, v, arch="sm90", page_size=page_size, kv_lengths=[197, 33], **DECODING)


@on_every_path
@pytest.mark.parametrize("page_size", [8, full(1), full(48)])
def test_a_page_out_of_range_gives_no_keys(device, path, page_size):
    q, k, v = random_qkv(2, 4, 3, 100 if path == "portable" else 300, key_heads=2)
    arch, path = path, "sm80" if (path, page_size) == ("sm90", 1) else path
    check_cached(
        device, path, q, k, v, arch=arch, page_size=page_size, lost=0.4, kv_lengths=[k.shape[2], 90], **DECODING
    )


@on_every_path_if_full
def test_a_far_page(device, path):
    """Its keys lie beyond 2³¹ bytes."""
    pools = [uninitialised((65537, 1, 16, 64), (2**15 + 2**11, 2048, 128, 2), np.float16) for _ in range(2)]
    for pool in pools:
        pool[0], pool[65536] = 1, 7
    with nbkern.options(arch=path):
        out = nbkern.attention(np.ones((1, 1, 1, 64), np.float16), *pools, page_table=[[65536]], kv_lengths=[1])
    np.testing.assert_array_equal(nbkern.to_host(out), 7)


@on_every_path_if_full
def test_prompts_and_decoding_steps_in_one_call(device, path):
    queries, keys = [1, 70, 0, 1, 9], [130, 70, 5, 1, 100]
    q, k, v = random_qkv((), 4, sum(queries) + 2, sum(keys), key_heads=2)
    check_cached(device, path, q, k, v, page_size=16, offsets=(offsets_of(queries), offsets_of(keys)), **DECODING)


@on_every_path_if_full
def test_pages_with_a_mask_and_a_function(device, path):
    q, k, v = random_qkv(2, 2, 20, 150, key_heads=1)
    keywords = {"score_mod": tilted, "formula": tilted.__wrapped__, "window": (100, 3), "causal_align": "bottom_right"}
    check_cached(device, path, q, k, v, random_mask((2, 1, 20, 150)), page_size=16, kv_lengths=[150, 77], **keywords)


@pytest.mark.parametrize("path", ["sm90", full("sm80"), full("portable")])
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, *map(full, range(6, 30))])
def test_random_paged_calls(device, path, seed):
    rng = np.random.default_rng(seed)
    is_varlen, mask = seed % 3 == 1, bool if seed % 3 == 2 else None
    arrays, keywords = random_call(
        rng, np.float16, (49, 64), mask, is_varlen, True, None, 90 if path == "portable" else 300
    )
    page_size = int(rng.integers(1, 40)) * (8 if path == "sm90" else 1)
    check_cached(device, path, *arrays, page_size=page_size, **keywords)


@on_every_path
def test_an_fp8_cache(device, path):
    q, k, v = random_qkv(2, 4, 9, 70 if path == "portable" else 400, dtype=bfloat16, key_heads=2)
    scales = {"k_scale": np.array([0.5, 1.75], np.float32), "v_scale": 0.3}
    lengths = [k.shape[2] - 3, 33]
    check_cached(device, path, q, k, v, cache_dtype=E4M3, page_size=8, kv_lengths=lengths, **scales, **DECODING)


@pytest.mark.parametrize(
    ("dtype", "dim", "lengths", "page_size"),
    [
        (bfloat16, 128, [1890, 0, 70], 16),
        full(bfloat16, 64, [2500], 5),
        full(np.float16, 80, [300, 1], None),
    ],
    ids=str,
)
def test_a_decoding_step_on_an_fp8_cache(device, dtype, dim, lengths, page_size):
    q, k, v = random_qkv(len(lengths), 6, 2, max(lengths), dim, dtype, key_heads=2)
    keywords = {"cache_dtype": E4M3, "page_size": page_size, "kv_lengths": lengths, "k_scale": 0.7, **DECODING}
    with nbkern.options(sms=20):
        report, *_ = check_cached(device, "sm80", q, k, v, arch="sm90", **keywords)
    assert report.config.rows == 16


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_queries_beyond_float16_beside_fp8(device, size):
    q, k, v = random_qkv(1, 2, 1, 70, 128, bfloat16, key_heads=1)
    q = (q.astype(np.float32) * np.float32([size, size / 1000])[:, None, None]).astype(bfloat16)
    check_cached(device, "sm80", q, k, v, cache_dtype=E4M3, page_size=16, k_scale=1 / size)


@pytest.mark.parametrize("path", ["sm90", full("sm80")])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(bfloat16, E4M3), full(np.float16, E4M3), full(np.float16, E5M2), full(bfloat16, E5M2)]
)
def test_every_fp8_value_is_widened_exactly(device, path, dtype, cache_dtype):
    """Each is the value of a sequence's only key."""
    v = np.arange(256, dtype=np.uint8).view(cache_dtype).reshape(4, 1, 1, 64)
    with nbkern.options(arch=path):
        out = nbkern.attention(np.ones((4, 1, 17, 64), dtype), np.zeros_like(v), v)
    np.testing.assert_array_equal(out[:, :, 16:].astype(np.float32), v.astype(np.float32))


@pytest.mark.full
@on_every_path
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(np.float16, E4M3), (np.float16, E5M2), (bfloat16, E5M2)])
@pytest.mark.parametrize(("queries", "dim", "value_dim"), [(9, 128, 128), (150, 80, 80), (150, 192, 256)])
def test_fp8_without_pages(device, path, dtype, cache_dtype, queries, dim, value_dim):
    if path == "portable":
        queries = min(queries, 5)
    q, k, v = random_qkv(1, 2, queries, 170, dim, dtype, key_heads=1, value_dim=value_dim)
    check_cached(device, path, q, k, v, cache_dtype=cache_dtype, k_scale=0.7, v_scale=np.array([3.0]), **DECODING)


@pytest.mark.full
@pytest.mark.parametrize(("arch", "path"), [("sm90", "sm90"), ("sm80", "portable")])
def test_fp8_heads_that_end_within_a_chunk(device, arch, path):
    check_cached(device, path, *random_qkv(1, 1, 3, 40, 72), arch=arch, cache_dtype=E4M3)


@on_every_path
def test_sinks(device, path):
    """One head's sink outweighs its keys, one has none, and the second sequence has no key."""
    q, k, v = random_qkv(2, 4, 5, 70, key_heads=2)
    sinks = np.array([1.5, 300, -np.inf, -2], bfloat16)
    _, out, lse = check_attention(device, path, q, k, v, sinks=sinks, kv_lengths=[70, 0])
    assert not out[1].any()
    np.testing.assert_array_equal(lse[1], np.broadcast_to(sinks.astype(np.float32)[:, None], (4, 5)))


@on_every_path_if_full
def test_a_sink_joins_only_one_part_of_the_keys(device, path):
    q, k, v = random_qkv(1, 2, 1, 1500, key_heads=1)
    report, *_ = check_attention(device, path, q, k, v, sinks=np.array([6, 8], bfloat16))
    assert report.config.key_parts > 1


@pytest.mark.full
@on_every_path
def test_a_repaired_row_keeps_its_pages_scales_and_sink(device, path):
    """The last key's NaN reaches the first query's sums, through a weight of zero."""
    q, k, v = random_qkv(1, 9, 2, 40, dtype=bfloat16, key_heads=1)
    keywords = {"sinks": np.arange(9, dtype=np.float32), "kv_lengths": [40], **DECODING}
    k, v = (x.astype(E4M3) for x in (k, v))
    spoilt = v.copy()
    spoilt[..., -1, :] = np.nan
    *pools, table = in_pages(np.random.default_rng(0), k, spoilt, [40], 8)
    with nbkern.options(arch=path):
        out = nbkern.attention(q, *pools, page_table=table, k_scale=0.5, v_scale=4.0, **keywords)
    assert np.isnan(out[:, :, 1].astype(np.float32)).all()
    meant = (x[:, :, :39].astype(np.float64) * scale for x, scale in ((k, 0.5), (v, 4)))
    assert_attention(out[:, :, :1], None, q[:, :, :1], *meant, sinks=keywords["sinks"])


on_the_tensor_cores = pytest.mark.parametrize("path", ["sm90", full("sm80")])


@on_the_tensor_cores
@pytest.mark.parametrize("lengths", [[40, 1900, 0, 300, 1], [0] * 5, [1] * 5, [700] * 5], ids=str)
def test_one_long_sequence_among_short_ones(device, path, lengths):
    q, k, v = random_qkv(5, 4, 1, 1900, key_heads=2)
    report, *_ = check_cached(device, path, q, k, v, page_size=16, kv_lengths=lengths, **DECODING)
    assert purposes(report) == [WEIGH, "attend", "merge the tasks that were cut"]


@on_the_tensor_cores
@pytest.mark.parametrize("window", [None, (300, 0)])
def test_balanced_prompts_and_decoding_steps(device, path, window):
    queries, keys = [1, 40, 2, 0, 20, 1, 1], [1500, 40, 300, 7, 1100, 1, 0]
    q, k, v = random_qkv((), 8, sum(queries) + 3, sum(keys), key_heads=2)
    offsets = offsets_of(queries), offsets_of(keys)
    report, *_ = check_cached(device, path, q, k, v, page_size=32, offsets=offsets, window=window, **DECODING)
    assert WEIGH in purposes(report)


# Those of 68 queries and of 1,280 keys, some rows that must get a result, and those that no sequence has.
BAD_OFFSETS = [
    ([20, 21, 60, 68], [0, 9, 80, 1280], np.s_[20:], np.s_[:20]),
    ([0, 60, 3, 68], [-7, 300, 99, 5000], np.s_[60:], np.s_[:0]),
    ([68, 40, 66, 68], [0, 9, 1200, 1280], np.s_[40:], np.s_[:40]),
    ([5, 2**31 - 1, -(2**31), 2**31 - 1], [900, 1280, 0, 1280], np.s_[:], np.s_[:0]),
]


@on_the_tensor_cores
@pytest.mark.parametrize("is_paged", [True, False])
@pytest.mark.parametrize(("has_out", "dim"), [(False, 64), (True, 64), full(False, 51), full(True, 51)])
def test_bad_offsets_of_balanced_work_bring_in_no_stale_memory(device, path, is_paged, has_out, dim):
    """Only the calls with good offsets have values of 2, and the others take their memory. `out` starts as 3."""

    def attend(value, offsets, key_offsets):
        q, k = (np.full(shape, value, np.float16) for shape in ((68, 8, dim), (1280, 2, dim)))
        given = {"q": q, "k": k, "v": k, "cu_seqlens_q": np.int32(offsets), "cu_seqlens_k": np.int32(key_offsets)}
        if is_paged:
            pool, table = k.reshape(40, 32, 2, dim), np.tile(np.arange(40, dtype=np.int32), (3, 1))
            given |= {"k": pool, "v": pool, "page_table": table, "kv_lengths": np.diff(given.pop("cu_seqlens_k"))}
        if has_out:
            given["out"] = np.full_like(q, 3)
        guarded = {name: Guarded.holding(x) for name, x in given.items()}
        arguments = {"cu_seqlens_k": None, "return_lse": not has_out} | {name: x.array for name, x in guarded.items()}
        report = nbkern.explain(nbkern.attention_varlen, **arguments)
        assert report.path == path and {WEIGH, "merge the tasks that were cut"} <= set(purposes(report))
        returned = nbkern.attention_varlen(**arguments)
        assert has_out or (nbkern.to_host(returned[1]) < value**2 * dim**0.5 + np.log(1281)).all()
        return guarded["out"].read() if has_out else nbkern.to_host(returned[0])

    with nbkern.options(arch=path, sms=4):
        for offsets, key_offsets, own, left in BAD_OFFSETS:
            assert (attend(2, [0, 1, 60, 68], [0, 900, 1000, 1280]) == 2).all()
            out = attend(1, offsets, key_offsets)
            assert np.isin(out, (0, 1, 3 * has_out)).all() and (out[own] == 1).all(), offsets
            assert (out[left] == (3 if has_out and dim == 64 else 0)).all(), offsets


@pytest.mark.full
@on_the_tensor_cores
@pytest.mark.parametrize("seed", range(12))
def test_random_balanced_calls(device, path, seed):
    rng = np.random.default_rng(seed)
    count, queries = int(rng.choice([2, 3, 9, 300 if seed == 0 else 20])), int(rng.choice([1, 2, 50]))
    batch = (count, 2) if seed % 4 == 3 else (count,)
    q, k, v = random_qkv(batch, 3, 1 if count > 9 else queries, 1100, dtype=bfloat16, key_heads=1, seed=seed)
    keywords = {"kv_lengths": np.exp(rng.uniform(-1, 7, batch)).astype(np.int64), "sinks": rng.standard_normal(3)}
    keywords |= {"causal_align": "bottom_right", "window": (int(rng.integers(2000)), int(rng.integers(3)))}
    cache = [
        {},
        {"page_size": 16},
        {"cache_dtype": E4M3, "page_size": 8, "lost": 0.2 * (queries < 9 and count < 20)},
        {},
    ][seed % 4]
    mask = random_mask((*batch, 1, q.shape[-2], 1100)) if seed % 4 == 3 else None
    with nbkern.options(sms=int(rng.integers(1, 12)), time_limit=120):
        taken = "sm80" if seed % 4 == 2 and q.shape[-2] < 6 else path
        report, *_ = check_cached(device, taken, q, k, v, mask, arch=path, **cache, **keywords)
    assert WEIGH in purposes(report)


def test_a_graph_replays_as_the_sequences_grow(device):
    q, k, v = random_qkv(3, 4, 1, 1100, key_heads=2)
    *pools, table = in_pages(np.random.default_rng(0), k, v, [1100] * 3, 16)
    *arrays, table, lengths = map(nbkern.to_device, (q, *pools, table, np.ones(3, np.int32)))
    step = nbkern.capture(lambda: nbkern.attention(*arrays, page_table=table, kv_lengths=lengths))
    for counts in ([1, 2, 3], [1100, 17, 400]):
        lengths[:] = np.array(counts, np.int32)
        assert_attention(nbkern.to_host(step()), None, q, k, v, kv_lengths=counts)


def test_no_pages(device):
    q, pool = np.ones((2, 2, 1, 64), np.float16), np.ones((3, 1, 8, 64), np.float16)
    for pages, table in ((pool[:0], np.zeros((2, 4), np.int32)), (pool, np.zeros((2, 0), np.int32))):
        assert not nbkern.attention(q, pages, pages, page_table=table, kv_lengths=[0, 0]).any()


Q, POOL = np.zeros((2, 4, 1, 64), np.float16), np.zeros((5, 2, 8, 64), np.float16)
NARROW, TABLE = {"k": POOL.astype(E4M3), "v": POOL.astype(E4M3)}, [[0, 1], [4, -1]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_lengths": [16, 9]}, ValueError, r"page_table\[1, 1\] is -1, within its sequence's length"),
        ({"page_table": [[0, 5], [4, 3]]}, ValueError, r"page_table\[0, 1\] is 5.* has 5 pages"),
        ({"kv_lengths": [17, 8]}, ValueError, r"kv_lengths\[0\] is 17; .* to 16, .* page_table has pages for"),
        ({"kv_lengths": None}, ValueError, "page_table needs kv_lengths"),
        ({"page_table": [0, 1]}, ValueError, r"page_table has shape \(2,\); .* \(2, most pages\)"),
        ({"page_table": np.zeros((2, 2))}, TypeError, "page_table has dtype float64"),
        ({"k": POOL[0], "v": POOL[0]}, ValueError, r"with a page_table it must be \(pages, key heads, page size"),
        ({"k": POOL[:, :, :0], "v": POOL[:, :, :0]}, ValueError, "pages of one key or more"),
        ({"v": POOL[:4]}, ValueError, "same number of pages"),
        ({"k_scale": 2.0}, ValueError, "k_scale is for a cache of FP8"),
        ({"k": NARROW["k"]}, TypeError, "k and v may share an FP8 type"),
        (NARROW | {"q": Q.astype(np.float32)}, TypeError, "Beside a 16-bit q"),
        (NARROW | {"v_scale": 0}, ValueError, "v_scale is 0; it must be positive"),
        (NARROW | {"v_scale": [1.0, np.nan]}, ValueError, "v_scale holds nan"),
        (NARROW | {"k_scale": np.ones(4)}, ValueError, r"one for each key head, \(2,\)"),
        ({"sinks": np.ones(2)}, ValueError, r"one for each query head, \(4,\)"),
        ({"sinks": np.ones(4, int)}, TypeError, "sinks has dtype int64"),
    ],
)
def test_refusals(device, changes, error, message):
    with pytest.raises(error, match=message):
        nbkern.attention(**{"q": Q, "k": POOL, "v": POOL, "page_table": TABLE, "kv_lengths": [16, 8]} | changes)


@pytest.mark.parametrize(("key_offsets", "table"), [([0, 1, 2], TABLE), (None, None)])
def test_varlen_takes_key_offsets_or_a_table(device, key_offsets, table):
    pool = POOL.swapaxes(1, 2) if table else POOL[:, :, 0]
    with pytest.raises(TypeError, match="cu_seqlens_k must be None if there is a page_table, and only then"):
        nbkern.attention_varlen(Q[:, :, 0], pool, pool, [0, 1, 2], key_offsets, page_table=table, kv_lengths=[1, 1])
