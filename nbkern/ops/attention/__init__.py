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
_CHECKED = np.ndarray, list, tuple  # which are surely on the host
_operation = functools.partial(Operation, keywords=AttentionKeywords, check_values=check_host_values)
_DENSE = _operation("attention", _FORWARD_INPUTS, with_operands(plan_attention))
_VARLEN = _operation("attention_varlen", (*_FORWARD_INPUTS, OFFSETS[0]), with_operands(plan_attention))
_UNCHECKED_VARLEN = replace(_VARLEN, updates_out=True)  # bad offsets leave rows, so an `out` on the host is uploaded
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

    See `docs/attention.md`. L is the number of queries, and S the number of keys. Batch axes broadcast, and plain
    (length, dim) matrices are one head. Scores and sums are float32, or float64 for float64. In 16 bits on the tensor
    cores, the weights are rounded to the input type for the product with `v`.

    The same call gives the same bits. A query's last bits can depend on the other queries of its sequence and key head.

    Args:
        q, k, v: (..., heads, L, dim), (..., key heads, S, dim) and (..., key heads, S, value dim), all in float16,
            bfloat16, float32 or float64. Query head h reads key head `h // (heads // key heads)`.
        attn_mask: Broadcasts to (..., heads, L, S). A boolean one keeps the scores where it is true. A float one, in
            float32 or the dtype of `q`, is added. An integer one is refused.
        is_causal: Whether query i sees only the keys up to its diagonal.
        causal_align: The diagonal is `j = i` for "top_left", and `j = i + S - L` for "bottom_right". `is_causal`,
            `window` and `score_mod` need it when L is not S, and with `kv_lengths`.
        scale: Multiplies the scores. By default `1 / sqrt(dim)`. It may be zero or negative.
        window: (left, right), the keys kept on each side of the diagonal. None, not -1, leaves a side unbounded.
        softcap: With c > 0, a scaled score s becomes `c * tanh(s / c)`.
        kv_lengths: Each batch entry's count of valid keys, which is then its S. It is one number, or int32 or int64
            with an axis for each batch axis, where a length of 1 broadcasts.
        page_table: (..., most pages) in int32 or int64, each batch entry's pages in order. It needs `kv_lengths`. `k`
            and `v` are then pools, (pages, key heads, page size, dim) or the same in the other layout. For `attn_mask`,
            S is the most pages times the page size.
        k_scale, v_scale: Beside a 16-bit `q`, `k` and `v` may both be FP8, and these multiply them. Each is a positive
            number, by default 1, or an array with one for each key head.
        sinks: (heads,), a further score in each row, as in GPT-OSS. It is not scaled, capped or masked, and has no
            value, so it joins only the denominator and the lse.
        score_mod: An `nbkern.score_mod` function, called with its operands if it has any.
        dropout_p: The probability that a weight is dropped after the softmax, kept to 31 bits. The others are divided
            by `1 - dropout_p`, and 1 gives zeros. The lse does not change.
        seed: Dropout needs it. It is an integer of 64 bits, or an int64 or uint64 array of one. Which weights are
            dropped depends only on it and on their batch entry, head, query and key.
        layout: "bhsd", or "bshd" for `q`, `k`, `v` and a result that are (..., length, heads, dim).
        return_lse: Whether to return the natural log-sum-exp of each row's final scores too.
        out, stream: As for `nbkern.matmul`.

    Returns:
        (..., heads, L, value dim) in the dtype of `q`, or `(result, lse)`. The lse is a new (..., heads, L) in float32,
        or float64 for float64. A query with no key gives zeros, and an lse of -inf or its sink.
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
    """`nbkern.attention` for sequences of different lengths that are packed one after another.

    Offsets on the host are checked. Bad ones on the device never cause an access outside the arrays, nor bring stale
    memory into a result. That can take a small launch which checks them, and which `out=` mostly saves.

    Args:
        q, k, v: (total queries, heads, dim), (total keys, key heads, dim) and (total keys, key heads, value dim).
        cu_seqlens_q, cu_seqlens_k: Where each sequence starts, from 0, and then where the last ends, in int32 or int64.
            A sequence may be empty, and the last may end short of the total. `is_causal`, `window` and `score_mod` need
            `causal_align` unless these two are the same array, or equal ones on the host.
        max_seqlen_q, max_seqlen_k: Accepted for code that has them. They change nothing.
        kv_lengths: (sequences,), each one's count of valid keys, from its first.
        page_table: (sequences, most pages). `k` and `v` are then pools, (pages, page size, key heads, dim), and
            `cu_seqlens_k` is None.

    The other keywords are those of `nbkern.attention`.

    Returns:
        (total queries, heads, value dim), or `(result, lse)` with an lse of (heads, total queries). Queries after the
        last sequence give zeros, and an lse of -inf.
    """
    _check_hints(max_seqlen_q, max_seqlen_k)
    if causal_align is None:
        causal_align = _default_alignment(cu_seqlens_q, cu_seqlens_k, kv_lengths, is_causal, window, score_mod)
    inputs, keywords = (q, k, v, cu_seqlens_q), (is_causal, causal_align, "bshd", return_lse, _shares_values(k, v))
    further = {"cu_seqlens_k": cu_seqlens_k, "kv_lengths": kv_lengths, "page_table": page_table, "sinks": sinks}
    return _attend(
        _VARLEN if out is None or isinstance(cu_seqlens_q, _CHECKED) else _UNCHECKED_VARLEN,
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
    """The gradients of `nbkern.attention`. Pass the mask and the keywords that the forward call had.

    A query with no key has a zero dq, and a key that no query uses a zero dk and dv. NaN in their rows reaches no
    gradient, except that with sinks such a query's `grad_lse` is used. A NaN in any other row may reach every gradient
    of its key head. A key that only `score_mod` excludes may hold NaN if a score of 0 would be excluded too, but each
    such key is slow.

    On the tensor cores, the weights and the scores' gradient are rounded to the input type. In float16, rows of dq and
    dk that meet a score's gradient beyond 65,504 are summed again with smaller weights, which takes up to twice as
    long.

    Args:
        grad_out: The gradient of the result, with its shape and dtype.
        out, lse: What `attention(..., return_lse=True)` gave. They may cover more keys than this call has, as in ring
            attention. The call then gives its own keys' gradients, and their part of dq.
        grad_lse: The gradient of the lse, with its shape and dtype, if the loss depends on it.
        deterministic: Whether the same call must give the same bits. Otherwise, on Hopper with 16-bit heads of up to
            128, dq is summed atomically.
        renormalize: Says that `lse` covers just this call's keys. An lse beyond ±256, as where a mask of -1e9 covers a
            whole row, has lost bits that the weights need, and such rows are then totalled again. Without it, that
            happens only beside a float mask, in rows whose `lse` is that of this call's keys but for its last bit.
            Other rows use `lse` as given, with no weight above 1. `nbkern.torch` always passes it.
        return_grad_mask: Whether to return the gradient of a float `attn_mask` too. A mask that is broadcast takes
            scratch for the gradient of every score, (..., heads, L, S) in float32 or float64.
        return_grad_sinks: Likewise for `sinks`. If `lse` covers several calls, ask in only one of them.
        return_grad_operands: The names of the operands of `score_mod` whose gradients you want. Each must be an array
            of floats, and takes 280 bytes of scratch for each element, or 2,104 in float64. An infinite or NaN term
            makes its element's gradient NaN.

    Returns:
        `(dq, dk, dv)`, and then the gradients of the mask, the sinks and the operands that were asked for. Each is new
        and contiguous, with its input's shape and dtype. It is summed over a group of heads, and over the axes along
        which the input is broadcast, before it is rounded.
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
    """The gradients of `nbkern.attention_varlen`, with the arguments and results of `nbkern.attention_backward`.

    Rows after the last sequence get gradients of zero, and NaN in them reaches no gradient.
    """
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
