"""`nbkern.torch.linear_cross_entropy`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbkern.ops.loss import cross_entropy, cross_entropy_gradients
from nbkern.torch.autocast import narrowed
from nbkern.torch.operators import Operator, operator
from nbkern.torch.products import home_of, uses_tf32
from nbkern.torch.refusals import check_optional_tensors, check_tensors, refuse_second_derivatives
from nbkern.torch.subclasses import any_sharded

OPERANDS = "Tensor x, Tensor weight, Tensor targets, Tensor? bias"
SETTINGS = "int ignore_index, str reduction, float label_smoothing, float? softcap, bool? tf32"
SAVED = "Tensor grad, Tensor tops, Tensor inverses"
RESULTS = "(Tensor, Tensor, Tensor)"


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    tf32: bool | None = None,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), targets)`, with no logit rounded or stored.

    The backward pass makes the product again. It keeps the logits' gradients in the dtype of `x`, for about 256 MiB or
    4,096 classes at a time.

    Args:
        x: (..., inputs).
        weight: (classes, inputs).
        targets: (...), int32 or int64. One out of range raises `ValueError` on the host. On the device, it makes its
            row's loss and the gradients NaN.
        bias: (classes,).
        ignore_index, reduction, label_smoothing: As for PyTorch's `cross_entropy`.
        softcap: If given, a logit is `softcap * tanh(logit / softcap)`.
        tf32: As for `nbkern.torch.matmul`.

    Returns:
        The loss in float32, or float64 for float64, with gradients for `x`, `weight` and `bias`.
    """
    check_tensors(x=x, weight=weight, targets=targets)
    check_optional_tensors(bias=bias)
    if x.ndim < 1 or targets.shape != x.shape[:-1]:
        shapes = f"x has shape {tuple(x.shape)} and targets {tuple(targets.shape)}"
        raise ValueError(f"{shapes}; they must be (..., inputs) and (...).")
    x, weight = narrowed(x, weight)
    settings = ignore_index, reduction, label_smoothing, softcap, tf32
    if any_sharded((x, weight, targets, bias)):  # whose rows cannot be flattened where they lie
        from nbkern.torch.sharding.loss import sharded_loss

        return sharded_loss(x, weight, targets, bias, *settings)
    rows = x if x.ndim == 2 else x.reshape(targets.numel(), x.shape[-1])
    loss: Tensor = loss_op(rows, weight, targets.flatten(), bias, *settings)[0]
    return loss.view(targets.shape) if reduction == "none" else loss


@operator("linear_cross_entropy", schema=f"({OPERANDS}, {SETTINGS}) -> {RESULTS}")
def loss_op(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    return cross_entropy(x, weight, targets, bias, *settings[:-1], uses_tf32(settings[-1], x, weight))


def empty_loss(x: Tensor, weight: Tensor, targets: Tensor, bias: Any, _: int, reduction: str, *__: Any) -> Any:
    dtype = torch.float64 if torch.float64 in (x.dtype, weight.dtype) else torch.float32
    shapes = targets.shape if reduction == "none" else (), targets.shape, targets.shape
    return tuple(home_of(x, weight, targets).new_empty(shape, dtype=dtype) for shape in shapes)


@operator("linear_cross_entropy_backward", schema=f"({OPERANDS}, {SAVED}, {SETTINGS}, bool[] wanted) -> {RESULTS}")
def loss_backward_op(x: Tensor, weight: Tensor, *others: Any) -> Any:
    return cross_entropy_gradients(x, weight, *others[:-2], uses_tf32(others[-2], x, weight), tuple(others[-1]))


def empty_gradients(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, *others: Any) -> Any:
    home = home_of(x, weight, targets)
    pairs = zip((x, weight, weight if bias is None else bias), others[-1], strict=True)
    return tuple(home.new_empty(it.shape if is_wanted else 0, dtype=it.dtype) for it, is_wanted in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    return *gradients_by(loss_backward_op, ctx, grad, ctx.needs_input_grad), *[None] * len(ctx.settings)


def gradients_by(backward: Operator, ctx: Any, grad: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Of the four operands, which `ctx` has saved with the rows' tops and inverses."""
    (*operands, tops, inverses), wanted = ctx.saved_tensors, [needs[0], needs[1], needs[3]]
    grads = backward(*operands, grad, tops, inverses, *ctx.settings, wanted)
    grad_x, grad_weight, grad_bias = (it if is_wanted else None for it, is_wanted in zip(grads, wanted, strict=True))
    return grad_x, grad_weight, None, grad_bias


loss_op.register_fake(empty_loss)
loss_backward_op.register_fake(empty_gradients)
loss_op.register_gradient(_save, _backward)
refuse_second_derivatives(loss_backward_op, "linear_cross_entropy")
