"""Attention by its formula in float64, with what a kernel may differ by. Arrays are (..., heads, length, dim)."""

import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support.dropout import pattern

_MOST_SCORE_ERROR = 0.02  # so that huge scores or masks never make every result acceptable


@dataclass(frozen=True)
class Expected:
    out: np.ndarray
    lse: np.ndarray
    out_bound: np.ndarray
    lse_bound: np.ndarray


def kept(q, k, attn_mask=None, *, offsets=None, kv_lengths=None, is_causal=False, causal_align=None, window=None, **_):
    """Which keys each query sees: (..., heads, L, S), with the batch axes of `q`."""
    (*batch, heads, queries, _), keys = q.shape, k.shape[-2]

    def band(queries, slots, valid):
        i, j = np.ogrid[:queries, :slots]
        ahead = j - i - (valid - queries if causal_align == "bottom_right" else 0)
        left, right = (np.inf if bound is None else float(bound) for bound in window or (None, None))
        return (j < valid) & (ahead >= -left) & (ahead <= (0 if is_causal else right))

    keep = np.zeros((*batch, 1, queries, keys), bool)
    if offsets is None:
        counts = np.broadcast_to(keys if kv_lengths is None else kv_lengths, batch)
        for entry in np.ndindex(*batch):
            keep[entry] = band(queries, keys, int(counts[entry]))
    else:
        for at, ((top, bottom), (first, end)) in enumerate(zip(*map(itertools.pairwise, offsets), strict=True)):
            valid = end - first if kv_lengths is None else kv_lengths[at]
            keep[..., top:bottom, first:end] = band(bottom - top, end - first, int(valid))
    if attn_mask is not None:
        keep = keep & (attn_mask if attn_mask.dtype == bool else attn_mask.astype(np.float64) != -np.inf)
    return np.broadcast_to(keep, (*batch, heads, queries, keys))


def unused_keys(keep, key_heads):
    """(..., key heads, S): those that no query of any head in the group sees."""
    return ~keep.any(-2).reshape(*keep.shape[:-3], key_heads, keep.shape[-3] // key_heads, keep.shape[-1]).any(-2)


def places(shape, *, offsets=None, kv_lengths=None, causal_align=None, **_):
    """A `score_mod`'s batch, head, i and j, which broadcast to the scores' shape."""
    *batch, heads, queries, keys = shape
    head, i, j = np.ogrid[:heads, :queries, :keys]
    if offsets is None:
        entry = np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1, 1, 1)
        shift = np.broadcast_to(keys if kv_lengths is None else kv_lengths, batch).reshape(entry.shape) - queries
    else:
        starts, key_starts = map(np.asarray, offsets)
        entry = np.minimum(np.searchsorted(starts, i, "right"), len(starts) - 1) - 1
        shift = (np.asarray(np.diff(key_starts) if kv_lengths is None else kv_lengths) - np.diff(starts))[entry]
        i, j = i - starts[entry], j - key_starts[entry]
    return entry, head, i + shift * (causal_align == "bottom_right"), j


def dropout_factors(shape, *, dropout_p=0, seed=None, offsets=None, **_):
    """What each weight is multiplied by."""
    return pattern(*places(shape, offsets=offsets), dropout_p, seed) / (1 - dropout_p) if dropout_p else 1


def reference(q, k, v, attn_mask=None, *, scale=None, softcap=None, formula=None, sinks=None, **exclusions):
    """`formula` does to whole arrays what the call's `score_mod` does to a score. It must not be steep in the score."""
    limits, sum_eps = ml_dtypes.finfo(q.dtype), 2.0**-52 if q.dtype == np.float64 else 2.0**-23
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    q = np.broadcast_to(q.astype(np.float64), (*batch, *q.shape[-3:]))
    keep = kept(q, k, attn_mask, **exclusions)
    unused = unused_keys(keep, k.shape[-3])[..., None]
    k, v = (np.where(unused, 0, x.astype(np.float64)).repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    scores = scale * (q @ k.mT)
    score_error = sum_eps * (4 + np.sqrt(q.shape[-1])) * abs(scale) * (np.abs(q) @ np.abs(k).mT)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
        # Beside 16-bit weights, the kernels' tanh is good to a few parts in a million.
        score_error += 2.0**-15 * np.abs(scores) if limits.bits == 16 else 4 * sum_eps * softcap
    if formula is not None:
        with np.errstate(all="ignore"):
            scores = np.where(keep, formula(scores, *places(keep.shape, **exclusions)), -np.inf)
        keep = scores != -np.inf
        score_error = 2 * score_error + 4 * sum_eps * np.where(keep, 1 + np.abs(scores), 0)
    if attn_mask is not None and attn_mask.dtype != bool:
        scores = scores + attn_mask.astype(np.float64)
    scores = np.where(keep, scores, -np.inf)
    has_keys = keep.any(-1, keepdims=True)
    top = np.where(has_keys, scores.max(-1, keepdims=True, initial=-np.inf), 0)
    sinks = -np.inf if sinks is None else np.asarray(sinks).astype(np.float64)[:, None, None]
    top = np.where(has_keys, np.maximum(top, sinks), np.where(sinks == -np.inf, 0, sinks))
    with np.errstate(over="ignore", divide="ignore"):
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True) + np.exp(sinks - top)
        lse = top + np.log(total)
    weights /= np.where(has_keys, total, 1)

    drift = (weights * score_error).sum(-1, keepdims=True) + sum_eps * (8 + np.sqrt(k.shape[-2]))
    drift = (total > 0) * (drift + 4 * sum_eps * np.abs(top))
    weights = weights * dropout_factors(keep.shape, **exclusions)
    out = weights @ v
    # Each weight is rounded to the input type, as is the result; the weights' errors add as random ones do.
    rounding = float(limits.eps) * (1.5 * np.abs(out) + 2 * np.sqrt(weights**2 @ v**2))
    underflow = float(limits.smallest_subnormal) * (has_keys + keep @ np.abs(v))
    out_bound = rounding + underflow + 2 * np.minimum(drift, _MOST_SCORE_ERROR) * (weights @ np.abs(v))
    return Expected(out, lse[..., 0], out_bound, drift[..., 0])


def mismatch(name, got, expected, bound, axes):
    """Says where `got` is wrong, along each axis, or gives "". `axes` names the last ones."""
    assert got.shape == expected.shape, f"{name} has shape {got.shape}, not {expected.shape}"
    got = got.astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = np.where(got == expected, 0, np.abs(got - expected))
    wrong = np.argwhere(~(error <= bound))
    if not len(wrong):
        return ""
    names = ["batch"] * (got.ndim - len(axes)) + list(axes)
    worst = wrong[np.nan_to_num(error[*wrong.T], nan=np.inf).argmax()]
    counts = f"{np.isnan(got).sum()} NaN, {np.isinf(got[*wrong.T]).sum()} infinite, {(got[*wrong.T] == 0).sum()} zero"
    return "\n".join(
        [f"{name}: {len(wrong)} of {got.size} are wrong ({counts})"]
        + [f"  {axis} {_runs(at)} of {n}" for axis, at, n in zip(names, wrong.T, got.shape, strict=True)]
        + [
            f"  {which} at {at.tolist()}: {got[*at]:.7g}, not {expected[*at]:.7g} ± {bound[*at]:.1e}"
            for which, at in (("first", wrong[0]), ("worst", worst))
        ]
    )


def _runs(indices, most=12):
    distinct = np.unique(indices)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:most] + ["..."] * (len(texts) > most))
