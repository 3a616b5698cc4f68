"""From a call of `mlp` to its launches: one fused kernel, or two products."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import MarkedFunction, version_of
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.planner import result_of
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.result_types import product_types, require_floats
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers import functions
from nbkern.ops.mlp import fused
from nbkern.ops.mlp.layers import Layers
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View


class MlpKeywords(NamedTuple):
    dtype: Any
    tf32: Any
    activation: MarkedFunction  # `linear`'s epilogue


def plan_mlp(request: Request) -> Program:
    keywords: MlpKeywords = request.settings
    matrices = {name: request.named[name] for name in ("x", "weight0", "weight1")}
    inner = _shapes_of(matrices["x"], matrices["weight0"], ("x", "weight0"), "hidden")
    hidden = Layout.contiguous(inner.shape(), matrices["x"].dtype)
    outer = _shapes_of(hidden, matrices["weight1"], ("x @ weight0.T", "weight1"), "outputs")
    common, stored = product_types(matrices, request.out, keywords.dtype)
    require_floats(matrices, common)
    method = Method.of(common, request.arch, keywords.tf32, None)

    program = ProgramBuilder(request, Layout.contiguous(outer.shape(), stored))
    x, weight0, weight1 = (program.named[name] for name in matrices)

    def operand(shapes: BroadcastShapes, name: str, role: str) -> View | None:
        return shapes.operand(program, program.named[name], name, role) if name in program.named else None

    activation = Fused(version_of(keywords.activation), (operand(inner, "bias0", "PerColumn"), None))
    added = operand(outer, "bias1", "PerColumn"), operand(outer, "residual", "PerElement")
    epilogue = Fused(version_of(functions.linear(None)), added)
    rows = replace(inner, columns=x.shape[-1:]).spread(x)
    layers = Layers(rows, weight0, activation, weight1, epilogue, outer.spread(program.result))
    if obstacle := fused.obstacle(layers, method, program.card):
        program.reasons.append(f"It is two products, with the hidden values in scratch: {obstacle}.")
        with result_of(program, request) as result:
            outcome = _two_products(program, replace(layers, result=outer.spread(result)), method)
        return program.finish(*outcome)
    fused.plan(program, layers, common, request.out_spoils_input(fused.IN_PLACE))
    return program.finish("sm90")


def _shapes_of(x: Layout, weight: Layout, names: tuple[str, str], rows: str) -> BroadcastShapes:
    """Of one layer's result. `rows` is what an error calls the weight's."""
    if not x.shape:
        raise ValueError("x is a scalar; it must be (..., inputs).")
    if weight.shape[1:] != x.shape[-1:]:
        raise ValueError(
            f"{names[1]} has shape {weight.shape}; with {names[0]} {x.shape}, it must be ({rows}, {x.shape[-1]})."
        )
    return shapes_of(x, Layout.contiguous(weight.shape[::-1], weight.dtype), (names[0], f"{names[1]}.T"))


def _two_products(program: ProgramBuilder, layers: Layers, method: Method) -> Outcome:
    """With the kernels of two calls of `linear`."""
    if 0 in layers.result.shape:
        return "portable", None
    of_hidden = method.for_intermediates
    hidden = program.matrices((*layers.x.shape[:-1], layers.widths[1]), of_hidden.dtype)
    first = layers.x, layers.weight0, layers.activation, hidden, method
    second = hidden, layers.weight1, layers.epilogue, layers.result, of_hidden
    _, outcome = (_linear(program, *layer) for layer in program.in_turn((first, second)))
    return outcome


def _linear(program: ProgramBuilder, x: View, weight: View, epilogue: Fused, result: View, method: Method) -> Outcome:
    b = weight.mT.broadcast_to((*x.shape[:-2], *weight.shape[::-1]))
    is_idle = epilogue == Fused(version_of(functions.linear(None)), (None, None))
    return multiply(program, Problem.dense(x, b, result).giving([result], None if is_idle else epilogue), method)
