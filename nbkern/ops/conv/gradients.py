"""From a call of `conv_backward` to its launches."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbkern.ops.arrays import clear, launch_reduction
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv import implicit
from nbkern.ops.conv.geometry import Geometry
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.conv.planner import check_types, convolve, first_result, source_of
from nbkern.ops.conv.routes import as_filters, route_for
from nbkern.ops.flags import read_flag
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm.broadcast import check_numbers
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.result_types import product_types, requested_dtype
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View

GRADIENTS = "x", "weight", "bias"


class BackwardKeywords(NamedTuple):
    transposed: Any
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: Any
    layout: Any
    dtype: Any
    tf32: Any
    config: Any
    wants: tuple[bool, ...]
    prologue: Binding | None


def plan_backward(request: Request) -> Program:
    keywords, transposed = request.settings, read_flag(request.settings.transposed, "transposed")
    geometry, layouts = _checked(request, transposed)
    program = ProgramBuilder(request, layouts[0], layouts[1:], keeps_strides=True)
    grad, weight = geometry.result.spread(program.named["grad_out"]), program.named["weight"]
    source, outcomes = source_of(program, geometry, keywords.prologue), []

    def method_for(other: View, result: View) -> Method:
        operands, _ = product_types({"grad_out": grad.layout, "x": other.layout}, result.layout, None)
        check_numbers([keywords.prologue], sum_dtype(operands))
        return Method.of(operands, request.arch, keywords.tf32, keywords.config)

    with first_result(program, request) as first:
        results = iter((first, *program.further))
        grad_x, grad_weight, grad_bias = (next(results) if is_wanted else None for is_wanted in keywords.wants)
        if grad_bias and grad_bias.layout.size:
            launch_reduction(
                program, "sum", grad, range(len(grad.shape) - 1), grad_bias, grad.dtype, sum_dtype(grad.dtype)
            )
        filters, upstream = as_filters(weight, geometry.groups, not transposed), Source(grad)
        has_taps = grad.layout.size and any(it.taps > 1 for it in geometry.slides)
        if grad_x and grad_weight and has_taps and route_for(filters, method_for(weight, grad_x)) is implicit:
            upstream = upstream.in_chunks(program, grad.dtype)  # once, for both
        if grad_weight:
            with program.temporaries():
                result, method = as_filters(grad_weight, geometry.groups, False), method_for(source.x, grad_weight)
                outcomes.append(_weight_gradient(program, source, upstream, geometry, transposed, result, method))
        if grad_x:
            outputs, method = Outputs(geometry.x.spread(grad_x)), method_for(weight, grad_x)
            outcomes.append(convolve(program, upstream, filters, geometry.slides, not transposed, outputs, method))
    return program.finish(*(outcomes[0] if outcomes else ("portable", None)))


def _weight_gradient(
    program: ProgramBuilder, x: Source, grad: Source, geometry: Geometry, transposed: bool, result: View, method: Method
) -> Outcome:
    if not (x.x.layout.size and grad.x.layout.size):
        clear(program, result, "write zeros, as a sum of no terms is")
        return "portable", None
    slid, other = (grad, x.transformed(program, method.dtype)) if transposed else (x, grad)
    return route_for(result, method).weight_gradient(program, slid, other.x, geometry.slides, result, method)


def _checked(request: Request, transposed: bool) -> tuple[Geometry, list[Layout]]:
    """And the layout of each gradient that is wanted."""
    keywords, (grad, x, weight) = request.settings, request.inputs[:3]
    if not 3 <= len(weight.shape) <= 5:
        raise ValueError(
            f"weight has shape {weight.shape}; it must have two axes of channels, and one to three of taps."
        )
    geometry = Geometry.of(x, weight, len(weight.shape) - 2, transposed, keywords)
    if grad.shape != geometry.result.shape():
        raise ValueError(f"grad_out has shape {grad.shape}; it must be the result's, {geometry.result.shape()}.")
    check_types({"grad_out": grad, "x": x, "weight": weight})
    asked = requested_dtype(None, keywords.dtype)
    of_x, of_weight = asked or x.dtype, asked or weight.dtype
    dtypes = [dtype for dtype, is_wanted in zip((of_x, of_weight, of_weight), keywords.wants, strict=True) if is_wanted]
    dtypes[0] = requested_dtype(request.out, keywords.dtype) or dtypes[0]
    for dtype in dtypes:
        if dtype.kind != "float" or dtype.is_fp8:
            raise TypeError(f"A gradient would be {dtype}; give a dtype that is a real float of 16 bits or more.")
    shapes = (None, weight.shape, geometry.result.columns)
    wanted = [shape for shape, is_wanted in zip(shapes, keywords.wants, strict=True) if is_wanted]
    return geometry, [
        Layout.contiguous(shape, dtype) if shape else geometry.x.layout_of(None, dtype, dtype)
        for shape, dtype in zip(wanted, dtypes, strict=True)
    ]
