"""A plain product. Its gradients are products too, so it has derivatives of any order."""

import math
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.gemm.result_types import product_types
from nbkern.plan.layout import Layout
from nbkern.runtime.dtypes import element_type
from nbkern.torch.operators import operator

_SINGLE = {torch.float32, torch.complex64}


@operator("matmul")
def matmul_op(a: Tensor, b: Tensor, dtype: torch.dtype | None, tf32: bool | None) -> Tensor:
    return nbkern.matmul(a, b, dtype=dtype, tf32=uses_tf32(tf32, a, b))


def uses_tf32(tf32: bool | None, a: Tensor, b: Tensor) -> bool:
    """None follows PyTorch's setting as the product runs, so a compiled graph or a backward pass does too."""
    if tf32 is not None:
        return tf32
    return (a.dtype in _SINGLE or b.dtype in _SINGLE) and torch.backends.cuda.matmul.fp32_precision == "tf32"


@matmul_op.register_fake
def _matmul_result(a: Tensor, b: Tensor, dtype: torch.dtype | None, tf32: bool | None) -> Tensor:
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    return empty_product(shape, dtype, a=a, b=b)


def empty_product(shape: tuple[int, ...], dtype: torch.dtype | None, **matrices: Tensor) -> Tensor:
    """In the dtype that nbkern's promotion gives."""
    return home_of(*matrices.values()).new_empty(shape, dtype=product_dtypes(dtype, **matrices)[1])


def product_dtypes(dtype: torch.dtype | None, **matrices: Tensor) -> tuple[torch.dtype, ...]:
    """That which the matrices are brought to, and the result's."""
    layouts = {name: Layout.contiguous((), element_type(x.dtype, name)) for name, x in matrices.items()}
    return tuple(getattr(torch, it.name) for it in product_types(layouts, None, dtype))


def home_of(*operands: Tensor) -> Tensor:
    """The operand on whose device the results lie: host operands are uploaded."""
    return next((x for x in operands if x.device.type != "cpu"), operands[0])


def gradient_of(operand: Tensor, left: Tensor, right: Tensor, tf32: bool | None) -> Tensor:
    """`left @ right`, summed over the batch axes along which the operand was broadcast. None of them is a vector.

    Those axes join the product's own sum, so the terms are neither stored nor rounded.
    """
    if not left.ndim == right.ndim == operand.ndim == 2:  # each view takes microseconds
        left, right = _with_longer_sums(operand, left, right)
    if not operand.is_complex() and (left.is_complex() or right.is_complex()):
        product = matmul_op(left, right, None, tf32).real
    else:
        product = matmul_op(left, right, operand.dtype, tf32)
    return shaped_as(operand, product)


def _with_longer_sums(operand: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    rank = max(left.ndim, right.ndim)
    left, right, padded = (x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (left, right, operand))
    summed = [axis for axis in range(rank - 2) if padded.shape[axis] == 1]
    kept = [axis for axis in range(rank - 2) if axis not in summed]
    terms = math.prod([left.shape[axis] for axis in (*summed, -1)])
    left = left.permute(*kept, -2, *summed, -1).reshape(*[left.shape[axis] for axis in (*kept, -2)], terms)
    right = right.permute(*kept, *summed, -2, -1).reshape(*[right.shape[axis] for axis in kept], terms, right.shape[-1])
    return left, right


def shaped_as(operand: Tensor, gradient: Tensor) -> Tensor:
    """They differ at most by axes that were added or merged, so two matrices have one shape."""
    return gradient if gradient.ndim == operand.ndim <= 2 else gradient.reshape(operand.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, ctx.tf32 = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = left, right = ctx.saved_tensors
    if b.ndim == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.ndim == 1:
        left, grad = a.unsqueeze(-2), grad.unsqueeze(-2)
    needs_a, needs_b = ctx.needs_input_grad[:2]
    grad_a = shaped_as(a, gradient_of(left, grad, right.mH, ctx.tf32)) if needs_a else None
    grad_b = shaped_as(b, gradient_of(right, left.mH, grad, ctx.tf32)) if needs_b else None
    return grad_a, grad_b, None, None


matmul_op.register_gradient(_save, _backward)
