"""Inputs that broke other libraries, with their answers written out; and random calls."""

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
        (np.float16, (49, 64), None, False, False, None),
        (np.float16, (49, 64), bool, False, False, None),
        (np.float16, (49, 64), None, True, False, None),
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
