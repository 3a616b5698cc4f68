"""`linear_cross_entropy` on DTensors. With the classes sharded, processes exchange three numbers for each row."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from nbkern.ops.loss import cross_entropy_gradients, cross_entropy_statistics
from nbkern.torch.loss import OPERANDS, RESULTS, SAVED, SETTINGS, empty_gradients, empty_loss, gradients_by, loss_op
from nbkern.torch.operators import operator
from nbkern.torch.pointwise import elementwise
from nbkern.torch.products import uses_tf32
from nbkern.torch.sharding.axes import Axes, Rule
from nbkern.torch.sharding.split import Split
from nbkern.torch.sums import summed_to

_RULE = Rule(
    {"x": Axes("..._"), "weight": Axes("n_"), "targets": Axes("...", is_table=True), "bias": Axes("n")},
    results=("...",),
    splits="n...",
)


def sharded_loss(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    ignore_index, reduction, *others = settings
    given: dict[str, Any] = {"x": x, "weight": weight, "targets": targets, "bias": bias}
    split = Split("linear_cross_entropy", _RULE, given)
    x, weight, targets = (split.local(name, given[name]) for name in ("x", "weight", "targets"))
    bias = None if bias is None else split.local("bias", bias)
    operands = x.reshape(targets.numel(), x.shape[-1]), weight, targets.flatten(), bias
    by_row = ignore_index, "none" if reduction in ("mean", "sum") else reduction, *others
    losses = _OfAllClasses.apply(split, by_row, *operands) if split.divides("n") else loss_op(*operands, *by_row)[0]
    if reduction == "none":
        return split.joined(losses.view(targets.shape), "...", merged="n")
    terms = torch.stack([losses, _counts(operands[2], ignore_index, dtype=losses.dtype).to(losses.device)])
    parts: Any = split.joined(summed_to(terms, (2, 1), losses.dtype).view(2), "_", merged="n")
    sums = parts.redistribute(split.mesh, [Replicate()] * split.mesh.ndim)
    loss: Tensor = sums[0] if reduction == "sum" else _mean(sums[0], sums[1].detach())
    return loss


@elementwise
def _counts(target: int, ignore_index: int) -> bool:
    return target != ignore_index


@elementwise
def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


@elementwise
def _mass(own_top: float, own_inverse: float, top: float) -> float:
    """A shard's sum of exponentials, about the largest logit of all."""
    return 0.0 if own_top == -math.inf else math.exp(own_top - top) / own_inverse


@elementwise
def _loss_and_inverse(
    target: int, top: float, mass: float, expected: float, classes: int, ignore_index: int
) -> tuple[float, float]:
    loss = (top - expected) + math.log(mass) if 0 <= target < classes else math.nan
    return 0.0 if target == ignore_index else loss, 1 / mass


@operator("loss_of_shard", schema=f"({OPERANDS}, {SETTINGS}, int[] shard) -> {RESULTS}")
def _shard_op(x: Tensor, weight: Tensor, *others: Any) -> Any:
    *leading, tf32, shard = others
    return cross_entropy_statistics(x, weight, *leading, uses_tf32(tf32, x, weight), (), tuple(shard))


@operator(
    "loss_of_shard_backward", schema=f"({OPERANDS}, {SAVED}, {SETTINGS}, int[] shard, bool[] wanted) -> {RESULTS}"
)
def _shard_backward_op(x: Tensor, weight: Tensor, *others: Any) -> Any:
    *leading, tf32, shard, wanted = others
    return cross_entropy_gradients(x, weight, *leading, uses_tf32(tf32, x, weight), tuple(wanted), tuple(shard))


_shard_op.register_fake(empty_loss)
_shard_backward_op.register_fake(empty_gradients)


class _OfAllClasses(torch.autograd.Function):
    """Each row's loss. Given the statistics of all classes, the backward pass needs only this process's own."""

    @staticmethod
    def forward(ctx: Any, split: Split, settings: tuple[Any, ...], *operands: Any) -> Tensor:
        classes = split.size("n")
        ctx.settings = *settings, [split.start("n"), classes]
        expected, own_tops, own_inverses = _shard_op(*operands, *ctx.settings)
        tops = split.reduced(own_tops, "max", "n")
        sums = split.reduced(torch.stack([_mass(own_tops, own_inverses, tops), expected]), "sum", "n")
        losses: Tensor
        losses, inverses = _loss_and_inverse(
            operands[2], tops, sums[0], sums[1], classes, settings[0], dtype=tops.dtype
        )
        ctx.save_for_backward(*operands, tops, inverses)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients_by(_shard_backward_op, ctx, grad, ctx.needs_input_grad[2:])
