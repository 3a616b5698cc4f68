"""The gradients of `linear` in one call, since Python is several times slower in autograd's threads."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbkern.launch.entry import Operation, run
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.dispatch import Method, multiply, run_alone
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.result_types import product_types
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers import functions
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View
from nbkern.runtime.dtypes import as_dtype


class _Keywords(NamedTuple):
    wants_x: bool
    wants_weight: bool
    bias_dtype: Any  # false if its gradient is not wanted
    tf32: bool


def _plan(request: Request) -> Program:
    (grad, x, weight), keywords = request.inputs, request.settings
    if any(it.dtype.kind != "float" or not it.size for it in request.inputs):
        raise TypeError("The matrices must be of real floats, and not empty.")
    rows, outputs = grad.shape
    bias = keywords.bias_dtype and Layout.contiguous((outputs,), as_dtype(keywords.bias_dtype, "bias"))
    first, *further = filter(None, (keywords.wants_x and x, keywords.wants_weight and weight, bias))
    program = ProgramBuilder(request, first, further)
    (upstream, inputs, weights), results = program.inputs, iter(program.results)

    def product(a: View, b: View, c: View, tf32: bool) -> Any:
        operands, _ = product_types({"a": a.layout, "b": b.layout}, c.layout, None)
        shapes = shapes_of(a.layout, b.layout)
        problem = Problem.spread(shapes, Operand(a), Operand(b)).giving([shapes.spread(c)], None)
        return multiply(program, problem, Method.of(operands, request.arch, tf32, None))

    if keywords.wants_x:
        outcome = product(upstream, weights, next(results), keywords.tf32)
    if keywords.wants_weight:
        outcome = product(upstream.mT, inputs, next(results), keywords.tf32)
    if bias:
        ones = program.matrices((1, rows), grad.dtype)
        fill = Fused(version_of(functions.one), (), (ones,))
        run_alone(program, upstream.restrided((1, rows), (0, 0)), fill, sum_dtype(grad.dtype), "make a row of ones")
        outcome = product(ones, upstream, next(results).with_axis(0), False)
    return program.finish(*outcome)


_GRADIENTS = Operation("linear's gradients", ("grad", "x", "weight"), _plan, _Keywords)


def linear_gradients(grad: Any, x: Any, weight: Any, *keywords: Any) -> list[Any]:
    """Those of `x`, `weight` and the bias, or None. It takes matrices whose shapes fit each other."""
    made = run(_GRADIENTS, (grad, x, weight), None, keywords)
    rest = iter(made if type(made) is tuple else (made,))
    return [next(rest) if is_wanted else None for is_wanted in keywords[:3]]
