"""Lengths, head sizes, dtypes, groups of heads and layouts, with no mask."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.attention import (
    assert_attention,
    check_attention,
    on_every_path,
    on_every_path_if_full,
    random_mask,
    random_qkv,
    repacks,
)
from support.checking import PATHS, bfloat16, random_array
from support.marks import full

import nbkern
from nbkern import attention


@on_every_path_if_full
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (64, 64), (128, 128), (7, 129), (131, 270), full(520, 777)])
def test_lengths(device, path, queries, keys):
    check_attention(device, path, *random_qkv(2, 2, queries, keys))


@on_every_path_if_full
def test_blocks_take_several_tiles_each(device, path):
    check_attention(device, path, *random_qkv(3, 5, 20, 70), return_lse=False)


@on_every_path_if_full
@pytest.mark.parametrize("dim", [1, 8, 20, 40, *map(full, (65, 80, 96, 128, 136, 192, 255, 256))])
def test_head_sizes(device, path, dim):
    check_attention(device, path, *random_qkv(2, 2, 70, 150, dim))


@pytest.mark.parametrize("dim", [128, 256])
def test_wide_heads_on_hopper(device, dim):
    check_attention(device, "sm90", *random_qkv(2, 2, 140, 140, dim), is_causal=True)


@on_every_path_if_full
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 24), (16, 64), (33, 3), full(192, 128), full(32, 256)])
def test_values_have_their_own_width(device, path, dim, value_dim):
    check_attention(device, path, *random_qkv(2, 2, 40, 140, dim, value_dim=value_dim))


@pytest.mark.parametrize(("dim", "value_dim"), [(584, 64), full(16, 520)])
def test_the_widest_heads_take_the_portable_path(device, dim, value_dim):
    check_attention(device, "portable", *random_qkv(1, 2, 9, 40, dim, value_dim=value_dim), arch="auto")


@pytest.mark.parametrize(("dtype", "dim"), [(np.float64, 37), full(np.float32, 129), full(np.float64, 160)])
def test_wide_types_take_the_portable_path_and_keep_their_precision(device, dtype, dim):
    check_attention(device, "portable", *random_qkv(1, 1, 70, 70, dim, dtype), arch="auto", is_causal=True)


@pytest.mark.full
@on_every_path_if_full
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_bfloat16(device, path, dim):
    check_attention(device, path, *random_qkv(2, 2, 200, 300, dim, bfloat16))


@on_every_path_if_full
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(("heads", "key_heads", "queries"), [(6, 2, 50), (14, 2, 11), (4, 1, 33), full(130, 1, 3)])
def test_grouped_heads(device, path, layout, heads, key_heads, queries):
    qkv = random_qkv(2, heads, queries, 75, key_heads=key_heads)
    check_attention(device, path, *qkv, layout=layout, is_causal=True, causal_align="bottom_right")


@pytest.mark.parametrize("path", ["sm90", "sm80", full("portable")])
@pytest.mark.parametrize("queries", [1, 8])
@pytest.mark.parametrize("keywords", [{}, {"is_causal": True}, {"window": (1100, 2)}], ids=str)
def test_decoding_splits_the_keys(device, path, queries, keywords):
    qkv = random_qkv(1, 3, queries, 2100, key_heads=1)
    report, *_ = check_attention(device, path, *qkv, causal_align="bottom_right", **keywords)
    assert report.config.key_parts > 1 and len(report.launches) == 2, report


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_slices_of_a_packed_qkv_are_read_in_place(device, path, layout):
    packed = random_array(np.random.default_rng(0), (2, 90, 3, 2, 64), np.float16)
    q, k, v = (packed[:, :, part].swapaxes(1, 2) for part in range(3))
    there = Guarded.holding(packed).array if layout == "bshd" else nbkern.to_device(packed.transpose(0, 3, 2, 1, 4))
    slices = [there[:, :, part] for part in range(3)]
    with nbkern.options(arch=path):
        report = nbkern.explain(attention, *slices, layout=layout)
        out = attention(*slices, layout=layout)
    assert (report.path, place_of(out), len(report.launches), report.scratch) == (path, device, 1, ()), report
    got = nbkern.to_host(out)
    assert out.strides == np.empty_like(got, order="C").strides
    assert_attention(got.swapaxes(1, 2) if layout == "bshd" else got, None, q, k, v, context=report)


@on_every_path_if_full
@pytest.mark.parametrize("layout", [it if it in LAYOUTS[:2] or it == "reversed" else full(it) for it in LAYOUTS])
def test_any_layout(device, path, layout):
    check_attention(device, path, *random_qkv(2, 2, 21, 40, 24), layouts=(layout,) * 4)


@on_every_path_if_full
@pytest.mark.parametrize(
    "batches",
    [((), (), ()), ((2, 3), (2, 3), (2, 3)), ((2, 3), (2, 1), (3,)), ((1,), (3,), ()), ((2, 2, 3), (2, 1, 3), (2, 1))],
    ids=str,
)
def test_batch_axes_broadcast(device, path, batches):
    q, k, v = (random_qkv(batch, 2, 5, 19, seed=at)[at] for at, batch in enumerate(batches))
    report, *_ = check_attention(device, path, q, k, v)
    assert not repacks(report), report


def test_a_mask_is_not_expanded_over_many_batch_axes(device):
    report, *_ = check_attention(
        device, "sm90", *random_qkv((3, 2, 2, 3), 1, 5, 32), random_mask((3, 1, 2, 1, 1, 5, 32))
    )
    assert [launch.purpose for launch in report.launches] == ["summarize the mask", "attend"] * 4, report


def test_keys_and_values_with_zero_strides(device):
    q, k, v = random_qkv(2, 2, 9, 30)
    k, v = np.broadcast_to(k[:, :1], k.shape), np.broadcast_to(v[:, :, :1], v.shape)
    assert_attention(*attention(q, k, v, return_lse=True), q, k, v)


def test_plain_matrices_are_one_head(device):
    q, k, v = random_qkv((), 1, 9, 30)
    out, lse = attention(q[0], k[0], v[0], return_lse=True)
    assert_attention(out[None], lse[None], q, k, v)


@on_every_path_if_full
@pytest.mark.parametrize("target", range(3))
def test_out_may_be_an_input(device, path, target):
    qkv = random_qkv(2, 3, 140, 140, 16)
    there = [Guarded.holding(x) for x in qkv]
    with nbkern.options(arch=path):
        attention(*(x.array for x in there), out=there[target].array)
    assert_attention(there[target].read(), None, *qkv)


@on_every_path
def test_no_keys_give_zeros(device, path):
    q, k, v = random_qkv(2, 2, 5, 0)
    out = Guarded(q.shape, q.dtype)
    with nbkern.options(arch=path):
        _, lse = attention(q, k, v, np.ones((5, 0), bool), out=out.array, return_lse=True)
    assert place_of(lse) == device
    assert_attention(out.read(), nbkern.to_host(lse), q, k, v)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 0, 0)])
def test_empty_results(device, sizes):
    qkv = random_qkv(*sizes, value_dim=8)
    out, lse = attention(*qkv, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((*sizes[:3], 8), np.float16, sizes[:3], np.float32)
    assert not nbkern.explain(attention, *qkv).launches


@pytest.mark.parametrize("is_causal", [False, True])
def test_extra_memory_is_linear_in_the_length(device, is_causal):
    def extra(queries, keys):
        q, k = (np.broadcast_to(np.float16(0), (1, 8, n, 64)) for n in (queries, keys))
        mask = np.broadcast_to(True, (1, 8, queries, keys))
        with nbkern.options(sms=132):
            report = nbkern.explain(attention, q, k, k, mask, is_causal=is_causal, causal_align="bottom_right")
        return sum(report.scratch) / (q.nbytes + 2 * k.nbytes)

    # Arrays with no strides cost the test nothing, and are the worst case: each may need a copy.
    assert max(extra(2**17, 2**17), extra(2**15, 2**15), extra(1, 2**17)) <= 1.5
