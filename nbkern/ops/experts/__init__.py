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

    Args:
        x: (..., inputs).
        experts: (..., k), int32 or int64: each token's experts, as `gemm_topk` gives them. On the device, one that is
            out of range adds nothing.
        shares: (..., k), of any float type.
        gate_weight, up_weight: (experts, hidden, inputs), dense or packed.
        down_weight: (experts, outputs, hidden), likewise.
        activation: As for `linear`.

    The other keywords are `matmul`'s.
    """
    inputs, settings = (x, experts, shares, gate_weight, up_weight, down_weight), (dtype, tf32, None)
    return run(_EXPERTS, inputs, out, (*settings, functions.gated(activation)), stream)
