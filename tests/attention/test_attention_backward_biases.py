"""The gradients of a float mask and of sinks."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.attention import offsets_of, poison_unused, random_mask, random_qkv
from support.attention_backward import assert_gradients, check_backward, on_every_scheme, reference, run_backward
from support.attention_reference import kept
from support.marks import full

import nbkern

SINKS = {"sinks": np.float32([2.5, -1]), "return_grad_sinks": True}
CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}


def grad_lse_of(q):
    return np.random.default_rng(3).standard_normal(q.shape[:-1]).astype(np.promote_types(q.dtype, np.float32))


@pytest.mark.parametrize(
    "shape", [full((2, 2, 40, 140)), (2, 40, 140), full((2, 1, 1, 140)), full((40, 1)), full(())], ids=str
)
def test_a_mask_s_is_summed_where_it_is_broadcast(device, shape):
    """The window and the mask each leave out whole blocks."""
    (q, k, v), mask = random_qkv(2, 2, 40, 140, dtype=bfloat16, key_heads=1), random_mask(shape, bfloat16)
    if shape[-1:] == (140,):
        mask[..., 64:128] = -np.inf
    keywords = {"window": (90, 0), "causal_align": "bottom_right"}
    poison_unused(q, k, v, mask, **keywords)
    _, got = check_backward(device, "sm90", q, k, v, mask, grad_lse=grad_lse_of(q), return_grad_mask=True, **keywords)
    assert got[3].dtype == bfloat16


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "dim"),
    [
        ("sm90", np.float16, 64),
        ("sm90", bfloat16, 256),
        ("sm80", bfloat16, 64),
        ("sm80", np.float32, 32),
        ("portable", np.float64, 40),
    ],
)
def test_both_with_a_soft_cap_and_dropout(device, path, dtype, dim):
    (q, k, v), mask = random_qkv(1, 2, 20, 71, dim, dtype), random_mask((2, 20, 71), np.float32)
    keywords = {"softcap": 1.5, "dropout_p": 0.3, "seed": 4, "grad_lse": grad_lse_of(q), **SINKS}
    check_backward(device, path, q, k, v, mask, return_grad_mask=True, **keywords)


@on_every_scheme
def test_sinks(device, path, deterministic):
    """The first queries have no key."""
    q, k, v = random_qkv(2, 2, 140 if path == "sm90" else 40, 30, key_heads=1)
    check_backward(device, path, q, k, v, grad_lse=grad_lse_of(q), deterministic=deterministic, **CAUSAL, **SINKS)


@on_every_scheme
@pytest.mark.parametrize("by", ["window", full("mask")])
def test_nan_in_a_query_that_has_only_the_sink(device, path, deterministic, by):
    """Its lse is finite, and grad_lse still reaches the sink."""
    q, k, v = random_qkv(1, 2, 40, 30, key_heads=1)
    grad_out, mask = q[..., ::-1].copy(), np.tri(40, 30, -10, bool) if by == "mask" else None
    keywords = {"grad_lse": grad_lse_of(q), **SINKS, **(CAUSAL if by == "window" else {})}
    out, lse, expected, bounds = reference(grad_out, q, k, v, mask, **keywords)
    assert not kept(q, k, mask, **keywords)[..., :10, :].any()
    q[..., :3, 9] = grad_out[..., 3:6, 1] = out[..., 6:9, 2] = np.nan
    arrays = grad_out, q, k, v, out.astype(q.dtype), lse
    assert_gradients(
        run_backward(device, path, arrays, mask, deterministic=deterministic, **keywords)[1], expected, bounds
    )


def test_nan_in_a_query_whose_keys_the_sink_dwarfs_is_not_hidden(device):
    q, k, v = random_qkv(1, 2, 5, 5, key_heads=1)
    sinks, lse = np.float32([90, 90]), np.full((1, 2, 5), 90, np.float32)
    assert np.isnan(nbkern.attention_backward(q * np.nan, q, k, v, q * 0, lse, sinks=sinks)[0]).all()


def test_sinks_of_packed_sequences(device):
    q, k, v = random_qkv((), 2, 170, 60, key_heads=1)
    offsets = offsets_of([13, 0, 140, 9]), offsets_of([21, 5, 30, 0])
    check_backward(device, "sm90", q, k, v, offsets=offsets, grad_lse=grad_lse_of(q), **SINKS)


def test_sinks_with_no_key_at_all(device):
    q, k, v = random_qkv(2, 2, 5, 0)
    (out, lse), grad_lse = nbkern.attention(q, k, v, sinks=SINKS["sinks"], return_lse=True), grad_lse_of(q)
    dq, _, _, got = nbkern.attention_backward(q * np.nan, q, k, v, out, lse, grad_lse=grad_lse, **SINKS)
    assert not dq.any()
    np.testing.assert_allclose(got, grad_lse.sum((0, 2)), rtol=1e-5)


@pytest.mark.full
def test_a_sink_counts_when_coarse_rows_are_totalled_again(device):
    """It ties with all seven keys, and the lse has no bit left to say so."""
    q, k, v = random_qkv(1, 1, 5, 7, dtype=bfloat16)
    q[...] = k[...] = 2048
    keywords = {"sinks": np.float32([2.0**25]), "return_grad_sinks": True, "renormalize": True}
    check_backward(device, "sm90", q, k, v, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"return_grad_mask": True}, "attn_mask must be given"),
        ({"return_grad_mask": True, "attn_mask": np.ones((3, 3), bool)}, "a float one"),
        ({"return_grad_sinks": True}, "sinks must be given"),
    ],
)
def test_refusals(device, keywords, message):
    q, k, v = random_qkv(1, 1, 3, 3)
    with pytest.raises(ValueError, match=message):
        nbkern.attention_backward(q, q, k, v, q, np.zeros((1, 1, 3), np.float32), **keywords)
