"""Attention's custom operations. One pair serves `attention` and, given offsets, `attention_varlen`."""

from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.torch.operators import operator
from nbkern.torch.products import home_of
from nbkern.torch.refusals import UnsupportedError, refuse_second_derivatives

# What both operations take after their floating-point operands.
ARRAYS = "Tensor? attn_mask, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
SETTINGS = "bool is_causal, str? causal_align, float? scale, SymInt? left, SymInt? right, float? softcap, str layout"
_FIRST_SETTING = 7  # among the forward operation's inputs
_GRAD_LSE = 17  # among the backward operation's, unless the dispatcher has left it out


def call_either(dense: Any, varlen: Any, operands: tuple[Tensor, ...], others: tuple[Any, ...], **keywords: Any) -> Any:
    mask, kv_lengths, query_offsets, key_offsets, is_causal, causal_align, scale, left, right, softcap, layout = others
    keywords |= {
        "is_causal": is_causal,
        "causal_align": causal_align,
        "scale": scale,
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap,
        "kv_lengths": kv_lengths,
    }
    if query_offsets is None:
        return dense(*operands, mask, layout=layout, **keywords)
    return varlen(*operands, query_offsets, key_offsets, **keywords)


@operator(
    "attention",
    schema=f"(Tensor q, Tensor k, Tensor v, {ARRAYS}, {SETTINGS}) -> (Tensor, Tensor)",
)
def attention_op(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return call_either(nbkern.attention, nbkern.attention_varlen, (q, k, v), others, return_lse=True)


@attention_op.register_fake
def attention_results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    rows = (1, *q.shape)[-3:-1] if max(q.ndim, k.ndim, v.ndim) > 2 else q.shape[:1]
    by_head = rows[::-1] if others[-1] == "bshd" else rows
    home = home_of(q, k, v)
    out = home.new_empty((*batch, *rows, v.shape[-1]))
    return out, home.new_empty((*batch, *by_head), dtype=torch.promote_types(q.dtype, torch.float32))


@operator(
    "attention_backward",
    schema=f"(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {ARRAYS}, {SETTINGS},"
    " Tensor? grad_lse=None) -> (Tensor, Tensor, Tensor)",
)
def attention_backward_op(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    # Read here, and not while tracing, so that compiled code obeys it too.
    deterministic = torch.are_deterministic_algorithms_enabled()
    dense, varlen = nbkern.attention_backward, nbkern.attention_varlen_backward
    operands, others, grad_lse = inputs[:6], inputs[6:_GRAD_LSE], inputs[_GRAD_LSE] if inputs[_GRAD_LSE:] else None
    return call_either(
        dense, varlen, operands, others, grad_lse=grad_lse, deterministic=deterministic, renormalize=True
    )


@attention_backward_op.register_fake
def _attention_gradients(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(grad_out.new_empty(x.shape) for x in (q, k, v))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    is_causal, causal_align, *settings = inputs[_FIRST_SETTING:]
    # The forward pass took no alignment only if the two agree, which copies of the offsets would no longer show.
    ctx.settings = (is_causal, causal_align or "top_left", *settings)
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:_FIRST_SETTING])
    ctx.set_materialize_grads(False)  # else each step would fill an lse with zeros


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[3]:
        raise UnsupportedError("nbkern does not compute the gradient of attn_mask.")
    grads: tuple[Tensor, ...] = ()
    if grad_out is not None:
        grads = attention_backward_op(grad_out, *ctx.saved_tensors, *ctx.settings, grad_lse)
    elif grad_lse is not None:  # the values have no part in the lse, whatever they hold
        q, k, v, out, *others = ctx.saved_tensors
        v, out = v.new_zeros(v.shape), out.new_zeros(out.shape)
        grads = attention_backward_op(out, q, k, v, out, *others, *ctx.settings, grad_lse)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


attention_op.register_gradient(_save, _backward)
refuse_second_derivatives(attention_backward_op, "attention")
