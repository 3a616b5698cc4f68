"""Runs attention between guard bands and judges it against float64. Arrays are given as (..., heads, length, dim)."""

import numpy as np
import pytest

import nbkern
from nbkern import attention, attention_varlen
from support.arrays import Guarded, place_of
from support.attention_reference import kept, mismatch, reference, unused_keys
from support.checking import PATHS, random_array


def full(*values):
    """A case that needs a kernel of its own, or much of the emulator's time."""
    return pytest.param(*values, marks=pytest.mark.full)


on_every_path = pytest.mark.parametrize("path", PATHS)
# The emulator is ten times slower on sm80 than on sm90, and a hundred times on portable.
on_every_path_if_full = pytest.mark.parametrize("path", ["sm90", full("sm80"), full("portable")])


def random_qkv(batch, heads, queries, keys, dim=64, dtype=np.float16, *, key_heads=None, value_dim=None, seed=0):
    rng, batch = np.random.default_rng(seed), (batch,) if isinstance(batch, int) else batch
    shapes = (heads, queries, dim), (key_heads or heads, keys, dim), (key_heads or heads, keys, value_dim or dim)
    return [random_array(rng, (*batch, *shape), dtype) for shape in shapes]


def random_mask(shape, dtype=bool, seed=1):
    """It excludes a third of the scores."""
    rng = np.random.default_rng(seed)
    keep = rng.random(shape) < 2 / 3
    return keep if np.dtype(dtype) == bool else np.where(keep, 2 * rng.standard_normal(shape), -np.inf).astype(dtype)


def offsets_of(lengths, dtype=np.int32):
    return np.cumsum([0, *lengths]).astype(dtype)


def poison_unused(q, k, v, attn_mask=None, **keywords):
    """Puts NaN in the keys and values that no query uses, and gives their number."""
    unused = unused_keys(kept(q, k, attn_mask, **keywords), k.shape[-3])
    k[unused] = v[unused] = np.nan
    return int(unused.sum())


def assert_attention(out, lse, q, k, v, attn_mask=None, *, context="", **keywords):
    expected = reference(q, k, v, attn_mask, **keywords)
    assert out.dtype == q.dtype
    faults = [mismatch("out", out, expected.out, expected.out_bound, ("head", "query", "column"))]
    if lse is not None:
        assert lse.dtype == (np.float64 if q.dtype == np.float64 else np.float32)
        faults.append(mismatch("lse", lse, expected.lse, expected.lse_bound, ("head", "query")))
    if any(faults):
        mask = "" if attn_mask is None else f", mask {attn_mask.dtype} {attn_mask.shape}"
        call = f"{q.dtype} q {q.shape}, k {k.shape}, v {v.shape}{mask}, {keywords}"
        pytest.fail("\n".join([*filter(None, faults), call, str(context)]), pytrace=False)


def run_attention(device, path, q, k, v, attn_mask=None, *, layouts=("padded",) * 5, arch=None, **keywords):
    """Gives `explain`'s report, the result and the lse. With `offsets`, a pair, it calls `attention_varlen`.

    `layouts` are those of q, k, v, out and the mask. Lengths and offsets go to the device as they are, unchecked.
    """
    keywords, offsets = {"return_lse": True, **keywords}, keywords.get("offsets")
    by_token = keywords.pop("offsets", None) is not None or keywords.get("layout") == "bshd"
    swap = (lambda x: x.swapaxes(-2, -3)) if by_token else (lambda x: x)
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    out = Guarded(swap(np.empty((*batch, *q.shape[-3:-1], v.shape[-1]), bool)).shape, q.dtype, layouts[3])
    inputs = [Guarded.holding(swap(x), layout) for x, layout in zip((q, k, v), layouts, strict=False)]
    if attn_mask is not None:
        inputs.append(Guarded.holding(attn_mask, layouts[4]))
    inputs += [Guarded.holding(np.asarray(x)) for x in offsets or ()]
    arguments = [guarded.array for guarded in inputs]
    if keywords.get("kv_lengths") is not None:
        inputs.append(Guarded.holding(np.asarray(keywords["kv_lengths"])))
        keywords["kv_lengths"] = inputs[-1].array

    function = attention if offsets is None else attention_varlen
    with nbkern.options(arch=arch or path):
        report = nbkern.explain(function, *arguments, out=out.array, **keywords)
        assert (report.device, place_of(out.array), report.path) == (device, device, path)
        returned = function(*arguments, out=out.array, **keywords)
    result, lse = returned if keywords["return_lse"] else (returned, None)
    assert result is out.array
    got = swap(out.read())
    for guarded in inputs:
        guarded.assert_untouched()
    return report, got, None if lse is None else nbkern.to_host(lse)


def check_attention(device, path, q, k, v, attn_mask=None, *, formula=None, **keywords):
    """`run_attention`, judged."""
    report, out, lse = run_attention(device, path, q, k, v, attn_mask, **keywords)
    assert_attention(out, lse, q, k, v, attn_mask, context=report, formula=formula, **keywords)
    return report, out, lse


def repacks(report):
    return [launch.purpose for launch in report.launches if "repack" in launch.kernel]
