"""`nbkern.torch.linear`."""

from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.layers.functions import through_activation
from nbkern.ops.layers.gradients import linear_gradients
from nbkern.ops.packed import PackedWeight
from nbkern.torch.autocast import narrowed
from nbkern.torch.fp8 import fp8_linear
from nbkern.torch.operators import is_unobserved, operator
from nbkern.torch.packed import packed_linear
from nbkern.torch.products import empty_product, gradient_of, home_of, shaped_as, uses_tf32
from nbkern.torch.refusals import check_tensors, refuse_second_derivatives
from nbkern.torch.sums import summed_to

Gradients = list[Tensor | None]  # of x, the weight and the bias


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    tf32: bool | None = None,
    fp8: bool = False,
) -> Tensor:
    """`nbkern.linear`, with gradients for `x`, `weight`, `bias` and `residual`.

    With an activation, the backward pass makes the product again, so only the operands are saved.

    Args:
        x, weight, bias, activation, residual, dtype: As for `nbkern.linear`. A packed weight gets no gradient.
        tf32: As for `nbkern.torch.matmul`.
        fp8: Whether the operands of all three products are rounded to FP8: see `docs/scaled.md`.
    """
    check_tensors(x=x)
    if not isinstance(weight, PackedWeight):
        check_tensors(weight=weight)
    if bias is not None:
        check_tensors(bias=bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be {tuple(weight.shape[:1])}.")
    if residual is not None:
        check_tensors(residual=residual)
    if fp8:
        if isinstance(weight, PackedWeight):
            raise TypeError("weight is packed; with fp8=True, it must be a tensor.")
        x, weight = narrowed(x, weight)
        return fp8_linear(x, weight, bias, residual, activation, dtype)
    if isinstance(weight, PackedWeight):
        return packed_linear(*narrowed(x), weight, bias, residual, activation, dtype)
    return linear_op(*narrowed(x, weight), bias, residual, activation, dtype, tf32)


@operator("linear")
def linear_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    dtype: torch.dtype | None,
    tf32: bool | None,
) -> Tensor:
    tf32 = uses_tf32(tf32, x, weight)
    return nbkern.linear(x, weight, bias, activation=activation, residual=residual, dtype=dtype, tf32=tf32)


@linear_op.register_fake
def _linear_result(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    *_, dtype, _ = others
    return empty_product((*x.shape[:-1], weight.shape[0]), dtype, x=x, weight=weight)


@operator("activation_backward")
def activation_backward_op(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, tf32: bool | None
) -> Tensor:
    """It makes the product again, so that the forward pass need not store the activation's argument."""
    epilogue = through_activation(activation)(grad=grad, bias=bias)
    return nbkern.matmul(x, weight.mT, epilogue=epilogue, dtype=grad.dtype, tf32=uses_tf32(tf32, x, weight))


@activation_backward_op.register_fake
def _activation_backward_result(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return home_of(x, weight, grad).new_empty(grad.shape, dtype=grad.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, residual, ctx.activation, _, ctx.tf32 = inputs
    ctx.residual = None if residual is None else (residual.shape, residual.dtype)
    ctx.save_for_backward(x, weight, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    grad_residual = summed_to(grad, *ctx.residual) if needs_residual else None
    grad = as_rows(grad)
    if ctx.activation is not None and (needs_x or needs_weight or needs_bias):
        grad = activation_backward_op(grad, as_rows(x), weight, bias, ctx.activation, ctx.tf32)
    return (
        *gradients_of_linear(grad, x, weight, bias, ctx.needs_input_grad[:3], ctx.tf32),
        grad_residual,
        None,
        None,
        None,
    )


def gradients_of_linear(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Any, needs: tuple[Any, ...], tf32: bool | None
) -> Gradients:
    """`grad` is a matrix."""
    rows, wanted = as_rows(x), (needs[0], needs[1], needs[2] and bias.dtype)
    grad_x, *others = _in_one_call(grad, rows, weight, wanted, tf32) or _by_products(grad, rows, weight, *wanted, tf32)
    return [None if grad_x is None else shaped_as(x, grad_x), *others]


def _in_one_call(
    grad: Tensor, x: Tensor, weight: Tensor, needs: tuple[Any, ...], tf32: bool | None
) -> Gradients | None:
    """None for what only separate products serve: second derivatives, meta tensors, or host tensors by panels."""
    if not torch.is_grad_enabled() and any(needs) and is_unobserved((grad, x, weight)):
        try:
            return linear_gradients(grad, x, weight, *needs, uses_tf32(tf32, x, weight))
        except (TypeError, ValueError, MemoryError):
            pass
    return None


def _by_products(
    grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool, bias_dtype: Any, tf32: bool | None
) -> Gradients:
    return [
        gradient_of(x, grad, weight.conj(), tf32) if needs_x else None,
        gradient_of(weight, grad.mT, x.conj(), tf32) if needs_weight else None,
        summed_to(grad, grad.shape[1:], bias_dtype) if bias_dtype else None,
    ]


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if (axes := tensor.ndim) == 2 else tensor.flatten(0, -2) if axes > 2 else tensor.unsqueeze(0)


linear_op.register_gradient(_save, _backward)
refuse_second_derivatives(activation_backward_op, "linear with an activation")
