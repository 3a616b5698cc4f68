"""`linear` with all three products in FP8. Each operand has a scale for each of its lines along that product's K."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.functions.marked import MarkedFunction
from nbkern.ops.functions.roles import PerElement
from nbkern.ops.layers.functions import for_each_differentiated_activation, plus, through_activation
from nbkern.plan.arithmetic import round_up
from nbkern.plan.tiles import CHUNK
from nbkern.torch.operators import operator
from nbkern.torch.products import empty_product, home_of
from nbkern.torch.refusals import refuse_second_derivatives
from nbkern.torch.sums import summed_to

_FP8 = torch.float8_e4m3fn  # with a scale for each line, gradients too gain more from its bits than from range
_FLOATS = torch.float16, torch.bfloat16, torch.float32


@for_each_differentiated_activation
def _activated(activation: Callable[[float], float]) -> MarkedFunction:
    def activated(total: float, residual: PerElement | None = None) -> float:
        return plus(activation(total), residual)

    return nbkern.epilogue(activated)


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, dtype: Any
) -> Tensor:
    for name, found in (("x", x.dtype), ("weight", weight.dtype), ("dtype", dtype or x.dtype)):
        if found not in _FLOATS:
            raise TypeError(f"{name} is {found}; with fp8=True, it must be float16, bfloat16 or float32.")
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        shapes = f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}"
        raise ValueError(f"{shapes}; they must be (..., inputs) and (outputs, inputs).")
    if x.ndim == 1:
        row = None if residual is None else residual.unsqueeze(0)
        return linear_op(x.unsqueeze(0), weight, bias, row, activation, dtype).squeeze(0)
    return linear_op(x, weight, bias, residual, activation, dtype)


def _by_rows(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Rounded, and laid as the tensor cores need them: row by row, each from a multiple of 16 bytes."""
    *outer, terms = matrices.shape
    if terms % CHUNK == 0:
        return nbkern.quantize(matrices, _FP8, block=(1, None))
    out = matrices.new_empty((*outer, round_up(terms, CHUNK)), dtype=_FP8)[..., :terms]
    return nbkern.quantize(matrices, _FP8, block=(1, None), out=out)


def _product(left: Tensor, right: Tensor, **keywords: Any) -> Tensor:
    """`left @ right.T`."""
    (a, scale_a), (b, scale_b) = _by_rows(left), _by_rows(right)
    return nbkern.scaled_matmul(a, b.mT, scale_a, scale_b.mT, **keywords)


@operator("fp8_linear")
def linear_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    dtype: torch.dtype | None,
) -> Tensor:
    last = None if activation is None and residual is None else _activated(activation)(residual=residual)
    return _product(x, weight, bias=bias, epilogue=last, dtype=dtype or torch.promote_types(x.dtype, weight.dtype))


@linear_op.register_fake
def _linear_result(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return empty_product((*x.shape[:-1], weight.shape[0]), others[-1], x=x, weight=weight)


@operator("fp8_activation_backward")
def activation_backward_op(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """It makes the forward pass's product again, from the same rounded operands."""
    return _product(x, weight, bias=bias, epilogue=through_activation(activation)(grad=grad), dtype=grad.dtype)


@activation_backward_op.register_fake
def _activation_backward_result(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return home_of(x, weight, grad).new_empty(grad.shape, dtype=grad.dtype)


@operator("fp8_product")
def product_op(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return _product(left, right, dtype=dtype)


@product_op.register_fake
def _product_result(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return home_of(left, right).new_empty((left.shape[0], right.shape[0]), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, residual, ctx.activation, _ = inputs
    ctx.residual = None if residual is None else (residual.shape, residual.dtype)
    ctx.save_for_backward(x, weight, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, bias), (needs_x, needs_weight, needs_bias, needs_residual) = ctx.saved_tensors, ctx.needs_input_grad[:4]
    grad_residual = summed_to(grad, *ctx.residual) if needs_residual else None
    rows, grad = x.flatten(0, -2), grad.flatten(0, -2)
    if ctx.activation is not None and (needs_x or needs_weight or needs_bias):
        grad = activation_backward_op(grad, rows, weight, bias, ctx.activation)
    grad_x = product_op(grad, weight.mT, x.dtype).reshape(x.shape) if needs_x else None
    grad_weight = product_op(grad.mT, rows.mT, weight.dtype) if needs_weight else None
    grad_bias = summed_to(grad, bias.shape, bias.dtype) if needs_bias else None
    return grad_x, grad_weight, grad_bias, grad_residual, None, None


linear_op.register_gradient(_save, _backward)
for _operation in (activation_backward_op, product_op):
    refuse_second_derivatives(_operation, "linear in FP8")
