"""`nbkern.linear_backward`: the gradients of `linear` in one call."""

from __future__ import annotations

import math
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays import launch_reduction
from nbkern.ops.arrays.totals import add_totals
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm import dots
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.totalled import SHALLOWEST, Totalled, starting_early
from nbkern.ops.gemm.planner import result_of
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.result_types import product_types, requested_dtype
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.repack import contiguous_copy
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View, merge_axes
from nbkern.runtime.dtypes import as_dtype


class _Keywords(NamedTuple):
    wants_x: bool
    wants_weight: bool
    bias_dtype: Any  # false if its gradient is not wanted, and True for the type of the weight's
    tf32: Any
    dtype: Any = None
    config: Any = None


def linear_backward(
    grad_out: Any,
    x: Any,
    weight: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """The gradients of `x @ weight.T + bias`, in one call.

    Args:
        grad_out: (..., outputs), the gradient of that sum. If the forward call had an activation, take the gradient
            through it first.
        x: (..., inputs).
        weight: (outputs, inputs).
        out: An array to take `grad_x`.
        dtype: The type of all three. By default `grad_x` has the type of `x`, and the others that of `weight`.
        tf32, config, stream: As for `nbkern.matmul`, for both products.

    Returns:
        `(grad_x, grad_weight, grad_bias)`.
    """
    return run(_BACKWARD, (grad_out, x, weight), out, (True, True, True, tf32, dtype, config), stream)


def linear_gradients(grad_out: Any, x: Any, weight: Any, *keywords: Any) -> list[Any]:
    """Only those that are wanted, with None for the others."""
    made = run(_BACKWARD, (grad_out, x, weight), None, keywords)
    rest = iter(made if type(made) is tuple else (made,))
    return [next(rest) if is_wanted else None for is_wanted in keywords[:3]]


def _plan(request: Request) -> Program:
    keywords = request.settings
    first, *further = filter(None, _results(request))
    program = ProgramBuilder(request, first, further)
    grad, x, weight = program.inputs
    wanted, results = keywords[:3], iter(program.results)
    _, grad_weight, grad_bias = (next(results) if is_wanted else None for is_wanted in wanted)

    outcome: Outcome = "portable", None
    rows, x_rows = as_matrix(program, grad, "grad_out"), grad_weight and as_matrix(program, x, "x")
    with ExitStack() as afterwards:  # where `out` is an input of the others, it is written last
        if keywords.wants_x:
            grad_x = afterwards.enter_context(result_of(program, request))
            outcome = multiply(program, *_product(request, grad, weight, grad_x))
        product = grad_weight and x_rows and _product(request, rows.mT, x_rows, grad_weight)
        if product and grad_bias and _can_total(program, *product):
            outcome = _with_totals(program, *product, grad_bias, follows_grad_x=keywords.wants_x)
        else:
            outcome = multiply(program, *product) if product else outcome
            if grad_bias and grad_bias.layout.size:
                launch_reduction(program, "sum", rows, (0,), grad_bias, rows.dtype, sum_dtype(rows.dtype))
    return program.finish(*outcome)


def _with_totals(
    program: ProgramBuilder, problem: Problem, method: Method, grad_bias: View, follows_grad_x: bool
) -> Outcome:
    """The weight's gradient and the bias's. The product takes each SM as soon as that of `grad_x` leaves it."""
    with program.beside_last(starting_early) if follows_grad_x else nullcontext():
        totalled = Totalled.of(program, problem.a.matrix, problem.sizes[1])
        path, config = multiply(program, Problem(totalled, problem.b, problem.c), method)
    assert config and config.tile
    program.reasons.append("The weight gradient's kernel also adds up grad_out, for the bias.")
    add_totals(program, totalled.written_parts(config.tile[2]), grad_bias)
    return path, config


def _results(request: Request) -> list[Any]:
    """The layout of each gradient that is wanted."""
    (grad, x, weight), keywords = request.inputs, request.settings
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {weight.shape}; it must be (outputs, inputs).")
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x has shape {x.shape}; with weight {weight.shape}, it must be (..., {inputs}).")
    if grad.shape != (*x.shape[:-1], outputs):
        raise ValueError(f"grad_out has shape {grad.shape}; it must be the result's, {(*x.shape[:-1], outputs)}.")
    of_all, of_x = requested_dtype(None, keywords.dtype), requested_dtype(request.out, keywords.dtype)
    given = {name: it.dtype for name, it in request.named.items()} | {"dtype": of_all, "out": of_x}
    for name, found in given.items():
        if found and (found.kind != "float" or found.is_fp8):
            raise TypeError(f"{name} is {found}; it must be a real float of 16 bits or more.")
    of_weight, of_bias = of_all or weight.dtype, keywords.bias_dtype
    return [
        keywords.wants_x and Layout.contiguous(x.shape, of_x or x.dtype),
        keywords.wants_weight and Layout.contiguous(weight.shape, of_weight),
        of_bias and Layout.contiguous((outputs,), of_weight if of_bias is True else as_dtype(of_bias, "bias")),
    ]


def as_matrix(program: ProgramBuilder, array: View, name: str) -> View:
    *leading, width = array.shape
    if not array.layout.size:
        return array.restrided((math.prod(leading), width), (0, 0))
    if len(leading) == 1:
        return array
    (merged,) = merge_axes([array], len(leading))
    if len(merged.shape) > 2:
        merged = contiguous_copy(program, array, f"repack {name} as rows")
        return merged.restrided((math.prod(leading), width), merged.strides[-2:])
    return merged if len(merged.shape) == 2 else merged.with_axis(0)


def _product(request: Request, a: View, b: View, c: View) -> tuple[Problem, Method]:
    operands, _ = product_types({"a": a.layout, "b": b.layout}, c.layout, None)
    shapes = shapes_of(a.layout, b.layout)
    problem = Problem.spread(shapes, Operand(a), Operand(b)).giving([shapes.spread(c)], None)
    return problem, Method.of(operands, request.arch, request.settings.tf32, request.settings.config)


def _can_total(program: ProgramBuilder, problem: Problem, method: Method) -> bool:
    """Whether it gets tiles of 16 bits with `a` on the left. With few rows, a swap gains more than this saves."""
    (path, dtype), config = method.on(program.card), method.config
    if path == "portable" or dtype.bits != 16 or 0 in problem.sizes or dots.suits(problem, dtype, path):
        return False
    if config.tile and any(depth < SHALLOWEST for depth in config.tile[2:]):
        return False
    return not problem.is_flat if config.swap is None else not config.swap


_BACKWARD = Operation("linear_backward", ("grad_out", "x", "weight"), _plan, _Keywords)
