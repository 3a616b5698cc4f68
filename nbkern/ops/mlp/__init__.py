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
    """`activation(x @ weight0.T + bias0) @ weight1.T + bias1 + residual`.

    The hidden values are rounded to the precision of the matrices' common type, but keep float32's range.

    Args:
        x: (..., inputs).
        weight0, weight1: (hidden, inputs) and (outputs, hidden).
        bias0, bias1: (hidden,) and (outputs,).
        activation: As for `gemm`.
        residual: (..., outputs).
        out, dtype, tf32, stream: As for `matmul`.
    """
    further = {"bias0": bias0, "bias1": bias1, "residual": residual}
    return run(_MLP, (x, weight0, weight1), out, (dtype, tf32, functions.linear(activation)), stream, further)
