"""Runs attention's backward pass between guard bands and judges it against the formulas in float64."""

import ml_dtypes
import numpy as np
import pytest

import nbkern
from support.arrays import Guarded, place_of
from support.attention import guard_inputs
from support.attention_reference import dropout_factors, kept, mismatch, places, unused_keys
from support.checking import random_array
from support.marks import full

NAMES = ("dq", "dk", "dv", "the fourth", "the fifth", "the sixth", "the seventh", "the eighth", "the ninth")
_STEP = 1e-30j  # the imaginary part of a result, over this, is a derivative with no cancellation
# A path, and whether the call is deterministic. Only on sm90 does that choose other kernels.
on_every_scheme = pytest.mark.parametrize(
    ("path", "deterministic"), [("sm90", False), full("sm90", True), full("sm80", False), full("portable", False)]
)


def _modified(scores, keep, formula, learned, exclusions):
    """The new scores, and their slopes along the old ones and along each learned operand."""
    at = places(keep.shape, **exclusions)
    values = [scores, *(array.astype(np.float64).ravel()[index(*at)] for array, index in learned)]

    def stepped(place):
        score, *operands = (x + _STEP * (own == place) for own, x in enumerate(values))
        with np.errstate(all="ignore"):
            return np.where(keep, formula(score, *at, *operands), -np.inf)

    modified = stepped(None).real
    return modified, [np.where(modified == -np.inf, 0, stepped(it).imag / _STEP.imag) for it in range(len(values))]


def reference(grad_out, q, k, v, attn_mask=None, *, grad_lse=None, scale=None, softcap=None, sinks=None, **exclusions):
    """out, lse, the gradients, and what each may differ by. Arrays are (..., heads, length, dim).

    A `formula` is as for the forward pass, and takes complex scores. Each of `learned` is an operand, and a function
    from a score's place to the flat index of its element, which the formula then takes too.
    """
    formula, learned = exclusions.pop("formula", None), exclusions.pop("learned", ())
    limits, sum_type = ml_dtypes.finfo(q.dtype), np.float64 if q.dtype == np.float64 else np.float32
    shapes = [x.shape for x in (q, k, v)]
    q, k, v = (np.broadcast_to(x, (*grad_out.shape[:-3], *x.shape[-3:])) for x in (q, k, v))
    keep, key_heads = kept(q, k, attn_mask, **exclusions), k.shape[-3]
    has_keys, unused = keep.any(-1, keepdims=True), unused_keys(keep, key_heads)[..., None]
    grad_out, q = (np.where(has_keys, x.astype(np.float64), 0) for x in (grad_out, q))
    k, v = (np.where(unused, 0, x.astype(np.float64)).repeat(q.shape[-3] // key_heads, -3) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    scores, slopes = scale * (q @ k.mT), scale
    if softcap is not None:
        scores, slopes = softcap * np.tanh(scores / softcap), scale / np.cosh(scores / softcap) ** 2
    steepness, of_operands = 1, ()
    if formula is not None:
        scores, (steepness, *of_operands) = _modified(scores, keep, formula, learned, exclusions)
        slopes, keep = slopes * steepness, scores != -np.inf
        has_keys = keep.any(-1, keepdims=True)
    if attn_mask is not None and attn_mask.dtype != bool:
        bias = attn_mask.astype(np.float64)
        scores = np.where(np.abs(bias) < 1e8, scores + bias, (scores + bias).astype(sum_type))  # it swallows the score
    scores = np.where(keep, scores, -np.inf)
    top = np.where(has_keys, scores.max(-1, keepdims=True, initial=-np.inf), 0)
    sink = -np.inf if sinks is None else sinks.astype(np.float64)[:, None, None]
    top = np.where(has_keys, np.maximum(top, sink), np.where(sink == -np.inf, 0, sink))
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - top)
    weights /= np.where(has_keys, total, 1)
    factors = dropout_factors(keep.shape, **exclusions)
    dropped = weights * factors
    with np.errstate(divide="ignore"):
        out, lse = dropped @ v, (top + np.log(total))[..., 0]
    weight_gradient = grad_out @ v.mT * factors
    of_lse = 0 if grad_lse is None else np.where(has_keys, grad_lse[..., None], 0)
    mean = (weights * weight_gradient).sum(-1, keepdims=True)
    of_scores = weights * (weight_gradient - mean + of_lse)
    ds = slopes * of_scores

    def by_group(x):
        return x.reshape(*x.shape[:-3], key_heads, x.shape[-3] // key_heads, *x.shape[-2:]).sum(-3)

    # Rounding errors add as random ones do, but that of `out` is the same for all of a query's keys.
    eps = float(limits.eps) * (
        1 if limits.bits == 16 else 16 + np.abs(scale * (np.abs(q) @ np.abs(k).mT)).max(initial=0)
    )
    of_mean = np.abs(scale * steepness) * weights * np.sqrt((grad_out**2 * out**2).sum(-1, keepdims=True))
    of_sums = (
        np.abs(scale * steepness) * weights * (np.abs(grad_out) @ np.abs(v).mT) * float(np.finfo(sum_type).eps) / eps
    )
    squares = ds**2 + of_mean**2 + (8 * of_sums) ** 2
    gradients = ds @ k, by_group(ds.mT @ q), by_group(dropped.mT @ grad_out)
    spreads = (
        np.sqrt(squares @ k**2) + of_mean @ np.abs(k),
        np.sqrt(by_group(squares.mT @ q**2)),
        np.sqrt(by_group(dropped.mT**2 @ grad_out**2)),
    )
    tiny = 2 * float(limits.smallest_subnormal) * (1 + abs(scale))
    underflows = has_keys + keep @ np.abs(k), *(~unused + by_group(keep.mT @ np.abs(x)) for x in (q, grad_out))
    bounds = [eps * (np.abs(x) + 2.5 * y) + tiny * z for x, y, z in zip(gradients, spreads, underflows, strict=True)]
    gradients, bounds = (list(map(_summed_to, each, shapes)) for each in (gradients, bounds))

    def further(terms, errors, like):
        gradients.append(_summed_to(terms, like.shape))
        own = ml_dtypes.finfo(like.dtype)
        rounding = float(own.eps) * np.abs(gradients[-1]) + float(own.smallest_subnormal)
        bounds.append(rounding + _summed_to(errors, like.shape))

    mean_error = eps * (np.abs(grad_out * out).sum(-1, keepdims=True) + np.abs(of_lse))
    score_errors = weights * (mean_error + eps * np.abs(weight_gradient))
    if exclusions.get("return_grad_mask"):
        further(of_scores, score_errors, attn_mask)
    if exclusions.get("return_grad_sinks"):
        shares = np.exp(sink - top) / np.where(total == 0, 1, total)
        terms = shares * ((0 if grad_lse is None else grad_lse[..., None]) - mean)
        further(terms.sum((-1, -2)), (shares * mean_error + 1e-6 * np.abs(terms)).sum((-1, -2)), sinks)
    for (array, index), slope in zip(learned, of_operands, strict=True):
        at = np.broadcast_to(index(*places(keep.shape, **exclusions)), keep.shape).ravel()

        def gathered(terms, at=at, array=array):
            return np.bincount(at, terms.ravel(), array.size).reshape(array.shape)

        # A query's errors are alike, and those of different queries add as random ones do.
        errors = np.abs(slope) * score_errors
        further(gathered(of_scores * slope), np.sqrt(gathered(errors * errors.sum(-1, keepdims=True))), array)
    return out, lse.astype(sum_type), gradients, bounds


def _summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, length in enumerate(shape) if length == 1), keepdims=True)


def run_backward(device, path, arrays, attn_mask=None, *, layouts=("padded",) * 7, arch=None, **keywords):
    """Gives `explain`'s report and the gradients. With `offsets`, a pair, it calls `attention_varlen_backward`.

    `arrays` are grad_out, q, k, v, out and lse, and `layouts` theirs and the mask's.
    """
    offsets, *_ = (keywords.pop(name, None) for name in ("offsets", "formula", "learned"))
    swap = (lambda x: x.swapaxes(-2, -3)) if offsets is not None or keywords.get("layout") == "bshd" else (lambda x: x)
    inputs, arguments = guard_inputs([*map(swap, arrays[:5]), arrays[5], attn_mask], layouts, offsets, keywords)
    if "grad_lse" in keywords:
        inputs.append(Guarded.holding(keywords["grad_lse"], layouts[5]))
        keywords["grad_lse"] = inputs[-1].array

    function = nbkern.attention_backward if offsets is None else nbkern.attention_varlen_backward
    with nbkern.options(arch=arch or path):
        report = nbkern.explain(function, *arguments, **keywords)
        gradients = function(*arguments, **keywords)
    assert (report.device, place_of(gradients[0]), report.path) == (device, device, path)
    for guarded in inputs:
        guarded.assert_untouched()
    gradients = list(map(nbkern.to_host, gradients))
    return report, [*map(swap, gradients[:3]), *gradients[3:]]


def assert_gradients(got, expected, bounds, context=""):
    axes, names = ("head", "line", "column"), NAMES[: len(expected)]
    faults = [mismatch(*parts, axes[: parts[2].ndim]) for parts in zip(names, got, expected, bounds, strict=True)]
    if any(faults):
        pytest.fail("\n".join([*filter(None, faults), str(context)]), pytrace=False)


def check_backward(device, path, q, k, v, attn_mask=None, *, grad_out=None, **keywords):
    """`run_backward` with the reference's out and lse, judged."""
    if grad_out is None:
        batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
        grad_out = random_array(np.random.default_rng(7), (*batch, *q.shape[-3:-1], v.shape[-1]), q.dtype)
    out, lse, expected, bounds = reference(grad_out, q, k, v, attn_mask, **keywords)
    report, got = run_backward(device, path, (grad_out, q, k, v, out.astype(q.dtype), lse), attn_mask, **keywords)
    assert [x.dtype for x in got[:3]] == [q.dtype] * 3
    assert_gradients(got, expected, bounds, f"{keywords}\n{report}")
    return report, got
