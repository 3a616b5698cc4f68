"""`nbkern.torch.attention`, `attention_varlen` and `scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from nbkern.ops.functions.marked import parts_of
from nbkern.ops.functions.roles import SCORE_MOD
from nbkern.torch.attention_ops import attention_op, score_mod_attention_op
from nbkern.torch.autocast import narrowed, widened
from nbkern.torch.functions import checked
from nbkern.torch.refusals import UnsupportedError, check_tensors

Window = tuple[int | None, int | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    causal_align: str | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    sinks: Tensor | None = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    seed: Tensor | int | None = None,
    layout: str = "bhsd",
    return_lse: bool = False,
) -> Any:
    """`nbkern.attention`, with gradients for `q`, `k`, `v`, a float mask, the sinks and the operands of `score_mod`.

    Gradients flow through the lse too, so results for parts of the keys can be merged by it, as in ring attention.
    Without a `seed`, dropout draws one with `torch.randint` on the device of `q`. It takes no paged or FP8 cache.
    """
    check_tensors(q=q, k=k, v=v)
    q, k, v = narrowed(q, k, v)
    if attn_mask is not None:
        check_tensors(attn_mask=attn_mask)
        attn_mask = widened(attn_mask, q)
    settings = _settings(is_causal, causal_align, scale, window, softcap, dropout_p, layout)
    arrays = q, k, v, attn_mask, _checked(sinks), _seed(q, dropout_p, seed), _counts(kv_lengths), None, None
    out, lse = _attend(arrays, score_mod, settings)
    return (out, lse) if return_lse else out


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    is_causal: bool = False,
    causal_align: str | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    sinks: Tensor | None = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    seed: Tensor | int | None = None,
    return_lse: bool = False,
) -> Any:
    """`nbkern.attention_varlen`, with gradients and dropout as in `nbkern.torch.attention`."""
    check_tensors(q=q, k=k, v=v)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError("cu_seqlens_q or cu_seqlens_k is None; both must be given.")
    counts = (_counts(kv_lengths), _counts(cu_seqlens_q), _counts(cu_seqlens_k))
    settings = _settings(is_causal, causal_align, scale, window, softcap, dropout_p, "bshd")
    arrays = *narrowed(q, k, v), None, _checked(sinks), _seed(q, dropout_p, seed), *counts
    out, lse = _attend(arrays, score_mod, settings)
    return (out, lse) if return_lse else out


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes the place of `torch.nn.functional.scaled_dot_product_attention`. A float mask gets a gradient too.

    Args:
        query, key, value, dropout_p, scale: As in PyTorch.
        attn_mask: A tensor, or PyTorch's `causal_lower_right` or `causal_upper_left`.
        is_causal: As in PyTorch, the diagonal starts at the top left. It combines with a mask.
        enable_gqa: Whether `key` and `value` may have fewer heads than `query`. If their own numbers of heads differ,
            they are copied to the least common multiple.
    """
    check_tensors(query=query, key=key, value=value)
    align = "top_left"
    if type(attn_mask).__name__ == "CausalBias":  # a tensor whose elements mean nothing
        if is_causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is True; give only one of them.")
        align = "bottom_right" if attn_mask.variant.name == "LOWER_RIGHT" else "top_left"
        attn_mask, is_causal = None, True
    q, k, v = _with_matching_heads(query, key, value, enable_gqa)
    return attention(q, k, v, attn_mask, is_causal=is_causal, causal_align=align, scale=scale, dropout_p=dropout_p)


def _attend(arrays: tuple[Tensor | None, ...], score_mod: Any, settings: tuple[Any, ...]) -> Any:
    if score_mod is None:
        return attention_op(*arrays, *settings)
    marked, operands = parts_of(score_mod, SCORE_MOD)
    return score_mod_attention_op([*arrays, *checked(operands.items())], marked.key, *settings)


def _with_matching_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch broadcasts a single head of any of the three, and groups heads only on request."""
    heads, key_heads, value_heads = [x.size(-3) if x.ndim > 2 else 1 for x in (q, k, v)]
    if key_heads == 1 and value_heads != 1:
        k, key_heads = k.expand(*k.shape[:-3], value_heads, -1, -1), value_heads
    elif value_heads == 1 and key_heads != 1:
        v = v.expand(*v.shape[:-3], key_heads, -1, -1)
    elif key_heads != value_heads and enable_gqa:
        if 0 in (key_heads, value_heads) or heads % key_heads or heads % value_heads:
            raise ValueError(
                f"key has {key_heads} heads and value has {value_heads}; each must divide query's {heads}."
            )
        key_heads = math.lcm(key_heads, value_heads)  # the kernels pair each key head with one value head
        k, v = (x if x.size(-3) == key_heads else x.repeat_interleave(key_heads // x.size(-3), -3) for x in (k, v))
    if heads == 1 and key_heads != 1:
        q = q.expand(*q.shape[:-3], key_heads, -1, -1)
    elif heads != key_heads and key_heads != 1 and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {key_heads}; to share keys, pass enable_gqa=True.")
    return q, k, v


def _settings(
    is_causal: Any, causal_align: Any, scale: Any, window: Any, softcap: Any, dropout_p: Any, layout: Any
) -> tuple[Any, ...]:
    if isinstance(scale, Tensor):
        _refuse_learned("scale", scale)
    if isinstance(softcap, Tensor):
        _refuse_learned("softcap", softcap)
    return is_causal, causal_align, scale, *_bounds(window), softcap, dropout_p, layout


def _checked(sinks: Tensor | None) -> Tensor | None:
    if sinks is not None:
        check_tensors(sinks=sinks)
    return sinks


def _seed(q: Tensor, dropout_p: Any, given: Any) -> Tensor | None:
    """PyTorch itself draws it, on the device. So checkpointing, compiling and graphs treat it as any random tensor."""
    if not dropout_p:
        return None
    if given is None:
        return torch.randint(2**63 - 1, (), dtype=torch.int64, device=q.device)
    if type(given) is int and 2**63 <= given < 2**64:
        given -= 2**64
    return _counts(given)


def _refuse_learned(name: str, number: Tensor) -> None:
    """The dispatcher would take its value, and drop its gradient in silence."""
    check_tensors(**{name: number})
    if number.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires gradients, and nbkern does not compute its gradient; pass a number. For a learned scale, "
            "multiply q by it."
        )


def _bounds(window: Any) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"window is {window!r}; it must be (left, right), each an integer or None.")
    return window[0], window[1]


def _counts(given: Any) -> Tensor | None:
    """A list or a number becomes a host tensor, whose values nbkern checks."""
    return given if given is None or isinstance(given, Tensor) else torch.tensor(given, device="cpu")
