"""`nbkern.torch.mlp` and `gated_linear`.

A hidden layer that trains is two operations, joined by the activation's arguments. So the second one's backward pass
takes the activation's gradient in its product's epilogue, and makes the hidden values again there.
"""

from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.layers.hidden import hidden_and_sums, through_gate, through_hidden
from nbkern.torch.autocast import narrowed
from nbkern.torch.layers import as_rows, gradients_of_linear, linear_op
from nbkern.torch.operators import operator
from nbkern.torch.products import empty_product, home_of, shaped_as, uses_tf32
from nbkern.torch.refusals import check_optional_tensors, check_tensors, refuse_second_derivatives
from nbkern.torch.sums import summed_to

_SETTINGS = "str? activation, ScalarType? dtype, bool? tf32"


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    *,
    activation: str | None = "silu",
    dtype: torch.dtype | None = None,
    tf32: bool | None = None,
) -> Tensor:
    """`nbkern.gated_linear`, with gradients for `x` and both weights.

    The backward pass makes the products again, so only the operands are saved. `tf32` is as for `nbkern.torch.matmul`.
    """
    check_tensors(x=x, gate_weight=gate_weight, up_weight=up_weight)
    hidden: Tensor = gated_linear_op(*narrowed(x, gate_weight, up_weight), activation, dtype, tf32)
    return hidden


def mlp(
    x: Tensor,
    weight0: Tensor,
    weight1: Tensor,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    *,
    activation: str | None = "relu",
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    tf32: bool | None = None,
) -> Tensor:
    """`nbkern.mlp`, with gradients for all six tensors.

    In training it saves the activation's argument, and rounds the hidden values to the matrices' dtype, as PyTorch
    does. `tf32` is as for `nbkern.torch.matmul`.
    """
    check_tensors(x=x, weight0=weight0, weight1=weight1)
    check_optional_tensors(bias0=bias0, bias1=bias1, residual=residual)
    x, weight0, weight1 = narrowed(x, weight0, weight1)
    settings = activation, dtype, tf32
    if not _trains(x, weight0, weight1, bias0, bias1, residual):
        result: Tensor = mlp_op(x, weight0, weight1, bias0, bias1, residual, *settings)
        return result
    if not _trains(x, weight0, bias0):
        hidden = linear_op(x, weight0, bias0, None, activation, None, tf32)
        result = linear_op(hidden, weight1, bias1, residual, None, dtype, tf32)
        return result
    hidden, argument = hidden_op(x, weight0, bias0, activation, tf32)
    return _after_hidden(hidden, argument, None, weight1, bias1, residual, *settings)


def gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """`linear(gated_linear(x))`, which keeps the two sums and so makes no product again."""
    x, gate_weight, up_weight, weight = narrowed(x, gate_weight, up_weight, weight)
    if not _trains(x, gate_weight, up_weight):
        hidden = gated_linear_op(x, gate_weight, up_weight, activation, None, None)
        result: Tensor = linear_op(hidden, weight, bias, None, None, None, None)
        return result
    hidden, gate, up = gated_hidden_op(x, gate_weight, up_weight, activation, None)
    return _after_hidden(hidden, gate, up, weight, bias, None, activation, None, None)


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors)


def _after_hidden(hidden: Tensor, *others: Any) -> Tensor:
    result: Tensor = after_hidden_op(hidden.detach(), *others)
    return result


def _empty_rows(x: Tensor, weight: Tensor, dtype: torch.dtype | None, *others: Tensor) -> Tensor:
    matrices = {str(at): it for at, it in enumerate((x, weight, *others))}
    return empty_product((*x.shape[:-1], weight.shape[0]), dtype, **matrices)


@operator("mlp", schema=f"(Tensor x, Tensor a, Tensor b, Tensor? c, Tensor? d, Tensor? skip, {_SETTINGS}) -> Tensor")
def mlp_op(x: Tensor, weight0: Tensor, *others: Any) -> Tensor:
    *arrays, residual, activation, dtype, tf32 = others
    keywords = {"activation": activation, "residual": residual, "dtype": dtype, "tf32": uses_tf32(tf32, x, weight0)}
    return nbkern.mlp(x, weight0, *arrays, **keywords)


mlp_op.register_fake(lambda x, weight0, weight1, *others: _empty_rows(x, weight1, others[-2], weight0))


@operator("gated_linear", schema=f"(Tensor x, Tensor gate_weight, Tensor up_weight, {_SETTINGS}) -> Tensor")
def gated_linear_op(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: Any, dtype: Any, tf32: Any
) -> Tensor:
    tf32 = uses_tf32(tf32, x, gate_weight)
    return nbkern.gated_linear(x, gate_weight, up_weight, activation=activation, dtype=dtype, tf32=tf32)


gated_linear_op.register_fake(lambda x, gate, up, _, dtype, __: _empty_rows(x, gate, dtype, up))


@operator("gate_backward")
def gate_backward_op(
    grad: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str | None, tf32: bool | None
) -> tuple[Tensor, Tensor]:
    return through_gate(grad, x, (gate_weight, up_weight), activation, uses_tf32(tf32, x, gate_weight))


gate_backward_op.register_fake(lambda grad, x, gate, *_: tuple(_empty_rows(x, gate, grad.dtype) for _ in range(2)))


@operator("hidden")
def hidden_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, tf32: bool | None
) -> tuple[Tensor, Tensor]:
    return hidden_and_sums(x, (weight,), bias, activation, uses_tf32(tf32, x, weight))


hidden_op.register_fake(lambda x, weight, *_: tuple(_empty_rows(x, weight, None) for _ in range(2)))


@operator("gated_hidden")
def gated_hidden_op(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str | None, tf32: bool | None
) -> tuple[Tensor, Tensor, Tensor]:
    return hidden_and_sums(x, (gate_weight, up_weight), None, activation, uses_tf32(tf32, x, gate_weight))


gated_hidden_op.register_fake(lambda x, gate, up, *_: tuple(_empty_rows(x, gate, None, up) for _ in range(3)))


@operator(
    "after_hidden",
    schema=f"(Tensor hidden, Tensor a, Tensor? b, Tensor weight, Tensor? bias, Tensor? skip, {_SETTINGS}) -> Tensor",
)
def after_hidden_op(
    hidden: Tensor, _: Tensor, __: Any, weight: Tensor, bias: Any, residual: Any, *settings: Any
) -> Tensor:
    tf32 = uses_tf32(settings[2], hidden, weight)
    return nbkern.linear(hidden, weight, bias, residual=residual, dtype=settings[1], tf32=tf32)


after_hidden_op.register_fake(lambda hidden, _, __, weight, *others: _empty_rows(hidden, weight, others[-2]))


@operator("hidden_backward")
def hidden_backward_op(
    grad: Tensor, weight: Tensor, first: Tensor, second: Tensor | None, activation: str | None, tf32: bool | None
) -> list[Tensor]:
    sums = (first,) if second is None else (first, second)
    return list(through_hidden(grad, weight.mT, sums, activation, uses_tf32(tf32, grad, weight)))


@hidden_backward_op.register_fake
def _hidden_gradients(grad: Tensor, weight: Tensor, first: Tensor, second: Tensor | None, *_: Any) -> list[Tensor]:
    return [
        home_of(grad, weight, first).new_empty(first.shape, dtype=first.dtype)
        for _ in range(2 if second is None else 3)
    ]


def _save_three(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.activation, ctx.tf32 = inputs[3], inputs[-1]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3])


def _hidden_backward(ctx: Any, _: None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    (x, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
    if grad is None:
        return (None,) * len(needs)
    return *gradients_of_linear(as_rows(grad), x, weight, bias, needs[:3], ctx.tf32), None, None


def _gated_hidden_backward(ctx: Any, _: None, *grads: Any) -> tuple[Tensor | None, ...]:
    (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_x, of_weights = None, list[Tensor | None]([None, None])
    for at, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
        if grad is not None:
            of_weights[at] = gradients_of_linear(
                as_rows(grad), x, weight, None, (False, needs[at + 1], False), ctx.tf32
            )[1]
            if needs[0]:
                grad_x = linear_op(as_rows(grad), weight.mT, None, grad_x, None, x.dtype, ctx.tf32)
    return None if grad_x is None else shaped_as(x, grad_x), *of_weights, *[None] * (len(needs) - 3)


def _gated_linear_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    grads = (None, None) if grad is None else gate_backward_op(grad, *ctx.saved_tensors, ctx.activation, ctx.tf32)
    return _gated_hidden_backward(ctx, None, *grads)


def _save_after_hidden(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *saved, residual, ctx.activation, _, ctx.tf32 = inputs
    ctx.residual = None if residual is None else (residual.shape, residual.dtype)
    ctx.save_for_backward(*saved)


def _after_hidden_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (first, second, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
    hidden, of_first, *of_second = hidden_backward_op(grad, weight, first, second, ctx.activation, ctx.tf32)
    _, grad_weight, grad_bias = gradients_of_linear(as_rows(grad), hidden, weight, bias, (False, *needs[3:5]), ctx.tf32)
    grad_residual = summed_to(grad, *ctx.residual) if needs[5] else None
    return None, of_first, *(of_second or [None]), grad_weight, grad_bias, grad_residual, None, None, None


gated_linear_op.register_gradient(_save_three, _gated_linear_backward)
hidden_op.register_gradient(_save_three, _hidden_backward)
gated_hidden_op.register_gradient(_save_three, _gated_hidden_backward)
after_hidden_op.register_gradient(_save_after_hidden, _after_hidden_backward)
refuse_second_derivatives(gate_backward_op, "gated_linear")
refuse_second_derivatives(hidden_backward_op, "mlp")
