"""The sums that gradients need: over the axes along which an operand was broadcast, and over a gathered row's uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbkern.ops.arrays.reductions import sum_as
from nbkern.ops.gemm.grouped.gathering import add_rows
from nbkern.torch.operators import operator


def summed_to(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For an operand that was broadcast. The sum may fit its type, and not the gradient's."""
    if gradient.shape == tuple(shape):
        return gradient
    if gradient.is_complex():
        parts = torch.view_as_real(gradient.resolve_conj())
        return torch.view_as_complex(summed_to(parts, (*shape, 2), dtype.to_real()))
    lengths = [*[1] * (gradient.ndim - len(shape)), *shape]
    axes = [axis for axis, length in enumerate(lengths) if length != gradient.shape[axis]]
    total: Tensor = sum_op(gradient, axes, torch.promote_types(gradient.dtype, dtype))
    return total.view(shape)


@operator("sum", schema="(Tensor x, int[] axes, ScalarType dtype) -> Tensor")
def sum_op(x: Tensor, axes: list[int], dtype: torch.dtype) -> Any:
    return sum_as(x, tuple(axes), dtype)


@sum_op.register_fake
def _sum_result(x: Tensor, axes: list[int], dtype: torch.dtype) -> Tensor:
    return x.new_empty([1 if axis in axes else length for axis, length in enumerate(x.shape)], dtype=dtype)


@operator("add_rows", schema="(Tensor terms, Tensor indices, SymInt rows, ScalarType dtype) -> Tensor")
def add_rows_op(terms: Tensor, indices: Tensor, rows: int, dtype: torch.dtype) -> Any:
    return add_rows(terms, indices, rows, dtype)


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _to_each_use(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, rows = ctx.saved_tensors[0].to(grad.device, torch.int64), grad.shape[0]
    with_zeros = torch.nn.functional.pad(grad, (0, 0, 0, 1))
    return with_zeros[torch.where((indices >= 0) & (indices < rows), indices, rows)], None, None, None


sum_op.register_gradient(_save_shape, lambda ctx, grad: (grad.expand(ctx.shape), None, None))
add_rows_op.register_fake(lambda terms, _, rows, dtype: terms.new_empty((rows, terms.shape[1]), dtype=dtype))
add_rows_op.register_gradient(lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]), _to_each_use)
