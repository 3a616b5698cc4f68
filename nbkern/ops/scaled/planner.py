"""From a call of `scaled_matmul` to its launches."""

from __future__ import annotations

from nbkern.ops.flags import read_flag
from nbkern.ops.matmul.planner import outputs_of, reduces_first, result_of, start_program
from nbkern.ops.matmul.problem import Problem
from nbkern.ops.matmul.routes import multiply
from nbkern.ops.matmul.shapes import frame_of
from nbkern.ops.scaling import Scaling, operands_of, scaled_method_and_dtype
from nbkern.plan.dtypes import float32
from nbkern.plan.program import Program, Request


def plan_scaled(request: Request) -> Program:
    (*blocks, fast_accumulate, scales, epilogue), (a, b) = request.settings[3:], request.inputs[:2]
    frame, is_reduced = frame_of(a, b), reduces_first(epilogue)
    out, fast_accumulate = None if is_reduced else request.out, read_flag(fast_accumulate, "fast_accumulate")
    method, stored = scaled_method_and_dtype(request, {"a": a, "b": b}, out, [scales, epilogue])
    program = start_program(request, frame, epilogue, stored, float32)
    problem, arrays = Problem.spread(frame, *program.inputs[:2]), iter(program.inputs[2:])
    scaling = Scaling.of(program, frame, problem, operands_of(scales, arrays), blocks, fast_accumulate)
    with result_of(program, request, must_be_plain=is_reduced) as result:
        fused = epilogue and frame.attach(program, epilogue, arrays)
        problem, method, fused = scaling.applied(program, problem, method, fused)
        outcome = multiply(program, problem.giving(outputs_of(program, frame, result, epilogue), fused), method)
    return program.finish(*outcome)
