"""`nbkern.attention`, `nbkern.attention_varlen` and their backward passes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbkern.launch.entry import Operation, is_number, run
from nbkern.ops.attention.backward.planner import plan_backward
from nbkern.ops.attention.lengths import OFFSETS, check_host_values
from nbkern.ops.attention.planner import plan_attention
from nbkern.ops.attention.settings import AttentionKeywords
from nbkern.ops.attention.tilings import WIDEST_TO_A_WARP
from nbkern.ops.functions.marked import bind, with_operands
from nbkern.ops.functions.roles import SCORE_MOD
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import HostOperand

_FORWARD_INPUTS, _BACKWARD_INPUTS = ("q", "k", "v"), ("grad_out", "q", "k", "v", "out", "lse")
_LITERALS = int, list, tuple, np.generic  # which a graph freezes
_operation = functools.partial(Operation, keywords=AttentionKeywords, check_values=check_host_values)
_DENSE = _operation("attention", _FORWARD_INPUTS, with_operands(plan_attention))
_VARLEN = _operation("attention_varlen", (*_FORWARD_INPUTS, OFFSETS[0]), with_operands(plan_attention))
_BACKWARD = _operation("attention_backward", _BACKWARD_INPUTS, with_operands(plan_backward))
_VARLEN_BACKWARD = _operation("attention_varlen_backward", (*_BACKWARD_INPUTS, *OFFSETS), with_operands(plan_backward))


def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    causal_align: str | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    page_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    layout: str = "bhsd",
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`softmax((q @ k.mT) * scale + attn_mask) @ v`, as PyTorch's `scaled_dot_product_attention`.

    Args:
        q, k, v: (..., heads, L, dim), (..., key heads, S, dim) and (..., key heads, S, value dim), all float16,
            bfloat16, float32 or float64. Query head h reads key head h // (heads // key heads).
        attn_mask: Broadcasts to (..., heads, L, S). A boolean one keeps where true; a float one is added.
        is_causal: Whether query i sees only the keys up to its diagonal.
        causal_align: The diagonal is j = i for "top_left", and j = i + S - L for "bottom_right". `is_causal`,
            `window` and `score_mod` need it wherever the two could differ.
        scale: Multiplies the scores. By default, 1 / sqrt(dim).
        window: (left, right), the keys kept on each side of the diagonal; None leaves a side unbounded.
        softcap: With c, a scaled score s becomes c * tanh(s / c), before the mask.
        kv_lengths: int32 or int64, each batch entry's count of valid keys, which is then its S.
        page_table: int32 or int64, (..., most pages): each batch entry's pages, in order. It needs `kv_lengths`. `k`
            and `v` are then pools, (pages, key heads, page size, dim) or the same in the other layout.
        k_scale, v_scale: Beside a 16-bit `q`, `k` and `v` may be FP8. These multiply them: a number, or one for each
            key head.
        sinks: (heads,): an unscaled score that joins each row's denominator and lse, and has no value.
        score_mod: A function marked with `@nbkern.score_mod`, called with its operands if it has any. It changes each
            score after the soft cap and before the mask.
        dropout_p: The probability that a weight is dropped after the softmax. The others are divided by 1 - dropout_p.
        seed: Dropout needs it: an integer of 64 bits, or an int64 or uint64 array of one. Which weights are dropped
            depends only on it and on their batch entry, head, query and key.
        layout: "bhsd", or "bshd" for q, k, v and a result that are (..., length, heads, dim).
        return_lse: Whether to give each row's log-sum-exp too, (..., heads, L), in float32 (float64 for float64).
        out: An array of the result's shape and dtype to fill and return. It may be strided, or overlap an input.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        The result, or `(result, lse)`. A row with no key gives zeros, and an lse of -inf.
    """
    further, keywords = None, (is_causal, causal_align, layout, return_lse, _shares_values(k, v))
    if not attn_mask is kv_lengths is page_table is sinks is None:
        further = {"attn_mask": attn_mask, "kv_lengths": kv_lengths, "page_table": page_table, "sinks": sinks}
    return _attend(
        _DENSE,
        (q, k, v),
        out,
        keywords,
        scale,
        window,
        softcap,
        score_mod,
        stream,
        further,
        dropout_p,
        seed,
        k_scale,
        v_scale,
    )


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    is_causal: bool = False,
    causal_align: str | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    page_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`attention` for sequences of different lengths that lie one after another.

    Args:
        q, k, v: (total queries, heads, dim), (total keys, key heads, dim) and (total keys, key heads, value dim).
        cu_seqlens_q, cu_seqlens_k: int32 or int64: where each sequence starts, from 0, then where the last ends.
        max_seqlen_q, max_seqlen_k: Hints, which change nothing.
        kv_lengths: Each sequence's count of valid keys, from its first.
        page_table: (sequences, most pages). `k` and `v` are then pools, (pages, page size, key heads, dim), and
            `cu_seqlens_k` is None.

    The other keywords are `attention`'s.

    Returns:
        The result, (total queries, heads, value dim), or `(result, lse)` with lse (heads, total queries). Queries
        after the last sequence give zeros, and an lse of -inf.
    """
    _check_hints(max_seqlen_q, max_seqlen_k)
    if causal_align is None:
        causal_align = _default_alignment(cu_seqlens_q, cu_seqlens_k, kv_lengths, is_causal, window, score_mod)
    inputs, keywords = (q, k, v, cu_seqlens_q), (is_causal, causal_align, "bshd", return_lse, _shares_values(k, v))
    further = {"cu_seqlens_k": cu_seqlens_k, "kv_lengths": kv_lengths, "page_table": page_table, "sinks": sinks}
    return _attend(
        _VARLEN,
        inputs,
        out,
        keywords,
        scale,
        window,
        softcap,
        score_mod,
        stream,
        further,
        dropout_p,
        seed,
        k_scale,
        v_scale,
    )


def attention_backward(
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    attn_mask: Any = None,
    *,
    grad_lse: Any = None,
    is_causal: bool = False,
    causal_align: str | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    layout: str = "bhsd",
    deterministic: bool = False,
    renormalize: bool = False,
    return_grad_mask: bool = False,
    return_grad_sinks: bool = False,
    return_grad_operands: Sequence[str] = (),
    stream: Any = None,
) -> tuple[Any, ...]:
    """The gradients of `attention`, given that of its result.

    Args:
        grad_out: With the result's shape and dtype.
        out, lse: What `attention(..., return_lse=True)` gave. They may cover more keys than this call has.
        grad_lse: The gradient of the lse, with its shape and dtype, if the loss depends on it.
        deterministic: Whether the same call must give the same bits. Otherwise, on Hopper, dq is summed atomically.
        renormalize: True if `lse` covers just this call's keys. Where it is beyond ±256, and so has lost bits that the
            weights need, they are then totalled again.
        return_grad_mask, return_grad_sinks: Whether to give the gradient of the float `attn_mask`, or of `sinks`, too.
        return_grad_operands: The names of those of `score_mod`'s operands whose gradients to give too.

    The other arguments are those that `attention` was given.

    Returns:
        `(dq, dk, dv)`, then the mask's, the sinks' and the operands' if asked for. Each is new and contiguous, with its
        input's shape and dtype: summed over a group of heads, and over the axes along which the input is broadcast.
    """
    keywords = (
        is_causal,
        causal_align,
        layout,
        False,
        False,
        deterministic,
        renormalize,
        return_grad_mask,
        return_grad_sinks,
        _as_tuple(return_grad_operands),
    )
    inputs = grad_out, q, k, v, out, lse
    further = {"attn_mask": attn_mask, "kv_lengths": kv_lengths, "grad_lse": grad_lse, "sinks": sinks}
    return _attend(
        _BACKWARD, inputs, None, keywords, scale, window, softcap, score_mod, stream, further, dropout_p, seed
    )


def attention_varlen_backward(
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    grad_lse: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    is_causal: bool = False,
    causal_align: str | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,
    renormalize: bool = False,
    return_grad_sinks: bool = False,
    return_grad_operands: Sequence[str] = (),
    stream: Any = None,
) -> tuple[Any, ...]:
    """`attention_backward` for `attention_varlen`. Rows after the last sequence get gradients of zero."""
    _check_hints(max_seqlen_q, max_seqlen_k)
    if causal_align is None:
        causal_align = _default_alignment(cu_seqlens_q, cu_seqlens_k, kv_lengths, is_causal, window, score_mod)
    wanted = False, return_grad_sinks, _as_tuple(return_grad_operands)
    keywords = is_causal, causal_align, "bshd", False, False, deterministic, renormalize, *wanted
    inputs = grad_out, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k
    further = {"kv_lengths": kv_lengths, "grad_lse": grad_lse, "sinks": sinks}
    return _attend(
        _VARLEN_BACKWARD, inputs, None, keywords, scale, window, softcap, score_mod, stream, further, dropout_p, seed
    )


def _attend(
    operation: Operation,
    inputs: tuple[Any, ...],
    out: Any,
    keywords: tuple[Any, ...],
    scale: Any,
    window: Any,
    softcap: Any,
    score_mod: Any,
    stream: Any,
    further: dict[str, Any] | None,
    dropout_p: Any,
    seed: Any,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """A scale or a cap that is a float is a scalar. Anything else is a setting, for the planner to take or refuse."""
    binding, operands = bind(score_mod, SCORE_MOD)
    if isinstance(scale, float):
        operands, scale = {**operands, "scale": scale}, None
    if isinstance(softcap, float):
        operands, softcap = {**operands, "softcap": softcap}, None
    if not k_scale is v_scale is None:
        operands = {**operands, "k_scale": k_scale, "v_scale": v_scale}
    if type(dropout_p) not in (float, int) or dropout_p:
        operands = {**operands, "dropout_p": dropout_p, "seed": seed}
        if isinstance(seed, _LITERALS) and is_number(dropout_p) and dropout_p:
            operation = _with_frozen_seed(operation)
    settings = (scale, tuple(window) if type(window) is list else window, softcap, binding, *keywords)
    return run(operation, inputs, out, settings, stream, further, operands)


def _as_tuple(names: Any) -> Any:
    return tuple(names) if type(names) is list else names


@functools.cache
def _with_frozen_seed(operation: Operation) -> Operation:
    return replace(
        operation,
        capture_refusal="seed is a Python number, so every replay of the graph that is being captured would drop the "
        "same weights. Pass it as a device array, and change that between replays.",
    )


def _shares_values(k: Any, v: Any) -> bool:
    """Whether v is a view of the first columns of wide keys, as in MLA. A planner sees no address."""
    shape = getattr(k, "shape", None)
    if not shape or shape[-1] <= WIDEST_TO_A_WARP:
        return False
    first, second = adopt(k, "k"), adopt(v, "v")
    places = [
        (type(it), it.values.ctypes.data if isinstance(it, HostOperand) else it.address) for it in (first, second)
    ]
    keys, values = first.layout, second.layout
    is_alike = (keys.strides, keys.shape[:-1], keys.byte_swapped) == (
        values.strides,
        values.shape[:-1],
        values.byte_swapped,
    )
    return places[0] == places[1] and is_alike and values.shape[-1] <= keys.shape[-1]


def _check_hints(max_seqlen_q: Any, max_seqlen_k: Any) -> None:
    if max_seqlen_q is max_seqlen_k is None:
        return
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if hint is not None and (isinstance(hint, bool) or not isinstance(hint, int | np.integer) or hint < 0):
            raise ValueError(f"{name} is {hint!r}; it must be an integer, 0 or more, or None. It is never needed.")


def _default_alignment(
    query_offsets: Any, key_offsets: Any, kv_lengths: Any, is_causal: Any, window: Any, score_mod: Any
) -> str | None:
    """One of the two, where one is needed and they agree."""
    is_needed = is_causal is not False or window is not None or score_mod is not None
    may_agree = is_needed and kv_lengths is None and key_offsets is not None
    return "top_left" if may_agree and _are_same(query_offsets, key_offsets) else None


def _are_same(query_offsets: Any, key_offsets: Any) -> bool:
    """As far as can be told without reading the device's memory."""
    if query_offsets is key_offsets:
        return True
    first, second = map(adopt, (query_offsets, key_offsets), OFFSETS)
    if isinstance(first, HostOperand):
        return isinstance(second, HostOperand) and np.array_equal(first.values, second.values)
    return not isinstance(second, HostOperand) and (first.address, first.layout) == (second.address, second.layout)
