"""From a call of `scaled_matmul` to its launches."""

from __future__ import annotations

from nbkern.ops.gemm.dispatch import multiply
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.packed import operand_of
from nbkern.ops.gemm.planner import outputs_of, reduces_first, result_of, start_program
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.scaling import Scaling, operands_of, scaled_method_and_dtype
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.plan.dtypes import float32
from nbkern.plan.program import Program, Request


def plan_scaled(request: Request) -> Program:
    keywords, a, b = request.settings, request.named["a"], request.named["b"]
    scales, epilogue = keywords.built_in, keywords.epilogue
    shapes, is_reduced = shapes_of(a, b), reduces_first(epilogue)
    out = None if is_reduced else request.out
    method, stored = scaled_method_and_dtype(request, {"a": a, "b": b}, out, [scales, epilogue])
    program = start_program(request, shapes, epilogue, stored, float32)
    problem = Problem.spread(shapes, Operand(program.named["a"]), operand_of(program.named["b"], "b", method.dtype))
    scaling = Scaling.of(program, shapes, problem, operands_of(program, scales), keywords)
    with result_of(program, request, must_be_plain=is_reduced) as result:
        fused = epilogue and shapes.attach(program, epilogue)
        problem, method, fused = scaling.applied(program, problem, method, fused)
        outcome = multiply(program, problem.giving(outputs_of(program, shapes, result, epilogue), fused), method)
    return program.finish(*outcome)
