"""From a call of `grouped_matmul` to its launches.

It is planned as a batch of products with all the rows in each. The schedule then gives each group only its own.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig, shares_steps
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply_reals
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.grouped.groups import Groups
from nbkern.ops.gemm.grouped.indices import COUNTS, count_rows
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.gathered import Gathered
from nbkern.ops.gemm.operands.packed import operand_of
from nbkern.ops.gemm.operands.paired import as_one
from nbkern.ops.gemm.planner import method_and_dtype, outputs_of, result_of, start_program
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.scaling import Scaling, operands_of, scaled_method_and_dtype
from nbkern.ops.repack import copy
from nbkern.plan.dtypes import DType, float32, int32, int64
from nbkern.plan.layout import Layout
from nbkern.plan.packing import Packing
from nbkern.plan.program import Program, Request
from nbkern.plan.strided import is_plain
from nbkern.plan.view import View


def plan_grouped(request: Request) -> Program:
    keywords, inputs = request.settings, request.named
    first, own = keywords.built_in, keywords.epilogue
    rows, (count, _, columns) = count_rows(inputs), inputs["b"].shape
    is_scaled = first is not None and "scale_a" in first.names
    matrices, functions = {name: inputs[name] for name in "ab"}, [it for it in (first, own) if it]
    is_packed = isinstance(inputs["b"].dtype, Packing)
    if is_packed and (is_scaled or inputs["a"].dtype.bits == 8):
        raise ValueError("b is packed, so a must be a float of 16 or 32 bits, with no scale_a or scale_b.")
    read_types = scaled_method_and_dtype if is_scaled else _unscaled_method_and_dtype
    method, stored = read_types(request, matrices, request.out, functions)
    read_flag(keywords.fast_accumulate, "fast_accumulate")
    _check_options(
        replace(method.config, swap=None) if is_packed else method.config,
        own,
        is_scaled,
        [keywords.block_a, keywords.block_b],
    )
    program = start_program(request, BroadcastShapes((), (rows,), (columns,)), own, stored, float32)

    views = program.named
    gather, scatter = (readable_counts(program, views[name], name) if name in views else None for name in COUNTS[1:])
    groups = Groups(readable_counts(program, views["group_sizes"], "group_sizes"), scatter)
    shapes, matrix = BroadcastShapes((count,), (rows,), (columns,)), views["a"].broadcast_to((count, *views["a"].shape))
    a = Gathered(matrix, indices=gather) if gather else Operand(matrix)
    with result_of(program, request, is_updated=True) as result:
        outputs = outputs_of(program, shapes, result, own)
        problem = Problem(a, operand_of(views["b"], "b", method.dtype), shapes.spread(result), batching=groups)
        if is_scaled:
            operands = _with_group_scalars(operands_of(program, first), count)
            scaling = Scaling.of(program, shapes, problem, operands, keywords)
            fused = own and shapes.attach(program, own)
            problem, method, fused = scaling.applied(program, problem, method, fused)
        else:
            attached = [shapes.attach(program, binding) for binding in functions]
            fused = functools.reduce(Fused.then, attached) if attached else None
        for new in program.further if request.out else (result, *program.further):
            groups.clear_rest(program, new)
        outcome = multiply_groups(program, problem.giving(outputs, fused), method)
    return program.finish(*outcome)


def _unscaled_method_and_dtype(
    request: Request, matrices: Mapping[str, Layout], out: Layout | None, functions: Sequence[Binding | None]
) -> tuple[Method, DType]:
    for name, layout in matrices.items():
        if layout.dtype.is_fp8:
            raise TypeError(f"{name} is {layout.dtype}, which needs scales: pass scale_a and scale_b.")
    method, stored = method_and_dtype(request, matrices, out, functions)
    if method.dtype.kind == "complex":
        raise TypeError(f"the product would be {method.dtype}; a grouped one must be real.")
    return method, stored


def _check_options(config: GemmConfig, own: Binding | None, is_scaled: bool, blocks: Sequence[Any]) -> None:
    if (shares_steps(config) and config.schedule != CLUSTER_SPLIT_K) or config.swap:
        raise ValueError(f"config is {config}; a grouped product never swaps, and splits K only in clusters.")
    if own and any(own.signature.results):
        raise ValueError(f"epilogue {own.signature.name} has a reduction; that of a grouped product can only store.")
    if not is_scaled and any(block is not None for block in blocks):
        raise ValueError("block_a or block_b is given, but there are no scales; pass scale_a and scale_b.")


def readable_counts(program: ProgramBuilder, view: View, name: str) -> View:
    if not view.layout.size or (view.dtype in (int32, int64) and is_plain(view)):
        return view
    made = program.contiguous(view.shape, int64)
    copy(program, view, made, f"repack {name} as {int64}")
    return made


def _with_group_scalars(operands: list[Any], groups: int) -> list[Any]:
    """A `scale_b` of one axis has a scalar for each group."""
    scale_a, scale_b, bias = operands
    if not isinstance(scale_b, View) or len(scale_b.shape) != 1:
        return operands
    if scale_b.shape[0] not in (1, groups):
        raise ValueError(
            f"scale_b has shape {scale_b.shape}; with one axis it has a scalar for each group, so it must be "
            f"({groups},). For a scale for each column, pass (groups, 1, N) or (1, N)."
        )
    return [scale_a, scale_b.with_axis(-1).with_axis(-1), bias]


def multiply_groups(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    if 0 in problem.c.shape:
        program.reasons.append("There is nothing to multiply.")
        return "portable", None
    if 0 in problem.a.shape:  # one term of zero still brings each row its group's bias
        count, rows, columns = problem.c.shape
        a, b = (program.matrices(shape, method.dtype) for shape in ((1, rows, 1), (1, 1, columns)))
        for zeros in (a, b):
            copy(program, None, zeros, "write zeros, as a sum of no terms is")
        a, b = a.broadcast_to((count, rows, 1)), b.broadcast_to((count, 1, columns))
        problem = replace(problem, a=Operand(a), b=as_one(*[Operand(b)] * len(problem.b.matrices)))
    return multiply_reals(program, problem, method)
