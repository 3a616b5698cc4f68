"""Gradients through a user's function of each score. The default tests share one function, and so its kernels."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.attention import offsets_of, poison_unused, random_mask, random_qkv
from support.attention_backward import assert_gradients, check_backward, on_every_scheme, reference, run_backward
from support.checking import random_array
from support.marks import full
from support.user_functions import sloped

import nbkern
from nbkern import PerBatch, PerHead, Scalar

END = {"causal_align": "bottom_right"}


@nbkern.score_mod
def warped(score, batch, head, i, j, slope: PerHead, first: PerBatch, *, gain: Scalar, last: Scalar = math.inf):
    """Beyond `last`, where only padding lies, it and its slope are NaN."""
    if min(i, j) < first:
        return -math.inf
    if max(i, j) > last:
        return math.nan * score
    return (gain + 0.125 * ((i + 2 * j + batch + head) % 4)) * score + score * score / 16 - slope * abs(i - j)


def with_warped(entries, heads, last=math.inf, first=None, gain=0.75):
    slope = np.linspace(0.01, 0.1, heads, dtype=np.float32)
    first = np.arange(3, 3 + entries, dtype=np.int32) if first is None else np.int32(first)

    def formula(score, batch, head, i, j):
        steep = (gain + 0.125 * ((i + 2 * j + batch + head) % 4)) * score + score * score / 16
        return np.where(np.minimum(i, j) < first[batch], -np.inf, steep - slope[head] * abs(i - j))

    there = {"slope": nbkern.to_device(slope), "first": nbkern.to_device(first)}
    return {"score_mod": warped(**there, gain=gain, last=last), "formula": formula}


def normal(shape, dtype=np.float32):
    return random_array(np.random.default_rng(3), shape, dtype)


def test_the_reference_agrees_with_finite_differences():
    q, k, v = random_qkv(1, 2, 5, 7, 3, np.float64, key_heads=1)
    grad_out, step = normal(q.shape, np.float64), 1e-6 * normal(k.shape, np.float64)

    def of(k, gains):
        learned = [(gains, lambda batch, head, i, j: head)]
        return reference(grad_out, q, k, v, formula=lambda s, b, h, i, j, gain: np.sin(gain * s + i), learned=learned)

    gains, gain_step = np.array([0.5, 2]), np.array([1e-6, -3e-6])
    _, dk, _, of_gains = of(k, gains)[2]
    above, below = (of(k + it * step, gains + it * gain_step)[0] for it in (1, -1))
    assert ((above - below) / 2 * grad_out).sum() == pytest.approx((dk * step).sum() + of_gains @ gain_step, 1e-6)


@on_every_scheme
@pytest.mark.parametrize(("queries", "keys", "keywords"), [(70, 128, {}), (150, 140, {"window": (100, 9)})], ids=str)
def test_every_argument_with_grouped_heads_and_ragged_edges(device, path, deterministic, queries, keys, keywords):
    """With 128 keys and no window, only the padding of the queries needs hiding."""
    qkv, mod = random_qkv(2, 2, queries, keys, key_heads=1), with_warped(2, 2, last=keys - 1)
    check_backward(device, path, *qkv, deterministic=deterministic, **END, **keywords, **mod)


@pytest.mark.full
@on_every_scheme
def test_sequences(device, path, deterministic):
    offsets = offsets_of([20, 0, 5, 40, 3]), offsets_of([33, 4, 0, 140, 9])
    qkv, mod = random_qkv((), 2, 75, 190, key_heads=1), with_warped(5, 2)  # some rows come after the last sequence
    keywords = {"offsets": offsets, "kv_lengths": [20, 0, 0, 131, 9], "is_causal": True, **END}
    poison_unused(*qkv, **keywords)
    check_backward(device, path, *qkv, deterministic=deterministic, **keywords, **mod)


@on_every_scheme
@pytest.mark.parametrize("poisoned", ["k", full("v"), "queries"])
def test_nan_in_what_only_the_function_excludes(device, path, deterministic, poisoned):
    (q, k, v), mod = random_qkv(2, 2, 20, 20, key_heads=1), with_warped(2, 2, first=[4, 20])
    grad_out = normal(q.shape, q.dtype)
    out, lse, expected, bounds = reference(grad_out, q, k, v, **mod)
    for x in {"k": [k], "v": [v], "queries": [q, grad_out, out]}[poisoned]:
        x[0, :, :4, 17], x[1, :, :, 5] = np.nan, np.inf
    arrays = grad_out, q, k, v, out.astype(q.dtype), lse
    assert_gradients(run_backward(device, path, arrays, deterministic=deterministic, **mod)[1], expected, bounds)


@pytest.mark.full
def test_nan_in_a_key_that_only_a_later_head_s_first_query_uses_is_not_hidden(device):
    @nbkern.score_mod
    def once(score, batch, head, i, j):
        return score if j != 5 or (head == 1 and i == 0) else -math.inf

    q, k, v = random_qkv(1, 2, 8, 8, key_heads=1)
    out, lse = nbkern.attention(q, k, v, return_lse=True)
    k[..., 5, 0] = np.nan
    assert np.isnan(nbkern.attention_backward(q, q, k, v, out, lse, score_mod=once)[2][0, 0, 5]).all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "dim", "mask_dtype"),
    [
        ("sm90", bfloat16, 128, bool),
        ("sm90", np.float16, 64, np.float16),
        ("sm90", bfloat16, 256, np.float32),
        ("sm80", bfloat16, 64, bool),
        ("sm80", np.float32, 32, np.float32),
        ("portable", np.float64, 40, np.float64),
    ],
)
def test_beside_all_else(device, path, dtype, dim, mask_dtype):
    (q, k, v), mask = random_qkv(2, 2, 20, 71, dim, dtype, key_heads=1), random_mask((2, 20, 71), mask_dtype)
    keywords = {"softcap": 1.5, "dropout_p": 0.3, "seed": 4, "sinks": np.float32([2.5, -1]), "scale": -0.2, **END}
    keywords |= {"return_grad_sinks": True, "return_grad_mask": mask_dtype is not bool, "renormalize": True}
    grad_lse = normal(q.shape[:-1], np.promote_types(dtype, np.float32))
    check_backward(device, path, q, k, v, mask, grad_lse=grad_lse, **keywords, **with_warped(2, 2, last=70))


@pytest.mark.full
def test_batch_counts_through_all_the_axes(device):
    batches = (3, 2, 3), (3, 1, 3), (2, 1)
    q, k, v = (random_qkv(batch, 1, 6, 6, seed=at)[at] for at, batch in enumerate(batches))
    slope = np.random.default_rng(3).random((3, 2, 3, 1), np.float32)
    mod = {"score_mod": sloped(slope=slope), "formula": lambda s, b, h, i, j: s + slope.ravel()[b] * (j - i)}
    check_backward(device, "sm90", q, k, v, **mod)


@pytest.mark.full
@pytest.mark.parametrize("path", ["sm90", "portable"])
def test_rows_that_the_function_makes_coarse_are_totalled_again(device, path):
    """A soft cap no longer bounds them."""

    @nbkern.score_mod
    def flat(score, batch, head, i, j):
        return -1e9 if i % 2 else score

    mod = {"score_mod": flat, "formula": lambda s, b, h, i, j: np.where(i % 2, -1e9, s)}
    check_backward(device, path, *random_qkv(1, 1, 9, 9, dtype=bfloat16), softcap=5.0, renormalize=True, **mod)


@pytest.mark.full
def test_what_cannot_be_differentiated_is_refused_at_its_line(device):
    @nbkern.score_mod
    def odd(score, batch, head, i, j):
        return math.lgamma(score)

    q = np.ones((4, 64), np.float16)
    with pytest.raises(nbkern.Error, match=r"(?s)score_mod.py:\d+ in odd: return math.lgamma.*be differentiated"):
        nbkern.attention_backward(q, q, q, q, q, np.zeros(4, np.float32), score_mod=odd)
