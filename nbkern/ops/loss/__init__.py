"""The two passes of `nbkern.torch.linear_cross_entropy`. Neither stores the logits."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.loss.checks import LossKeywords, check_host_targets
from nbkern.ops.loss.planner import plan_gradients, plan_loss, plan_statistics

_INPUTS = "x", "weight", "targets"
_LOSS = Operation("linear_cross_entropy", _INPUTS, plan_loss, LossKeywords, check_values=check_host_targets)
_STATISTICS = Operation("linear_cross_entropy", _INPUTS, plan_statistics, LossKeywords, check_values=check_host_targets)
_GRADIENTS = Operation(
    "linear_cross_entropy_backward", (*_INPUTS, "grad", "tops", "inverses"), plan_gradients, LossKeywords
)


def cross_entropy(x: Any, weight: Any, targets: Any, bias: Any, *keywords: Any, stream: Any = None) -> Any:
    """The loss, and each row's largest logit and the inverse of its sum of exponentials. `x` is a matrix."""
    return run(_LOSS, (x, weight, targets), None, keywords, stream, {"bias": bias})


def cross_entropy_statistics(x: Any, weight: Any, targets: Any, bias: Any, *keywords: Any, stream: Any = None) -> Any:
    """For a shard of the classes. In place of the loss, it gives their terms of each row's expected logit."""
    return run(_STATISTICS, (x, weight, targets), None, keywords, stream, {"bias": bias})


def cross_entropy_gradients(
    x: Any,
    weight: Any,
    targets: Any,
    bias: Any,
    grad: Any,
    tops: Any,
    inverses: Any,
    *keywords: Any,
    stream: Any = None,
) -> Any:
    """Of `x`, the weight and the bias. One that is not wanted is empty."""
    return run(_GRADIENTS, (x, weight, targets, grad, tops, inverses), None, keywords, stream, {"bias": bias})
