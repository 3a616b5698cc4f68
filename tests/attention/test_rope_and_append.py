"""rope_and_append turns each token by its slot, and writes no other."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import Guarded
from support.attention import offsets_of
from support.caches import turned
from support.checking import bfloat16, kernels_of, random_array
from support.marks import full

import nbkern

TABLE, PAGE, POSITIONS = np.array([[5, 0, 3], [6, 2, 1]], np.int32), 4, 12


def assert_rounded(got, meant):
    tolerance = max(float(ml_dtypes.finfo(got.dtype).eps), 1e-15)
    np.testing.assert_allclose(got.astype(np.float64), meant, rtol=tolerance, atol=tolerance * 4)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dim", "half", "interleaved"),
    [
        (bfloat16, None, 32, 16, False),
        full(np.float16, None, 32, 8, False),
        full(np.float16, None, 32, 12, True),
        full(np.float32, None, 7, 3, True),
        full(np.float64, None, 10, 3, False),
        full(np.float64, None, 8, 3, True),
        full(bfloat16, ml_dtypes.float8_e4m3fn, 32, 16, False),
    ],
    ids=str,
)
def test_packed_sequences_on_pages(device, dtype, cache_dtype, dim, half, interleaved):
    rng, news, lengths = np.random.default_rng(0), [3, 5], np.array([12, 6])
    q, k, v = (random_array(rng, (9, *shape), dtype) for shape in ((6, dim), (2, dim), (2, dim + 8)))
    cos, sin = rng.uniform(-1, 1, (2, POSITIONS, half)).astype(np.float32)
    pools = [np.full((7, PAGE, 2, x.shape[-1]), np.nan).astype(cache_dtype or dtype) for x in (k, v)]
    caches, inputs = ([Guarded.holding(x, "padded") for x in its] for its in (pools, (q, k, v, cos, sin)))
    arguments = *(it.array for it in (*caches, *inputs)), nbkern.to_device(lengths)
    keywords = {"page_table": TABLE, "cu_seqlens": nbkern.to_device(offsets_of(news)), "interleaved": interleaved}
    keywords |= {"k_scale": 0.5} if cache_dtype else {}
    assert kernels_of(nbkern.explain(nbkern.rope_and_append, *arguments, **keywords)) == ["append_kv"]
    out = nbkern.to_host(nbkern.rope_and_append(*arguments, **keywords))

    slots, sequences = np.r_[9:12, 1:6], np.repeat([0, 1], news)
    assert_rounded(out[:8], turned(q[:8], cos[slots], sin[slots], interleaved))
    assert not out[8, :, : 2 * half].astype(np.float64).any(), "it is in no sequence"
    keys = turned(k[:8], cos[slots], sin[slots], interleaved) / keywords.get("k_scale", 1)
    for cache, new in zip(caches, (keys, v[:8]), strict=True):
        meant = np.full(cache.read().shape, np.nan)
        meant[TABLE[sequences, slots // PAGE], slots % PAGE] = new
        assert_rounded(cache.read(), meant)
    for it in inputs:
        it.assert_untouched()


@pytest.mark.parametrize("offsets", [[0], [5], [7, 2, 8], [8, 3, -1]], ids=str)
def test_tokens_in_no_sequence_give_zeros(device, offsets):
    """With no sequence, there is one offset and no length. The 9 behind each array would give the tokens one."""
    count, x, table = len(offsets) - 1, np.ones((9, 2, 32), bfloat16), np.ones((POSITIONS, 16), np.float32)
    caches = [Guarded.holding(np.zeros((7, PAGE, 2, 32), bfloat16)) for _ in "kv"]
    lengths, starts = (nbkern.to_device(np.int32([*it, 9]))[:-1] for it in ([POSITIONS] * count, offsets))
    pages = nbkern.to_device(TABLE)[:count]
    arguments = *(it.array for it in caches), x, x, x, table, 0 * table, lengths
    out = nbkern.to_host(nbkern.rope_and_append(*arguments, page_table=pages, cu_seqlens=starts))
    has_sequence = np.arange(9) == 7 if offsets == [7, 2, 8] else np.zeros(9, bool)
    np.testing.assert_array_equal(out, x * has_sequence[:, None, None])
    assert all(it.read().any(axis=(2, 3)).sum() == has_sequence.sum() for it in caches)


@pytest.mark.parametrize("layout", [full("bhsd"), "bshd"])
def test_a_dense_batch_on_the_host(device, layout):
    rng, lengths = np.random.default_rng(1), [5, 2]
    q, k, v = (random_array(rng, (2, 2, heads, 16), np.float16) for heads in (4, 1, 1))
    (cos, sin), caches = rng.uniform(-1, 1, (2, 5, 8)), np.zeros((2, 2, 6, 1, 16), np.float16)
    seen = (lambda x: x) if layout == "bshd" else (lambda x: x.swapaxes(-2, -3))
    out = seen(nbkern.rope_and_append(*map(seen, (*caches, q, k, v)), cos, sin, lengths, layout=layout))
    for entry, length in enumerate(lengths):
        slots, meant = np.s_[length - 2 : length], np.zeros((2, 6, 1, 16))
        meant[:, slots] = turned(k[entry], cos[slots], sin[slots]), v[entry]
        assert_rounded(out[entry], turned(q[entry], cos[slots], sin[slots]))
        assert_rounded(caches[:, entry], meant)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones((1, 4, 1, 8), np.float32)}, TypeError, "q has dtype float32"),
        ({"q": np.ones((1, 1, 1, 8), np.float16)}, ValueError, "as many heads or more"),
        ({"q": np.ones((1, 4, 2, 8), np.float16)}, ValueError, "it must have k's"),
        ({"cos": np.ones((3, 8)), "sin": np.ones((3, 8))}, ValueError, "at most q's last axis"),
        ({"kv_lengths": [4]}, ValueError, "only 3 positions"),
    ],
)
def test_refusals(device, changes, error, message):
    caches, new = np.zeros((2, 1, 2, 5, 8), np.float16), np.ones((1, 2, 1, 8), np.float16)
    given = {"q": new, "k": new, "v": new, "cos": np.ones((3, 4)), "sin": np.ones((3, 4)), "kv_lengths": [2]}
    with pytest.raises(error, match=message):
        nbkern.rope_and_append(*caches, **given | changes)
    assert not caches.any()
