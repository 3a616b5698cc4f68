"""`nbkern.torch.rms_norm`, `layer_norm` and `rope`."""

from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.rowwise import rope_back
from nbkern.ops.rowwise.norm_gradients import norm_gradients
from nbkern.torch.operators import operator
from nbkern.torch.products import home_of
from nbkern.torch.refusals import UnsupportedError, check_optional_tensors, check_tensors, refuse_second_derivatives
from nbkern.torch.sums import summed_to


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, residual: Tensor | None = None) -> Any:
    """`nbkern.rms_norm`, with gradients for `x`, `weight` and `residual`."""
    return _normalize(x, weight, None, residual, eps, False)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Any:
    """`nbkern.layer_norm`, with gradients for `x`, `weight`, `bias` and `residual`."""
    return _normalize(x, weight, bias, residual, eps, True)


def _normalize(x: Tensor, weight: Any, bias: Any, residual: Any, eps: float, centers: bool) -> Any:
    check_tensors(x=x)
    check_optional_tensors(weight=weight, bias=bias, residual=residual)
    return (norm_op if residual is None else norm_of_sum_op)(x, weight, bias, residual, eps, centers)


def _norm(x: Tensor, weight: Any, bias: Any, residual: Any, eps: float, centers: bool) -> Any:
    if centers:
        return nbkern.layer_norm(x, weight, bias, eps=eps, residual=residual)
    return nbkern.rms_norm(x, weight, eps=eps, residual=residual)


def _empty_like(x: Tensor, *others: Any) -> Tensor:
    return home_of(x, *(it for it in others if isinstance(it, Tensor))).new_empty(x.shape, dtype=x.dtype)


_NORM = "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, float eps, bool centers)"
norm_op = operator("norm", schema=f"{_NORM} -> Tensor")(_norm)
norm_of_sum_op = operator("norm_of_sum", schema=f"{_NORM} -> (Tensor, Tensor)")(_norm)
norm_op.register_fake(_empty_like)
norm_of_sum_op.register_fake(lambda *inputs: (_empty_like(*inputs), _empty_like(*inputs)))


@operator("norm_backward")
def norm_backward_op(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    passing: Tensor | None,
    eps: float,
    centers: bool,
    wants_weight: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return norm_gradients(grad, x, weight, passing, eps, centers, wants_weight, bias_dtype)


@norm_backward_op.register_fake
def _norm_gradients(grad: Tensor, x: Tensor, weight: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    (*_, wants_weight, bias_dtype), grad_x = others, _empty_like(x, grad, weight)
    grad_weight = grad_x.new_empty(x.shape[-1] if wants_weight else 0, dtype=(x if weight is None else weight).dtype)
    return grad_x, grad_weight, grad_x.new_empty(x.shape[-1] if bias_dtype else 0, dtype=bias_dtype)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, bias, residual, *ctx.settings = inputs
    ctx.bias_dtype, ctx.residual_shape = (
        None if bias is None else bias.dtype,
        None if residual is None else residual.shape,
    )
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _norm_backward(ctx: Any, grad: Tensor | None, passing: Tensor | None = None) -> tuple[Tensor | None, ...]:
    (x, weight), (_, needs_weight, needs_bias, needs_residual, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_x, grad_weight, grad_bias = passing, None, None
    if grad is not None:
        wanted = needs_weight, ctx.bias_dtype if needs_bias else None
        grad_x, grad_weight, grad_bias = norm_backward_op(grad, x, weight, passing, *ctx.settings, *wanted)
    grad_residual = summed_to(grad_x, ctx.residual_shape, x.dtype) if needs_residual and grad_x is not None else None
    return grad_x, grad_weight if needs_weight else None, grad_bias if needs_bias else None, grad_residual, None, None


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: bool = False,
    layout: str = "bhsd",
) -> Tensor:
    """`nbkern.rope`, with a gradient for `x`."""
    check_tensors(x=x, cos=cos, sin=sin)
    check_optional_tensors(positions=positions)
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise UnsupportedError("cos or sin requires gradients, and nbkern does not compute those of rope's tables.")
    turned: Tensor = rope_op(x, cos, sin, positions, interleaved, layout, False)
    return turned


@operator("rope")
def rope_op(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool, layout: str, turns_back: bool
) -> Tensor:
    return (rope_back if turns_back else nbkern.rope)(x, cos, sin, positions, interleaved=interleaved, layout=layout)


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = *inputs[4:-1], not inputs[-1]
    ctx.save_for_backward(*inputs[1:4])


rope_op.register_fake(_empty_like)
rope_op.register_gradient(_save_rope, lambda ctx, grad: (rope_op(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 6))
norm_op.register_gradient(_save_norm, _norm_backward)
norm_of_sum_op.register_gradient(_save_norm, _norm_backward)
refuse_second_derivatives(norm_backward_op, "rms_norm and layer_norm")
