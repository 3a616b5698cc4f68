"""`gemm` of complex numbers: the plain product, and then a pass that scales it and adds the rest.

An epilogue sees one real sum at a time, and a complex factor needs both parts of an element.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from nbkern.kernels.arrays.plan import Formula
from nbkern.ops.arrays.mapping import Term, launch_map, writable_results
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import ARRAY, Binding, version_of
from nbkern.ops.gemm.broadcast import BroadcastShapes, check_numbers
from nbkern.ops.gemm.dispatch import multiply
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import method_and_dtype, plan_matmul
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers import functions
from nbkern.plan.dtypes import DType
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View, part_dtype

COMPLEX = complex, np.complexfloating
_IMAGINARY = "{}.imag"  # the name of a number's second scalar


def split_numbers(operands: dict[str, Any]) -> None:
    """A complex `alpha` or `beta` becomes two real scalars. Otherwise it would be an array, uploaded at each call."""
    for name in ("alpha", "beta"):
        if isinstance(number := operands[name], COMPLEX):
            operands[name], operands[_IMAGINARY.format(name)] = float(number.real), float(number.imag)


def plan_gemm(request: Request) -> Program:
    matrices, binding = {name: request.named[name] for name in ("a", "b")}, request.settings.epilogue
    shapes = shapes_of(matrices["a"], matrices["b"])
    method, stored = method_and_dtype(request, matrices, request.out, ())
    if method.dtype.kind != "complex":
        _refuse_complex_operands(request, binding, method.dtype)
        return plan_matmul(request)
    if binding.user != version_of(functions.gemm(None)):
        raise TypeError(f"The product is {method.dtype}, and an activation needs a real one; leave activation out.")

    program, real = ProgramBuilder(request, Layout.contiguous(shapes.shape(), stored)), part_dtype(method.dtype)
    operands = _operands(program, request, shapes, binding, real)
    with writable_results(program, request, in_place=["c"]) as (result,):
        is_c = result == program.result and request.out_overlaps_input
        sums = result if stored == method.dtype and not is_c else program.contiguous(result.shape, method.dtype)
        problem = Problem.spread(shapes, Operand(program.named["a"]), Operand(program.named["b"]))
        outcome = multiply(program, problem.giving([shapes.spread(sums)], None), method)
        sources = [Term(it, real) for it in (*shapes.spread(sums).parts(), *operands)]
        targets = [Term(it, real) for it in shapes.spread(result).parts()]
        launch_map(program, Formula(version_of(functions.complex_gemm), real), sources, targets, "scale and add")
    return program.finish(*outcome)


def _refuse_complex_operands(request: Request, binding: Binding, product: DType) -> None:
    arrays, scalars = request.named, dict(request.scalars)
    for name in binding.names:
        if _IMAGINARY.format(name) in scalars or (name in arrays and arrays[name].dtype.kind == "complex"):
            raise TypeError(
                f"{name} is complex, but the product is {product}; pass a complex dtype or out, such as complex64."
            )


def _operands(
    program: ProgramBuilder, request: Request, shapes: BroadcastShapes, binding: Binding, real: DType
) -> list[View | float]:
    """The real and the imaginary part of each. What is not there is 0."""
    scalars = dict(request.scalars)
    imaginary = [scalars.get(_IMAGINARY.format(name), 0.0) for name in binding.names]
    check_numbers([binding, replace(binding, values=tuple(imaginary))], real)
    parts: list[Any] = []
    for operand, value, second in zip(binding.signature.operands, binding.values, imaginary, strict=True):
        if value is ARRAY:
            views = program.named[operand.name].parts()
            parts += (shapes.operand(program, it, operand.name, operand.role) if it else 0.0 for it in views)
        elif value is not None and operand.role == "PerColumn":
            raise ValueError(f"{operand.name} is a number; it must be an array, with a value for each column.")
        else:
            parts += (0.0 if value is None else value, second)
    return parts
