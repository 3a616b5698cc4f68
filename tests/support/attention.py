"""Runs attention between guard bands and judges it against float64. Arrays are given as (..., heads, length, dim)."""

import numpy as np
import pytest

import nbkern
from nbkern import attention, attention_varlen
from support.arrays import Guarded, place_of
from support.attention_reference import kept, mismatch, reference, unused_keys
from support.checking import PATHS, random_array
from support.marks import full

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


def random_call(rng, dtype, dims, mask_dtype, is_varlen, has_lengths, softcap, longest):
    """The arguments fix the kernel, and all else is drawn."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def length(least):
        return int(
            pick(rng.integers(least, 10), rng.integers(least, longest), 64 * rng.integers(1, 3) + pick(-1, 0, 1))
        )

    count, key_heads, ratio = pick(1, 2, 3), pick(1, 2), pick(1, 1, 2, 3, 7)
    keywords = {
        "is_causal": pick(False, True),
        "causal_align": pick("top_left", "bottom_right"),
        "window": pick(None, (pick(None, length(0)), pick(None, length(0)))),
        "scale": pick(None, None, rng.uniform(-0.3, 0.3)),
        "softcap": softcap,
        "return_lse": pick(True, True, False),
    }
    if is_varlen:
        queries, slots = ([length(0) // divisor for _ in range(count)] for divisor in (ratio, 1))
        keywords["offsets"] = offsets_of(queries), offsets_of(slots)
        sizes = (), key_heads * ratio, sum(queries) + pick(1, 5), sum(slots) + pick(0, 5)
    else:
        sizes = count, key_heads * ratio, max(length(1) // ratio, 1), length(1)
        keywords["layout"], slots = pick("bhsd", "bshd"), [sizes[3]] * count
    if has_lengths:
        keywords["kv_lengths"] = [int(rng.integers(most + 1)) for most in slots]
    dim, value_dim = (int(rng.integers(*dims, endpoint=True)) for _ in range(2))
    qkv = random_qkv(*sizes, dim, dtype, key_heads=key_heads, value_dim=pick(dim, value_dim), seed=rng.integers(99))
    mask = mask_dtype and random_mask([pick(1, n, n) for n in sizes], mask_dtype, rng.integers(99))
    poison_unused(*qkv, mask, **keywords)
    return (*qkv, mask), keywords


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


def guard_inputs(arrays, layouts, offsets, keywords):
    """Every input between guard bands, and the positional arguments. It replaces the arrays among the keywords."""
    inputs = [Guarded.holding(x, layouts[at]) for at, x in enumerate(arrays) if x is not None]
    inputs += [Guarded.holding(np.asarray(x)) for x in offsets or () if x is not None]
    arguments = [guarded.array for guarded in inputs] + [x for x in offsets or () if x is None]
    for name in ("kv_lengths", "page_table", "sinks", "k_scale", "v_scale", "seed"):
        if not isinstance(keywords.get(name), (int if name == "seed" else float) | None):
            inputs.append(Guarded.holding(np.asarray(keywords[name])))
            keywords[name] = inputs[-1].array
    return inputs, arguments


def run_attention(device, path, q, k, v, attn_mask=None, *, layouts=("padded",) * 5, arch=None, **keywords):
    """Gives `explain`'s report, the result and the lse. With `offsets`, a pair, it calls `attention_varlen`.

    `layouts` are those of q, k, v, out and the mask. Lengths and offsets go to the device as they are, unchecked.
    """
    keywords, offsets = {"return_lse": True, **keywords}, keywords.get("offsets")
    by_token = keywords.pop("offsets", None) is not None or keywords.get("layout") == "bshd"
    swap = (lambda x: x.swapaxes(-2, -3)) if by_token else (lambda x: x)
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in ((q,) if "page_table" in keywords else (q, k, v))))
    out = Guarded(swap(np.empty((*batch, *q.shape[-3:-1], v.shape[-1]), bool)).shape, q.dtype, layouts[3])
    inputs, arguments = guard_inputs(
        [*map(swap, (q, k, v)), attn_mask], (*layouts[:3], *layouts[4:]), offsets, keywords
    )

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
