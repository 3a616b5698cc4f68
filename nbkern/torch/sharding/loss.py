"""`linear_cross_entropy` on DTensors. With the classes sharded, processes exchange three numbers for each row."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from nbkern.ops.loss import cross_entropy, cross_entropy_gradients
from nbkern.torch.loss import empty_gradients, empty_loss, loss_op
from nbkern.torch.operators import operator
from nbkern.torch.products import uses_tf32
from nbkern.torch.sharding.axes import Axes, Rule
from nbkern.torch.sharding.split import Split

_RULE = Rule(
    {"x": Axes("..._"), "weight": Axes("n_"), "targets": Axes("...", is_table=True), "bias": Axes("n")},
    results=("...",),
    splits="n...",
)
_OPERANDS = "Tensor x, Tensor weight, Tensor targets, Tensor? bias"
_SETTINGS = "int ignore_index, str reduction, float label_smoothing, float? softcap, bool? tf32, int[] part"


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
    own = torch.stack([losses.sum(), (targets.long() != ignore_index).sum().to(losses)])
    parts: Any = split.joined(own, "_", merged="n")
    sums = parts.redistribute(split.mesh, [Replicate()] * split.mesh.ndim)
    total, count = sums[0], sums[1].detach()
    # With no target at all, the mean is NaN and its gradients are 0.
    return total if reduction == "sum" else total / count.clamp(min=1) + 0 / count


@operator("loss_of_part", schema=f"({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
def _part_op(x: Tensor, weight: Tensor, *others: Any) -> Any:
    *leading, tf32, part = others
    return cross_entropy(x, weight, *leading, uses_tf32(tf32, x, weight), (), tuple(part))


@operator(
    "loss_of_part_backward",
    schema=f"({_OPERANDS}, Tensor grad, Tensor tops, Tensor inverses, {_SETTINGS}, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor)",
)
def _part_backward_op(x: Tensor, weight: Tensor, *others: Any) -> Any:
    *leading, tf32, part, wanted = others
    return cross_entropy_gradients(x, weight, *leading, uses_tf32(tf32, x, weight), tuple(wanted), tuple(part))


_part_op.register_fake(empty_loss)
_part_backward_op.register_fake(empty_gradients)


class _OfAllClasses(torch.autograd.Function):
    """Each row's loss. Given the statistics of all classes, the backward pass needs only this process's own."""

    @staticmethod
    def forward(ctx: Any, split: Split, settings: tuple[Any, ...], *operands: Any) -> Tensor:
        classes, targets = split.size("n"), operands[2].long()
        ctx.settings = *settings, [split.start("n"), classes]
        expected, own_tops, own_inverses = _part_op(*operands, *ctx.settings)
        tops = split.reduced(own_tops, "max", "n")
        masses = torch.where(own_tops == -math.inf, 0, (own_tops - tops).exp() / own_inverses)
        sums = split.reduced(torch.stack([masses, expected]), "sum", "n")
        ctx.save_for_backward(*operands, tops, 1 / sums[0])
        losses = torch.where((targets >= 0) & (targets < classes), (tops - sums[1]) + sums[0].log(), math.nan)
        return torch.where(targets == settings[0], 0, losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*operands, tops, inverses), (needs_x, needs_weight, _, needs_bias) = (
            ctx.saved_tensors,
            ctx.needs_input_grad[2:],
        )
        wanted = [needs_x, needs_weight, needs_bias]
        grads = _part_backward_op(*operands, grad, tops, inverses, *ctx.settings, wanted)
        grad_x, grad_weight, grad_bias = (
            it if is_wanted else None for it, is_wanted in zip(grads, wanted, strict=True)
        )
        return None, None, grad_x, grad_weight, None, grad_bias
