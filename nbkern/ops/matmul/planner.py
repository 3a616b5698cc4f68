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
    if request.out_overlaps_input:
        program.reasons.append("out overlaps an input, so the product is made in scratch.")
        problem = replace(problem, c=program.matrices(problem.c.shape, result_dtype, closer_major(problem.c)))
    with program.over_batches((problem.a, problem.b, problem.c), len(problem.batch), BATCH_AXES) as inner:
        path, chosen = _multiply_any(program, Problem(*inner), operand_dtype, bool(tf32), request.arch, config)
    if problem.c != wanted.c:
        copy(program, problem.c, wanted.c, "copy the product to out")
    return program.finish(path, chosen)


def _multiply_any(
    program: ProgramBuilder, problem: Problem, dtype: DType, tf32: bool, arch: str, config: GemmConfig | None
) -> tuple[str, Any]:
    real, made = complex_numbers.as_real(program, problem, dtype) if dtype.kind == "complex" else (problem, problem.c)
    dtype = real.a.dtype if dtype.kind == "complex" else dtype
    dtype = tfloat32 if tf32 and dtype == float32 else dtype
    outcome = _multiply(program, Problem.of(real.a, real.b, real.c), dtype, arch, config)
    if made != problem.c:
        copy(program, made, problem.c, "repack the result")
    return outcome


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
