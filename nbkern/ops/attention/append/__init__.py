"""`nbkern.append_kv` and `nbkern.rope_and_append`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.attention.append.checks import CACHES, NEW, check_host_values
from nbkern.ops.attention.append.planner import plan_append

_APPEND, _ROPE_AND_APPEND = (
    Operation(name, (*CACHES, *inputs, "kv_lengths"), plan_append, check_values=check_host_values, updates=CACHES)
    for name, inputs in (("append_kv", NEW), ("rope_and_append", ("q", *NEW, "cos", "sin")))
)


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
    """Writes new keys and values into a cache, in place, in the slots that end at `kv_lengths`.

    Lengths and tables on the host are checked. On the device, a write before the first slot, beyond the cache or to a
    page out of range is dropped.

    Args:
        k_cache, v_cache: What `nbkern.attention` will take as `k` and `v`, in the new arrays' dtype or in FP8.
        k, v: (..., key heads, L, dim) and (..., key heads, L, value dim), in float16, bfloat16, float32 or float64.
        kv_lengths: Each sequence's count of keys, including the new ones, in int32 or int64.
        page_table: (..., most pages). The caches are then pools of pages.
        cu_seqlens: Where each sequence's new keys start, and then where the last end. `k` and `v` are then (total, key
            heads, dim), and the caches are "bshd" whatever `layout` says.
        k_scale, v_scale: A number, or one for each key head. An FP8 cache stores `k / k_scale`, saturating.
        layout: "bhsd", or "bshd" for arrays that are (..., length, key heads, dim).
        stream: As for `nbkern.matmul`.
    """
    further, scales = {"page_table": page_table, "cu_seqlens": cu_seqlens}, {"k_scale": k_scale, "v_scale": v_scale}
    run(_APPEND, (k_cache, v_cache, k, v, kv_lengths), None, (layout, False), stream, further, scales)


def rope_and_append(
    k_cache: Any,
    v_cache: Any,
    q: Any,
    k: Any,
    v: Any,
    cos: Any,
    sin: Any,
    kv_lengths: Any,
    *,
    interleaved: bool = False,
    page_table: Any = None,
    cu_seqlens: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    layout: str = "bhsd",
    stream: Any = None,
) -> Any:
    """`nbkern.rope` of `q` and `k`, and then `nbkern.append_kv`, in one launch.

    A token's position is its slot in the cache. On the device, a position beyond the tables gives zeros, and so does a
    token in no sequence.

    Args:
        q: Like `k`, with as many heads or more.
        cos, sin, interleaved: As for `nbkern.rope`.
        k_cache, v_cache, k, v, kv_lengths, page_table, cu_seqlens, k_scale, v_scale, layout, stream: As for
            `nbkern.append_kv`.

    Returns:
        The turned `q`.
    """
    further, scales = {"page_table": page_table, "cu_seqlens": cu_seqlens}, {"k_scale": k_scale, "v_scale": v_scale}
    inputs = k_cache, v_cache, q, k, v, cos, sin, kv_lengths
    return run(_ROPE_AND_APPEND, inputs, None, (layout, interleaved), stream, further, scales)
