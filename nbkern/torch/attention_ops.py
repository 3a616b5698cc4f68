"""Attention's custom operations. Each serves `attention` and, given offsets, `attention_varlen`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.functions.marked import MarkedFunction
from nbkern.torch.functions import ResultKeepingOperator, Values
from nbkern.torch.operators import operator
from nbkern.torch.products import home_of
from nbkern.torch.refusals import refuse_second_derivatives

# What all the operations take after q, k and v.
ARRAYS = (
    "Tensor? attn_mask, Tensor? sinks, Tensor? seed, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
)
SETTINGS = (
    "bool is_causal, str? causal_align, float? scale, SymInt? left, SymInt? right, float? softcap, float dropout_p, "
    "str layout"
)
_MASK, _SINKS, _FIRST_SETTING = 3, 4, 9  # among the forward operation's inputs
_BIASES = {_MASK: "return_grad_mask", _SINKS: "return_grad_sinks"}
_BACKWARD_INPUTS = (
    f"Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {ARRAYS}, {SETTINGS}, Tensor? grad_lse"
)


def call_either(dense: Any, varlen: Any, operands: tuple[Tensor, ...], others: tuple[Any, ...], **keywords: Any) -> Any:
    mask, sinks, seed, kv_lengths, query_offsets, key_offsets = others[:6]
    is_causal, causal_align, scale, left, right, softcap, dropout_p, layout = others[6:]
    keywords |= {
        "is_causal": is_causal,
        "causal_align": causal_align,
        "scale": scale,
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap,
        "kv_lengths": kv_lengths,
        "sinks": sinks,
        "dropout_p": dropout_p,
        "seed": seed,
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


def _gradients(inputs: tuple[Any, ...], **keywords: Any) -> Any:
    # Read here, and not while tracing, so that compiled code obeys it too.
    deterministic = torch.are_deterministic_algorithms_enabled()
    keywords |= {"grad_lse": inputs[-1], "deterministic": deterministic, "renormalize": True}
    dense, varlen = nbkern.attention_backward, nbkern.attention_varlen_backward
    return call_either(dense, varlen, inputs[:6], inputs[6:-1], **keywords)


@operator("attention_backward", schema=f"({_BACKWARD_INPUTS}) -> (Tensor, Tensor, Tensor)")
def attention_backward_op(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _gradients(inputs)


@attention_backward_op.register_fake
def _attention_gradients(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(grad_out.new_empty(x.shape) for x in (q, k, v))


@operator(
    "attention_bias_backward",
    schema=f"({_BACKWARD_INPUTS}, bool of_mask, bool of_sinks) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def bias_backward_op(*inputs: Any) -> tuple[Tensor, ...]:
    """With the gradients of the mask and of the sinks. One that is not wanted is empty."""
    wanted = dict(zip(_BIASES.values(), inputs[-2:], strict=True))
    dq, dk, dv, *further = _gradients(inputs[:-2], **{name: True for name, it in wanted.items() if it})
    return dq, dk, dv, *[further.pop(0) if it else dq.new_empty(0) for it in wanted.values()]


@bias_backward_op.register_fake
def _bias_gradients(grad_out: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    further = (
        grad_out.new_empty(bias.shape, dtype=bias.dtype) if is_wanted else grad_out.new_empty(0)
        for bias, is_wanted in zip(inputs[5:7], inputs[-2:], strict=True)
    )
    return *(grad_out.new_empty(x.shape) for x in inputs[:3]), *further


def _aligned(is_causal: bool, causal_align: str | None, *settings: Any) -> tuple[Any, ...]:
    """The forward pass took no alignment only if the two agree, which copies of the offsets would no longer show."""
    return is_causal, causal_align or "top_left", *settings


def _backward_inputs(grad_out: Any, grad_lse: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *others: Any) -> Any:
    """`others` are the lse, the arrays and the settings."""
    if grad_out is None:  # the values have no part in the lse, whatever they hold
        v, out = v.new_zeros(v.shape), out.new_zeros(out.shape)
        grad_out = out
    return grad_out, q, k, v, out, *others, grad_lse


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = _aligned(*inputs[_FIRST_SETTING:])
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:_FIRST_SETTING])
    ctx.set_materialize_grads(False)  # else each step would fill an lse with zeros


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad_out is grad_lse is None:
        return (None,) * len(ctx.needs_input_grad)
    inputs = _backward_inputs(grad_out, grad_lse, *ctx.saved_tensors, *ctx.settings)
    if any(wanted := ctx.needs_input_grad[_MASK : _SINKS + 1]):
        made = bias_backward_op(*inputs, *wanted)
        grads = *made[:3], *(it if is_wanted else None for it, is_wanted in zip(made[3:], wanted, strict=True))
    else:
        grads = attention_backward_op(*inputs)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


attention_op.register_gradient(_save, _backward)
refuse_second_derivatives(attention_backward_op, "attention")
refuse_second_derivatives(bias_backward_op, "attention")


def _modified(values: Values, marked: MarkedFunction, *settings: Any) -> list[Tensor]:
    """The values are q, k, v, the arrays and the function's operands."""
    others, mod = (*values[3:_FIRST_SETTING], *settings), _bound(marked, values[_FIRST_SETTING:])
    dense, varlen = nbkern.attention, nbkern.attention_varlen
    return list(call_either(dense, varlen, tuple(values[:3]), others, score_mod=mod, return_lse=True))


def _modified_results(values: Values, marked: MarkedFunction, *settings: Any) -> list[Tensor]:
    return list(attention_results(*values[:_FIRST_SETTING], *settings))


def _modified_gradients(
    values: Values, grads: Values, wanted: Sequence[int], marked: MarkedFunction, *settings: Any
) -> list[Tensor]:
    *operands, out, lse = values[_FIRST_SETTING:]
    inputs = _backward_inputs(*grads, *values[:3], out, lse, *values[3:_FIRST_SETTING], *_aligned(*settings))
    keywords = {name: True for at, name in _BIASES.items() if at in wanted}
    names = [marked.signature.names[at - _FIRST_SETTING] for at in wanted if at >= _FIRST_SETTING]
    made = _gradients(inputs, score_mod=_bound(marked, operands), return_grad_operands=names, **keywords)
    return [*(made[at] for at in wanted if at < _MASK), *made[_MASK:]]


def _bound(marked: MarkedFunction, operands: Values) -> Any:
    return marked(**dict(zip(marked.signature.names, operands, strict=True)))


score_mod_attention_op = ResultKeepingOperator(
    "score_mod_attention",
    f"str function, {SETTINGS}",
    1,
    _modified,
    _modified_results,
    _modified_gradients,
)
