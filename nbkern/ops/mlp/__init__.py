"""`mlp`: linear, activation, linear."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.layers import functions
from nbkern.ops.mlp.planner import MlpKeywords, plan_mlp

_MLP = Operation("mlp", ("x", "weight0", "weight1"), plan_mlp, MlpKeywords)


def mlp(
    x: Any,
    weight0: Any,
    weight1: Any,
    bias0: Any = None,
    bias1: Any = None,
    *,
    activation: str | None = "relu",
    residual: Any = None,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    stream: Any = None,
) -> Any:
    """`activation(x @ weight0.T + bias0) @ weight1.T + bias1 + residual`, for real floats.

    The hidden values are rounded to the precision of the matrices' common type, but keep float32's range. So in
    float16, unlike two calls of `nbkern.linear`, the result is finite wherever float32 would give one that fits.

    It is one kernel on Hopper, with 16-bit matrices, at most 256 inputs and outputs, and enough rows to fill the card.
    The leading axes of `x`, `residual` and `out` must then merge into one, which those of `x[:, 1:]` do not. Widths
    that are multiples of 8 avoid a copy. Any other call is two products, and may differ in its last bits. In float16
    the second of those is in TF32, so prefer bfloat16 for wide layers.

    Args:
        x: (..., inputs).
        weight0, weight1: (hidden, inputs) and (outputs, hidden).
        bias0, bias1: (hidden,) and (outputs,). They may be float32 beside 16-bit matrices.
        activation: As for `nbkern.linear`. It follows the first layer only.
        residual: (..., outputs), where any length may be 1.
        out, dtype, tf32, stream: As for `nbkern.matmul`. `out` can be `x` or `residual` itself, with no copy.

    Returns:
        (..., outputs).
    """
    further = {"bias0": bias0, "bias1": bias1, "residual": residual}
    return run(_MLP, (x, weight0, weight1), out, (dtype, tf32, functions.linear(activation)), stream, further)
