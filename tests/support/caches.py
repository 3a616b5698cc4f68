"""Turns plain keys and values, (..., heads, length, dim), into paged or FP8 caches, and judges attention on those."""

import itertools

import numpy as np

from support.attention import assert_attention, run_attention

NO_PAGES = -1, -(2**31), 2**31 - 1  # what a table may hold beyond a sequence's end


def spans_of(k, lengths, key_offsets=None):
    """For each sequence: its index in the table, its index in `k`, its first key there, and its length."""
    if key_offsets is None:
        return [(at, at, 0, int(n)) for at, n in np.ndenumerate(np.broadcast_to(lengths, k.shape[:-3]))]
    return [((at,), (), int(first), int(n)) for at, (first, n) in enumerate(zip(key_offsets, lengths, strict=False))]


def in_pages(rng, k, v, lengths, page_size, key_offsets=None):
    """Pools whose pages are shuffled, with NaN in every unused slot, and their table."""
    spans = spans_of(k, lengths, key_offsets)
    longest = k.shape[-2] if key_offsets is None else max([1, *np.diff(key_offsets)])
    entries = k.shape[:-3] if key_offsets is None else (len(spans),)
    table = rng.choice(NO_PAGES, (*entries, -(-longest // page_size))).astype(np.int32)
    pages = iter(rng.permutation(count := 2 + sum(-(-span[3] // page_size) for span in spans)))
    pools = [np.full((count, x.shape[-3], page_size, x.shape[-1]), np.nan, x.dtype) for x in (k, v)]
    for row, entry, first, length in spans:
        for number, start in enumerate(range(0, length, page_size)):
            table[*row, number] = page = next(pages)
            for pool, x in zip(pools, (k, v), strict=True):
                keys = x[entry][:, first + start : first + min(start + page_size, length)]
                pool[page, :, : keys.shape[1]] = keys
    return *pools, table


def turned(x, cos, sin, interleaved=False):
    """In float64. `x` is (tokens, heads, dim), and the tables have a row for each token."""
    x, half = x.astype(np.float64), cos.shape[1]
    first, second = (np.s_[..., 0 : 2 * half : 2], np.s_[..., 1 : 2 * half : 2])
    if not interleaved:
        first, second = np.s_[..., :half], np.s_[..., half : 2 * half]
    a, b, cos, sin = x[first].copy(), x[second].copy(), cos[:, None], sin[:, None]
    x[first], x[second] = a * cos - b * sin, b * cos + a * sin
    return x


def check_cached(
    device, path, q, k, v, attn_mask=None, *, page_size=None, cache_dtype=None, lost=0.0, formula=None, **keywords
):
    """`check_attention` through a cache. A share of the pages in use is `lost`: the table names none that exists."""
    rng, given, meant_mask = np.random.default_rng(3), dict(keywords), attn_mask
    cached = [x.astype(cache_dtype or x.dtype) for x in (k, v)]
    scales = (np.asarray(keywords.pop(name, 1.0), np.float32)[..., None, None] for name in ("k_scale", "v_scale"))
    k, v = (x.astype(np.float64) * scale for x, scale in zip(cached, scales, strict=True))
    if page_size:
        offsets, key_offsets = keywords.get("offsets", (None, None))
        lengths = keywords.get("kv_lengths", k.shape[-2] if offsets is None else np.diff(key_offsets))
        *cached, table = in_pages(rng, *cached, lengths, page_size, key_offsets)
        is_lost, has_page = rng.random(table.shape) < lost, np.ones((*k.shape[:-3], k.shape[-2]), bool)
        table = np.where(is_lost, rng.choice([*NO_PAGES, len(cached[0])], table.shape), table).astype(np.int32)
        for (row, entry, first, length), number in itertools.product(
            spans_of(k, lengths, key_offsets), range(table.shape[-1])
        ):
            if is_lost[*row, number]:
                has_page[entry][first + number * page_size : first + min((number + 1) * page_size, length)] = False
        if lost:
            assert attn_mask is None and not has_page.all()
            meant_mask = has_page[..., None, None, :]
        if attn_mask is not None and attn_mask.shape[-1] > 1:  # it spans whole pages
            attn_mask = np.pad(attn_mask, [(0, 0)] * (attn_mask.ndim - 1) + [(0, -k.shape[-2] % page_size)])
        given |= {"page_table": table, "kv_lengths": lengths} | (
            {} if offsets is None else {"offsets": (offsets, None)}
        )
    report, out, lse = run_attention(device, path, q, *cached, attn_mask, **given)
    assert_attention(out, lse, q, k, v, meant_mask, context=report, formula=formula, **keywords)
    return report, out, lse
