"""From a call of `linear` or `gated_linear` to its launches."""

from __future__ import annotations

import functools
import math

from nbkern.ops.gemm.dispatch import multiply
from nbkern.ops.gemm.planner import plan_product
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers.normalized import multiply_normalized
from nbkern.ops.rowwise.arrays import check_count, check_rows
from nbkern.ops.rowwise.norms import check_weight, checked_eps
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request


def plan_linear(request: Request) -> Program:
    matrices = request.named
    names = ["x", "weight"] if "weight" in matrices else ["x", "gate_weight", "up_weight"]
    x, first = matrices["x"], matrices[names[1]]
    if not x.shape:
        raise ValueError("x is a scalar; it must be (..., inputs).")
    for name in names[1:]:
        if matrices[name].shape != (*first.shape[:1], x.shape[-1]):
            outputs = "outputs" if name == names[1] else first.shape[0]
            raise ValueError(
                f"{name} has shape {matrices[name].shape}; with x {x.shape}, it must be ({outputs}, {x.shape[-1]})."
            )
    shapes = shapes_of(x, Layout.contiguous(first.shape[::-1], first.dtype), ("x", f"{names[1]}.T"))
    how = multiply
    if "rms_weight" in dict(request.scalars):
        raise TypeError("rms_weight is a number; it must be an array, (inputs,).")
    if weight := matrices.get("rms_weight"):
        check_rows("x", x, 1, "(..., inputs)")
        check_count("x", x, math.prod(x.shape[:-1]), "rows")
        check_weight("rms_weight", weight, x)
        how = functools.partial(multiply_normalized, checked_eps(request, "rms_eps"))
    return plan_product(request, shapes, names, [request.settings.epilogue], transposes=True, multiply=how)
