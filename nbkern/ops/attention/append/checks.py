"""What `append_kv` and `rope_and_append` refuse."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.ops.attention import lengths
from nbkern.ops.attention.heads import check_host_scales, check_scales
from nbkern.ops.attention.shapes import FORMS, POOL_FORMS, check_pool
from nbkern.ops.rowwise.rotation import check_tables
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import bfloat16, float16, float32, float64
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.plan.traced import most

CACHES, NEW = ("k_cache", "v_cache"), ("k", "v")


@dataclass(frozen=True)
class Sizes:
    layout: str
    batch: tuple[int, ...]  # of the new arrays
    entries: tuple[int, ...]  # the same, or (sequences,)
    heads: int
    tokens: int
    capacity: int  # of a sequence
    pool: tuple[int, int] | None  # the pages, and their size


def checked_sizes(request: Request) -> Sizes:
    given, layout = request.named, request.settings[0]
    if not isinstance(layout, str) or layout not in FORMS:
        raise ValueError(f'layout is {layout!r}; it must be "bhsd" or "bshd".')
    k, table, offsets = given["k"], given.get("page_table"), given.get("cu_seqlens")
    layout = "bshd" if offsets else layout
    _check_dtypes(given)
    lengths.check_count_dtypes(given, ("kv_lengths", "cu_seqlens"))
    if (len(k.shape) != 3 if offsets else len(k.shape) < 3) or k.shape[:-1] != given["v"].shape[:-1]:
        form = "(total, key heads, dim)" if offsets else FORMS[layout]
        raise ValueError(f"k has shape {k.shape} and v {given['v'].shape}; both must be {form}, alike but for dim.")
    along, batch = -3 if layout == "bshd" else -2, k.shape[:-3]
    heads, tokens = k.shape[-5 - along], k.shape[along]
    entries = (lengths.count_sequences({"cu_seqlens": offsets.shape}, heads),) if offsets else batch
    lengths.check_sequences(given, entries, may_broadcast=not offsets)

    first = given["k_cache"].shape
    if table:
        check_pool("k_cache", given["k_cache"], layout)
    outer, slots = first[:1] if table else entries, first[along] if len(first) >= 3 else 0
    for name, new in zip(CACHES, NEW, strict=True):
        wanted = (*outer, *((slots, heads) if layout == "bshd" else (heads, slots)), given[new].shape[-1])
        if given[name].shape != wanted:
            form = POOL_FORMS[layout] if table else FORMS[layout]
            raise ValueError(
                f"{name} has shape {given[name].shape}, read as {form}; with {new} {given[new].shape} and k_cache "
                f"{first} it must be {wanted}."
            )
    capacity = slots * table.shape[-1] if table else slots
    if most(capacity, k.size, given["v"].size) > MAX_LENGTH:
        raise ValueError(f"A sequence's slots, and the elements of k and of v, can each be {MAX_LENGTH:,} at most.")
    check_scales(request, given["k_cache"].dtype, heads)
    if "q" in given:
        _check_queries(given, -5 - along)
    return Sizes(layout, batch, entries, heads, tokens, capacity, (first[0], slots) if table else None)


def _check_queries(given: Mapping[str, Layout], head_axis: int) -> None:
    q, k = given["q"], given["k"]
    if q.dtype != k.dtype:
        raise TypeError(f"q has dtype {q.dtype}; it must have k's, {k.dtype}.")
    heads = q.shape[head_axis] if len(q.shape) == len(k.shape) else 0
    if q.shape != (*k.shape[:head_axis], heads, *k.shape[head_axis + 1 :]) or not 0 < k.shape[head_axis] <= heads:
        raise ValueError(f"q has shape {q.shape}; it must have k's, {k.shape}, with as many heads or more.")
    if q.size > MAX_LENGTH:
        raise ValueError(f"q has {q.size:,} elements; {MAX_LENGTH:,} is the most.")
    check_tables(given, "q")


def _check_dtypes(given: Mapping[str, Layout]) -> None:
    k_cache, v_cache, k, v = (given[name].dtype for name in (*CACHES, *NEW))
    if k != v or k not in (float16, bfloat16, float32, float64):
        raise TypeError(f"k has dtype {k} and v {v}; they must share one of float16, bfloat16, float32 and float64.")
    if k_cache != v_cache or not (k_cache == k or k_cache.is_fp8):
        raise TypeError(f"k_cache has dtype {k_cache} and v_cache {v_cache}; they must share k's, {k}, or an FP8 one.")


def check_host_values(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if not on_host:
        return
    sizes = checked_sizes(request)
    check_host_scales(on_host)
    fewest: Any = 0 if "cu_seqlens" in request.names else sizes.tokens
    if (offsets := on_host.get("cu_seqlens")) is not None:
        lengths.check_offsets("cu_seqlens", offsets, sizes.tokens, "k")
        fewest = np.diff(offsets)
    lengths.check_host_lengths(on_host, fewest, sizes.capacity, sizes.pool, "k_cache")
    counts, table = on_host.get("kv_lengths"), request.named.get("cos")
    if table and counts is not None and (longest := counts.max(initial=0)) > table.shape[0]:
        raise ValueError(f"kv_lengths reaches {longest:,}, but cos and sin have only {table.shape[0]:,} positions.")
