"""Heads beyond 256 on Hopper, whose values may be the keys' first columns, as in MLA."""

import ml_dtypes
import numpy as np
import pytest
from support.attention import assert_attention, check_attention, random_mask, random_qkv
from support.caches import in_pages
from support.checking import bfloat16
from support.marks import full

import nbkern

DECODING = {"is_causal": True, "causal_align": "bottom_right"}


def attend_to_latents(q, cache, value_dim, place=nbkern.to_device, **keywords):
    cache = place(cache)
    arguments = q, cache, cache[..., :value_dim]
    report = nbkern.explain(nbkern.attention, *arguments, return_lse=True, **keywords)
    assert report.path == "sm90"
    return report, *map(nbkern.to_host, nbkern.attention(*arguments, return_lse=True, **keywords))


@pytest.mark.parametrize("place", [nbkern.to_device, full(np.asarray)])
def test_mla_decoding(device, place):
    q, k, _ = random_qkv(2, 16, 2, 150, 576, bfloat16, key_heads=1)
    k[1, :, 41:] = np.nan
    keywords = {"kv_lengths": [150, 41], **DECODING}
    report, out, lse = attend_to_latents(q, k, 512, place, **keywords)
    assert_attention(out, lse, q, k, k[..., :512], **keywords)
    assert "The values are loaded with the keys." in report.reasons


@pytest.mark.full
@pytest.mark.parametrize("dtype", [bfloat16, ml_dtypes.float8_e4m3fn])
def test_paged_and_balanced_mla(device, dtype):
    q, k, _ = random_qkv(2, 128, 1, 1030, 576, bfloat16, key_heads=1)
    k, lengths = k.astype(dtype), [1030, 70]
    pool, _, table = in_pages(np.random.default_rng(0), k, k, lengths, 64)
    report, out, lse = attend_to_latents(q, pool, 512, page_table=table, kv_lengths=lengths)
    assert_attention(out, lse, q, k, k[..., :512], kv_lengths=lengths)
    assert len(report.launches) == 3


@pytest.mark.full
def test_values_that_only_start_where_the_keys_do(device):
    q, k, _ = random_qkv(1, 1, 3, 80, 320)
    cache = nbkern.to_device(k)
    out = nbkern.attention(q, cache[:, :, :40], cache[:, :, ::2, :256])
    assert_attention(nbkern.to_host(out), None, q, k[:, :, :40], k[:, :, ::2, :256])


@pytest.mark.full
@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (512, 512), (264, 8), (40, 300)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_values_of_their_own(device, dim, value_dim, has_mask):
    q, k, v = random_qkv(1, 2, 70, 100, dim, key_heads=1, value_dim=value_dim)
    check_attention(device, "sm90", q, k, v, random_mask((70, 100)) if has_mask else None, **DECODING)


@pytest.mark.full
def test_both_warpgroups_repair_their_columns(device):
    q, k, v = random_qkv(1, 1, 3, 40, 512, bfloat16)
    check_attention(device, "sm90", (q / 8).astype(bfloat16), k, (np.abs(v.astype(np.float32)) * 5e37).astype(bfloat16))
