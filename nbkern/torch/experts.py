"""`nbkern.torch.mixture_of_experts`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.experts.training import experts_backward, experts_forward, kept_dtype
from nbkern.ops.gemm.grouped.padding import Padding, padded_rows
from nbkern.ops.gemm.result_types import product_types
from nbkern.plan.layout import Layout
from nbkern.runtime.dtypes import element_type
from nbkern.torch.autocast import narrowed
from nbkern.torch.operators import operator
from nbkern.torch.products import empty_product, uses_tf32
from nbkern.torch.refusals import check_tensors, refuse_second_derivatives

_LAYER = (
    "Tensor x, Tensor experts, Tensor shares, Tensor gate, Tensor? up, Tensor down, "
    "str? activation, ScalarType? dtype, bool? tf32"
)
_TENSORS = 6  # of those, which come first
_DIFFERENTIATED = 0, 2, 3, 4, 5


def mixture_of_experts(
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    activation: str | None = "silu",
    dtype: torch.dtype | None = None,
    tf32: bool | None = None,
) -> Tensor:
    """`nbkern.mixture_of_experts`, with gradients for `x`, the shares and dense weights.

    An expert that no token picks gets zeros, and so does the share of a pick out of range. A weight's gradient has the
    weight's layout. The forward pass saves `3 * hidden + outputs` numbers for each pick, with each expert's picks
    padded to a multiple of 64. In float16 those are float32, and the products TF32.

    Args:
        x, experts, shares, gate_weight, down_weight, activation, dtype: As for `nbkern.mixture_of_experts`.
        up_weight: With None, `gate_weight` is (experts, 2 * hidden, inputs) and holds both, as Transformers'
            `gate_up_proj` does. That saves a product in the backward pass.
        tf32: As for `nbkern.torch.matmul`.
    """
    check_tensors(x=x, experts=experts, shares=shares, gate_weight=gate_weight, down_weight=down_weight)
    if up_weight is not None:
        check_tensors(up_weight=up_weight)
        (up_weight,) = narrowed(up_weight)
    elif gate_weight.ndim != 3 or gate_weight.shape[1] % 2:
        shape = tuple(gate_weight.shape)
        raise ValueError(f"gate_weight has shape {shape}; with no up_weight, it must be (experts, 2 * hidden, inputs).")
    x, gate_weight, down_weight = narrowed(x, gate_weight, down_weight)
    tensors = x, experts, shares, gate_weight, up_weight, down_weight
    if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors):
        return forward_op(*tensors, activation, dtype, tf32)[0]
    return experts_op(*tensors, activation, dtype, tf32)


def _split(x: Tensor, experts: Tensor, shares: Tensor, gate: Tensor, up: Tensor | None, down: Tensor) -> list[Tensor]:
    return [x, experts, shares, *(gate.tensor_split(2, 1) if up is None else (gate, up)), down]


def _keywords(layer: Sequence[Any]) -> dict[str, Any]:
    x, _, _, gate, *_, dtype, tf32 = layer
    return {"dtype": dtype, "tf32": uses_tf32(tf32, x, gate)}


def _matrices(layer: Sequence[Any]) -> dict[str, Tensor]:
    x, _, _, gate, up, down = layer[:_TENSORS]
    return {"x": x, "gate_weight": gate, "up_weight": gate if up is None else up, "down_weight": down}


@operator("mixture_of_experts", schema=f"({_LAYER}) -> Tensor")
def experts_op(*layer: Any) -> Tensor:
    return nbkern.mixture_of_experts(*_split(*layer[:_TENSORS]), activation=layer[_TENSORS], **_keywords(layer))


@experts_op.register_fake
def _experts_result(*layer: Any) -> Tensor:
    x, *_, down, _, dtype, _ = layer
    return empty_product((*x.shape[:-1], down.shape[1]), dtype, **_matrices(layer))


@operator("experts_forward", schema=f"({_LAYER}) -> (Tensor, Tensor, Tensor, Tensor)")
def forward_op(*layer: Any) -> tuple[Tensor, ...]:
    return experts_forward(*_split(*layer[:_TENSORS]), activation=layer[_TENSORS], **_keywords(layer))


@forward_op.register_fake
def _forward_results(*layer: Any) -> tuple[Tensor, ...]:
    _, experts, *_, down, _, dtype, _ = layer
    layouts = {name: Layout.contiguous((), element_type(it.dtype, name)) for name, it in _matrices(layer).items()}
    kept = getattr(torch, kept_dtype(product_types(layouts, None, dtype)[0]).name)
    result, picks, (count, outputs, width) = _experts_result(*layer), experts.numel(), down.shape
    return (
        result,
        result.new_empty((padded_rows(picks, count), 3 * width), dtype=kept),
        result.new_empty((padded_rows(picks, count), outputs), dtype=kept),
        result.new_empty(Padding.length(picks, count), dtype=torch.int32),
    )


@operator(
    "experts_backward",
    schema=f"(Tensor grad, Tensor hidden, Tensor by_pick, Tensor order, bool[] wanted, {_LAYER}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def backward_op(grad: Tensor, hidden: Tensor, by_pick: Tensor, order: Tensor, wanted: Any, *layer: Any) -> Any:
    """Those that are not wanted are empty."""
    kept = hidden, by_pick, order
    made = iter(experts_backward(grad, *kept, *layer[:_TENSORS], wanted=tuple(wanted), **_keywords(layer)))
    return tuple(next(made) if is_wanted else hidden.new_empty(0) for is_wanted in wanted)


@backward_op.register_fake
def _backward_results(grad: Tensor, hidden: Tensor, by_pick: Tensor, order: Tensor, wanted: Any, *layer: Any) -> Any:
    def gradient(operand: Tensor, is_weight: bool) -> Tensor:
        if is_weight and operand.stride(1) == 1 < operand.stride(2):
            return gradient(operand.mT, False).mT
        return hidden.new_empty(operand.shape, dtype=operand.dtype)

    pairs = zip(_DIFFERENTIATED, wanted, strict=True)
    return tuple(gradient(layer[at], at > 2) if is_wanted else hidden.new_empty(0) for at, is_wanted in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    kept = output[1:] if isinstance(output, tuple) else ()
    ctx.settings = inputs[_TENSORS:]
    ctx.save_for_backward(*inputs[:_TENSORS], *kept)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)  # else each step would fill as much again with zeros


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    """A transform can hide that gradients will be needed, and the forward pass has then kept nothing."""
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    layer = *saved[:_TENSORS], *ctx.settings
    if grad is None:
        return (None,) * len(layer)
    kept = saved[_TENSORS:] or forward_op(*layer)[1:]
    grad_x, *others = backward_op(grad, *kept, [needs[at] for at in _DIFFERENTIATED], *layer)
    return tuple(it if needs[at] else None for at, it in enumerate((grad_x, None, *others))) + (None,) * len(
        ctx.settings
    )


experts_op.register_gradient(_save, _backward)
forward_op.register_gradient(_save, _backward)
refuse_second_derivatives(backward_op, "a mixture of experts")
