"""`nbkern.append_kv`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.kernels.attention.plan import Append, Cache
from nbkern.launch.entry import Operation, run
from nbkern.ops.attention import lengths
from nbkern.ops.attention.heads import SCALES, check_host_scales, check_scales, per_head_argument, scale_of
from nbkern.ops.attention.pages import table_argument
from nbkern.ops.attention.shapes import FORMS, POOL_FORMS, check_pool
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import contiguous_copy, made_plain
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div, divisors
from nbkern.plan.dtypes import bfloat16, float16, float32, float64
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.strided import StridedAccess, counts_argument, has_vectors
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import most
from nbkern.plan.view import View, merge_axes

_CACHES, _NEW = ("k_cache", "v_cache"), ("k", "v")


def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    kv_lengths: Any,
    *,
    page_table: Any = None,
    cu_seqlens: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    layout: str = "bhsd",
    stream: Any = None,
) -> None:
    """Writes new keys and values, in place, to the slots that end at `kv_lengths`.

    Args:
        k_cache, v_cache: What `attention` will take as `k` and `v`. They have the new arrays' dtype, or an FP8 one.
        k, v: (..., key heads, L, dim) and (..., key heads, L, value dim); float16, bfloat16, float32 or float64.
        kv_lengths: int32 or int64: each sequence's count of keys, with the new ones.
        page_table: (..., most pages). The caches are then pools of pages.
        cu_seqlens: Where each sequence's new keys start, then where the last end. `k` and `v` are then
            (total, key heads, dim), and the caches are "bshd", as `attention_varlen` takes them.
        k_scale, v_scale: A number, or one for each key head. An FP8 cache stores `k / k_scale`, saturating.
        layout: "bhsd", or "bshd" for arrays that are (..., length, key heads, dim).
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.
    """
    further, scales = {"page_table": page_table, "cu_seqlens": cu_seqlens}, {"k_scale": k_scale, "v_scale": v_scale}
    run(_APPEND, (k_cache, v_cache, k, v, kv_lengths), None, (layout,), stream, further, scales)


@dataclass(frozen=True)
class _Sizes:
    layout: str
    batch: tuple[int, ...]  # of the new arrays
    entries: tuple[int, ...]  # the same, or (sequences,)
    heads: int
    tokens: int
    capacity: int  # of a sequence
    pool: tuple[int, int] | None  # the pages, and their size


def _checked_sizes(request: Request) -> _Sizes:
    given, (layout,) = request.named, request.settings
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
    for name, new in zip(_CACHES, _NEW, strict=True):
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
    return _Sizes(layout, batch, entries, heads, tokens, capacity, (first[0], slots) if table else None)


def _check_dtypes(given: Mapping[str, Layout]) -> None:
    k_cache, v_cache, k, v = (given[name].dtype for name in (*_CACHES, *_NEW))
    if k != v or k not in (float16, bfloat16, float32, float64):
        raise TypeError(f"k has dtype {k} and v {v}; they must share one of float16, bfloat16, float32 and float64.")
    if k_cache != v_cache or not (k_cache == k or k_cache.is_fp8):
        raise TypeError(f"k_cache has dtype {k_cache} and v_cache {v_cache}; they must share k's, {k}, or an FP8 one.")


def _check_host_values(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if not on_host:
        return
    sizes = _checked_sizes(request)
    check_host_scales(on_host)
    fewest: Any = 0 if "cu_seqlens" in request.names else sizes.tokens
    if (offsets := on_host.get("cu_seqlens")) is not None:
        lengths.check_offsets("cu_seqlens", offsets, sizes.tokens, "k")
        fewest = np.diff(offsets)
    lengths.check_host_lengths(on_host, fewest, sizes.capacity, sizes.pool, "k_cache")


def _plan(request: Request) -> Program:
    sizes, program = _checked_sizes(request), ProgramBuilder(request, None)
    given = program.named
    if 0 in (*sizes.entries, sizes.capacity, given["k_cache"].layout.size + given["v_cache"].layout.size, sizes.tokens):
        return program.finish("portable")
    for name in [name for name in given if name not in _CACHES]:
        is_overwritten = name in request.overwritten
        view = given[name]
        given[name] = (
            contiguous_copy(program, view, f"keep {name}") if is_overwritten else made_plain(program, view, name)
        )
    scales = {name: per_head_argument(scale_of(program, request, name, sizes.heads)) for name in SCALES}

    arrays = {name: given[name] for name in (*_NEW, *_CACHES)}
    if sizes.layout == "bshd":
        arrays = {name: view.with_moved_axis(-3, -2) for name, view in arrays.items()}
    arrays["lengths"] = given["kv_lengths"].broadcast_to(sizes.entries)
    if table := given.get("page_table"):
        arrays["table"] = table.broadcast_to((*sizes.entries, table.shape[-1]))
    offsets = given.get("cu_seqlens")
    batched = _NEW if offsets else [name for name in arrays if not (sizes.pool and name in _CACHES)]
    views = merge_axes([arrays[name] for name in batched], len(sizes.batch))
    with program.over_batches(views, len(views[0].shape) - 3, 2) as inner:
        arrays |= dict(zip(batched, inner, strict=True))
        _launch(program, arrays, offsets, sizes, scales)
    return program.finish("portable")


def _launch(
    program: ProgramBuilder, arrays: Mapping[str, View], offsets: View | None, sizes: _Sizes, scales: dict[str, Any]
) -> None:
    moved = {name: arrays[name] for name in (*_NEW, *_CACHES)}
    k, narrow = moved["k"], moved["k_cache"].dtype
    vec = CHUNK // k.dtype.itemsize
    vec = vec if all(has_vectors(view, vec) for view in moved.values()) else 1
    cache = Cache(sizes.pool is not None, narrow if narrow.is_fp8 else None)
    plan = Append(tuple(map(StridedAccess.of, moved.values())), cache, vec)
    shape = (*k.shape[:-3], sizes.tokens, sizes.heads, most(k.shape[-1], moved["v"].shape[-1]) // vec)
    arguments = {name: access.argument(view) for (name, view), access in zip(moved.items(), plan.arrays, strict=True)}
    if table := arrays.get("table"):
        assert sizes.pool
        arguments["table"] = table_argument(table.broadcast_to((1, 1, *table.shape)[-3:]), *sizes.pool)
    counts = {
        "lengths": counts_argument(arrays["lengths"]),
        "offsets": counts_argument(offsets),
        "sequences": sizes.entries[0] if offsets else 1,
        "capacity": sizes.capacity,
        "shape": divisors(shape, 4),
        "vectors": math.prod(shape),
    }
    blocks, effort = ceil_div(math.prod(shape), plan.THREADS), Work(bytes_moved=4 * CHUNK * math.prod(shape))
    program.launch("attention.append", plan, blocks, arguments | scales | counts, "append the keys and values", effort)


_APPEND = Operation(
    "append_kv", (*_CACHES, *_NEW, "kv_lengths"), _plan, check_values=_check_host_values, updates=_CACHES
)
