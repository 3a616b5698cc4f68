"""`nbkern.torch.grouped_matmul`. Its gradients are grouped products too, so it has derivatives of any order."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import nbkern
from nbkern.ops.gemm.grouped.terms import grouped_outer
from nbkern.torch.autocast import narrowed
from nbkern.torch.operators import operator
from nbkern.torch.products import empty_product, uses_tf32
from nbkern.torch.refusals import check_tensors
from nbkern.torch.sums import add_rows_op, summed_to

Counts: TypeAlias = Tensor | Sequence[int]


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    group_sizes: Counts,
    *,
    gather: Counts | None = None,
    scatter: Counts | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    tf32: bool | None = None,
) -> Tensor:
    """`nbkern.grouped_matmul` without scales, with gradients for `a`, `b` and `bias`.

    The gradient of `b[g]` sums only the rows of group g, and a row with a bad index adds nothing to it. That product
    first copies `a` and the result's gradient. With `gather`, the gradient of `a` is added up in float32 or
    wider. `tf32` is as for `nbkern.torch.matmul`.
    """
    check_tensors(a=a, b=b)
    if bias is not None:
        check_tensors(bias=bias)
    counts = [it if it is None or isinstance(it, Tensor) else torch.tensor(it) for it in (group_sizes, gather, scatter)]
    return grouped_op(*narrowed(a, b), *counts, bias, dtype, tf32)


@operator("grouped_matmul")
def grouped_op(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    gather: Tensor | None,
    scatter: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    tf32: bool | None,
) -> Tensor:
    tf32 = uses_tf32(tf32, a, b)
    return nbkern.grouped_matmul(a, b, sizes, gather=gather, scatter=scatter, bias=bias, dtype=dtype, tf32=tf32)


@grouped_op.register_fake
def _grouped_result(a: Tensor, b: Tensor, sizes: Tensor, gather: Tensor | None, *others: Any) -> Tensor:
    *_, dtype, _ = others
    return empty_product(((a if gather is None else gather).shape[0], b.shape[-1]), dtype, a=a, b=b)


@operator("grouped_outer")
def outer_op(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    gather: Tensor | None,
    scatter: Tensor | None,
    dtype: torch.dtype,
    tf32: bool | None,
) -> Tensor:
    return grouped_outer(a, b, sizes, gather=gather, scatter=scatter, dtype=dtype, tf32=uses_tf32(tf32, a, b))


@outer_op.register_fake
def _outer_result(a: Tensor, b: Tensor, sizes: Tensor, *others: Any) -> Tensor:
    *_, dtype, _ = others
    return empty_product((sizes.shape[0], a.shape[1], b.shape[1]), dtype, a=a, b=b)


def _of_rows(operand: Tensor, own: Tensor | None, factors: Sequence[Any], tf32: bool | None) -> Tensor:
    """The gradient of an operand whose rows `own` named. `factors` are a product's `a`, `b`, sizes and gather."""
    if own is None:
        return grouped_op(*factors, None, None, operand.dtype, tf32)
    terms = grouped_op(*factors, None, None, torch.promote_types(operand.dtype, torch.float32), tf32)
    return add_rows_op(terms, own, operand.shape[0], operand.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, bias, _, ctx.tf32 = inputs
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, sizes, gather, scatter), tf32 = ctx.saved_tensors, ctx.tf32
    grad_a = grad_b = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_a = _of_rows(a, gather, (grad, b.mT, sizes, scatter), tf32)
    if ctx.needs_input_grad[1] and b.stride(1) == 1:  # it lies as `b` does, so that nothing need copy it
        grad_b = outer_op(grad, a, sizes, scatter, gather, b.dtype, tf32).mT
    elif ctx.needs_input_grad[1]:
        grad_b = outer_op(a, grad, sizes, gather, scatter, b.dtype, tf32)
    if ctx.needs_input_grad[5]:
        wide = torch.promote_types(grad.dtype, torch.float32)
        totals = outer_op(grad, grad.new_ones(grad.shape[0], 1), sizes, scatter, None, wide, False)
        grad_bias = summed_to(totals.squeeze(2), *ctx.bias)
    return grad_a, grad_b, None, None, None, grad_bias, None, None


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.tf32 = inputs
    ctx.save_for_backward(*tensors)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, sizes, gather, scatter), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    grad_a = _of_rows(a, gather, (b, grad.mT, sizes, scatter), ctx.tf32) if needs_a else None
    grad_b = _of_rows(b, scatter, (a, grad, sizes, gather), ctx.tf32) if needs_b else None
    return grad_a, grad_b, *[None] * 5


grouped_op.register_gradient(_save, _backward)
outer_op.register_gradient(_save_outer, _outer_backward)
