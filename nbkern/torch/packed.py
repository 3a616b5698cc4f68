"""`nbkern.torch.linear` with a packed weight, which is frozen."""

from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.layers.functions import through_activation
from nbkern.ops.packed import PackedWeight, unpack_columns
from nbkern.runtime.dtypes import as_dtype
from nbkern.torch.refusals import UnsupportedError
from nbkern.torch.sums import summed_to

_PANEL_BYTES = 32 << 20  # of weights that are unpacked at a time, which stay in L2
_PANEL_STEP = 256  # columns; the widest tile


@torch.compiler.disable
def packed_linear(*operands: Any) -> Tensor:
    """An operator takes only tensors and numbers, so a compiled graph breaks here."""
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError("torch.func's transforms do not work with a packed weight; use torch.autograd.")
    return _PackedLinear.apply(*operands)


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PackedWeight, bias: Tensor | None, *others: Any) -> Tensor:
        residual, ctx.activation, dtype = others
        ctx.weight, ctx.x_dtype = weight, x.dtype
        ctx.added = [None if it is None else (it.shape, it.dtype) for it in (bias, residual)]
        ctx.save_for_backward(*((x, bias) if ctx.activation else ()))
        return nbkern.linear(x, weight, bias, activation=ctx.activation, residual=residual, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "nbkern does not compute second derivatives with a packed weight; drop create_graph."
            )
        (needs_x, _, needs_bias, needs_residual), (bias_kind, residual_kind) = ctx.needs_input_grad[:4], ctx.added
        of_residual = summed_to(grad, *residual_kind) if needs_residual else None
        if ctx.activation and (needs_x or needs_bias):
            x, bias = ctx.saved_tensors
            epilogue = through_activation(ctx.activation)(grad=grad, bias=bias)
            grad = nbkern.matmul(x, ctx.weight.T, epilogue=epilogue, dtype=grad.dtype)
        of_x = _gradient_of_x(grad, ctx.weight, ctx.x_dtype) if needs_x else None
        return of_x, None, summed_to(grad, *bias_kind) if needs_bias else None, of_residual, None, None


def _gradient_of_x(grad: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """It sums over the outputs, across the packing. So it takes plain products, of a few columns at a time."""
    (outputs, inputs), unpacked = weight.shape, as_dtype(dtype, "x")
    width = max(_PANEL_BYTES // unpacked.bytes_of(outputs * _PANEL_STEP), 1) * _PANEL_STEP
    result = grad.new_empty((*grad.shape[:-1], inputs), dtype=dtype)
    panel = grad.new_empty((outputs, min(width, inputs)), dtype=dtype)
    for first in range(0, inputs, width):
        columns = range(first, min(first + width, inputs))
        weights = unpack_columns(weight, unpacked, columns, out=panel[:, : len(columns)])
        nbkern.matmul(grad, weights, out=result[..., first : columns.stop])
    return result
