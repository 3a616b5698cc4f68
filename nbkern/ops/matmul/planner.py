"""From a call of `matmul` to its launches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.matmul import complex_numbers, dots, tiled
from nbkern.ops.matmul.choice import choose, path_for
from nbkern.ops.matmul.config import GemmConfig
from nbkern.ops.matmul.problem import Problem, result_shape
from nbkern.ops.matmul.promotion import product_types
from nbkern.ops.repack import closer_major, copy
from nbkern.plan.dtypes import BY_NAME, DType, float32, tfloat32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View


def plan_matmul(request: Request) -> Program:
    dtype, tf32, config = request.settings
    if not isinstance(tf32, bool | np.bool_):
        raise TypeError(f"tf32 is {tf32!r}; it must be True or False.")
    if not isinstance(config, GemmConfig | None):
        raise TypeError(f"config is {config!r}; it must be an nbkern.GemmConfig or None.")
    a, b = request.inputs
    operand_dtype, result_dtype = product_types(a, b, request.out, dtype)
    shape = result_shape(a, b, request.out)
    program = ProgramBuilder(request, request.out or Layout.contiguous(shape, result_dtype))
    if 0 in shape:
        program.reasons.append("The result is empty.")
        return program.finish("portable")
    if a.shape[-1] == 0:
        copy(program, None, program.result, "write zeros, as a sum of no terms is")
        return program.finish("portable")

    problem = wanted = Problem.of(program.inputs[0], program.inputs[1], program.result)
    if len(problem.batch) > BATCH_AXES:
        program.reasons.append(
            f"The strides leave more than {BATCH_AXES} batch axes, so all three arrays are repacked."
        )
        a_copy, b_copy = (_expanded(program, x, name) for name, x in (("a", problem.a), ("b", problem.b)))
        problem = Problem(a_copy, b_copy, program.matrices(problem.c.shape, result_dtype))
    elif request.out_overlaps_input:
        program.reasons.append("out overlaps an input, so the product is made in scratch.")
        problem = replace(problem, c=program.matrices(problem.c.shape, result_dtype, closer_major(problem.c)))
    made = problem.c
    if operand_dtype.kind == "complex":
        problem, made = complex_numbers.as_real(program, problem, operand_dtype)
        operand_dtype = problem.a.dtype
    if tf32 and operand_dtype == float32:
        operand_dtype = tfloat32
    path, chosen = _multiply(program, Problem.of(problem.a, problem.b, problem.c), operand_dtype, request.arch, config)
    if made != wanted.c:
        copy(program, made, wanted.c, "copy the product to its place")
    return program.finish(path, chosen)


def _multiply(
    program: ProgramBuilder, problem: Problem, dtype: DType, arch: str, config: GemmConfig | None
) -> tuple[str, Any]:
    path = path_for(dtype, program.card, arch)
    if dtype.kind == "uint" and problem.a.dtype == problem.b.dtype == dtype == problem.c.dtype:
        dtype = BY_NAME[dtype.name[1:]]  # they wrap alike, so one kernel serves both
        problem = Problem(*(View(x.pointer, replace(x.layout, dtype=dtype)) for x in (problem.a, problem.b, problem.c)))
    if config in (None, GemmConfig()) and dots.suits(problem, dtype, path):
        dots.plan(program, problem, float32 if dtype == tfloat32 else dtype)
        return "portable", None
    choice = choose(problem, float32 if dtype == tfloat32 and path == "portable" else dtype, path, program.card, config)
    tiled.plan(program, choice)
    return path, choice.config


def _expanded(program: ProgramBuilder, source: View, name: str) -> View:
    target = program.matrices(source.shape, source.dtype, closer_major(source))
    copy(program, source, target, f"repack {name} with one batch axis")
    return target
