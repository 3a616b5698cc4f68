"""`nbkern.mixture_of_experts`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.experts.planner import WEIGHTS, ExpertKeywords, check_host_experts, plan_experts
from nbkern.ops.layers import functions

_EXPERTS = Operation(
    "mixture_of_experts",
    ("x", "experts", "shares", *WEIGHTS),
    plan_experts,
    ExpertKeywords,
    check_values=check_host_experts,
    takes_packed=WEIGHTS,
)


def mixture_of_experts(
    x: Any,
    experts: Any,
    shares: Any,
    gate_weight: Any,
    up_weight: Any,
    down_weight: Any,
    *,
    activation: str | None = "silu",
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    stream: Any = None,
) -> Any:
    """For each token, the sum of each share times its expert's `linear(gated_linear(x))`.

    In bfloat16, the hidden values and each expert's result are rounded to that type. In float16 they keep float32's
    range, which takes one more launch. Scratch holds both for every pick.

    Args:
        x: (..., inputs).
        experts: (..., k), int32 or int64, each token's picks among up to 4,096 experts. One that is out of range is
            refused on the host. On the device it adds nothing, so a card can hold only some of a model's experts.
        shares: (..., k), of any float type.
        gate_weight, up_weight: (experts, hidden, inputs), arrays or `nbkern.PackedWeight` objects.
        down_weight: (experts, outputs, hidden), likewise.
        activation: As for `nbkern.linear`.
        out, dtype, tf32, stream: As for `nbkern.matmul`.

    Returns:
        (..., outputs).
    """
    inputs, settings = (x, experts, shares, gate_weight, up_weight, down_weight), (dtype, tf32, None)
    return run(_EXPERTS, inputs, out, (*settings, functions.gated(activation)), stream)
