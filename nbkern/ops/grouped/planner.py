"""From a call of `grouped_matmul` to its launches.

It is planned as a batch of products with all the rows in each. The schedule then gives each group only its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import Binding
from nbkern.ops.grouped.indices import COUNTS, count_rows, named_inputs
from nbkern.ops.matmul.frames import Frame, check_numbers
from nbkern.ops.matmul.fused import Fused
from nbkern.ops.matmul.planner import outputs_of, result_of, start_program
from nbkern.ops.matmul.problem import Groups, Problem
from nbkern.ops.matmul.promotion import product_types, require_floats
from nbkern.ops.matmul.routes import Method, Outcome, multiply_reals
from nbkern.ops.repack import copy
from nbkern.ops.scaled.planner import Scaling, check_fast_accumulate, operands_of, scaled_dtype
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import DType, float32, function_dtype, int32, int64, sum_dtype
from nbkern.plan.gemm_passes import Clear
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.strided import counts_argument, is_plain
from nbkern.plan.tiles import CHUNK
from nbkern.plan.view import View


def plan_grouped(request: Request) -> Program:
    _, tf32, config, _, _, *options, first, own = request.settings
    inputs = named_inputs(request)
    rows, (count, _, columns) = count_rows(inputs), inputs["b"].shape
    is_scaled = first is not None and "scale_a" in first.names
    operand_dtype, stored = _types(request, {name: inputs[name] for name in "ab"}, is_scaled)
    method = Method.of(operand_dtype, request.arch, tf32, config)
    _check_options(method, own, is_scaled, *options)
    program = start_program(request, Frame((), (rows,), (columns,)), own, stored, float32)

    views, arrays = dict(zip(inputs, program.inputs, strict=False)), iter(program.inputs[len(inputs) :])
    gather, scatter = (_counts(program, views[name], name) if name in views else None for name in COUNTS[1:])
    groups = Groups(_counts(program, views["group_sizes"], "group_sizes"), gather, scatter)
    frame, a = Frame((count,), (rows,), (columns,)), views["a"]
    with result_of(program, request, is_updated=True) as result:
        outputs = outputs_of(program, frame, result, own)
        problem = Problem(a.broadcast_to((count, *a.shape)), views["b"], frame.spread(result), groups=groups)
        if is_scaled:
            operands = _with_group_scalars(operands_of(first, arrays), count)
            scaling = Scaling.of(program, frame, problem, operands, *options)
            problem, method, fused = scaling.applied(
                program, problem, method, own and frame.attach(program, own, arrays)
            )
        else:
            fused = _in_turn(program, frame, (first, own), arrays)
        for new in program.further if request.out else (result, *program.further):
            _clear_rest(program, new, groups)
        outcome = _multiply(program, problem.giving(outputs, fused), method)
    return program.finish(*outcome)


def _types(request: Request, matrices: dict[str, Layout], is_scaled: bool) -> tuple[DType, DType]:
    """The operands' and the result's."""
    dtype, *_, first, own = request.settings
    if is_scaled:
        operands, stored = matrices["a"].dtype, scaled_dtype(matrices, request.out, dtype, own)
    else:
        for name, layout in matrices.items():
            if layout.dtype.is_fp8:
                raise TypeError(f"{name} is {layout.dtype}, which needs scales: pass scale_a and scale_b.")
        operands, stored = product_types(matrices, request.out, dtype)
        if first or own:
            require_floats(matrices, operands)
        if operands.kind == "complex":
            raise TypeError(f"the product would be {operands}; a grouped one must be real.")
    check_numbers([first, own], function_dtype(sum_dtype(operands)))
    return operands, stored


def _check_options(method: Method, own: Binding | None, is_scaled: bool, *options: Any) -> None:
    config, (block_a, block_b, fast_accumulate) = method.config, options
    check_fast_accumulate(fast_accumulate)
    if config.schedule not in (None, "tiles") or config.splits or config.swap:
        raise ValueError(f"config is {config}; a grouped product neither splits K nor swaps its operands.")
    if own and any(own.signature.results):
        raise ValueError(f"epilogue {own.signature.name} has a reduction; that of a grouped product can only store.")
    if not is_scaled and (block_a is not None or block_b is not None):
        raise ValueError("block_a or block_b is given, but there are no scales; pass scale_a and scale_b.")


def _counts(program: ProgramBuilder, view: View, name: str) -> View:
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


def _in_turn(
    program: ProgramBuilder, frame: Frame, bindings: tuple[Binding | None, ...], arrays: Iterator[View]
) -> Fused | None:
    first, second = (frame.attach(program, binding, arrays) if binding else None for binding in bindings)
    return first.then(second) if first and second else first or second


def _clear_rest(program: ProgramBuilder, result: View, groups: Groups) -> None:
    """Only the device knows whether the groups leave any rows of a new result. If so, scattered ones lie anywhere."""
    rows, size = result.shape[0], result.layout.span[1]
    if size:
        arguments = {
            "sizes": counts_argument(groups.sizes),
            "groups": groups.sizes.shape[0],
            "rows": rows,
            "skipped_bytes": 0 if groups.scatter else size // rows,
            "result": result.pointer,
            "size": size,
        }
        blocks = min(ceil_div(size, Clear.THREADS * CHUNK), program.card.sms * Clear.RESIDENT)
        program.launch("gemm.clear", Clear(), blocks, arguments, "zero the rows that no group has", Work())


def _multiply(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    if 0 in problem.c.shape:
        program.reasons.append("There is nothing to multiply.")
        return "portable", None
    if 0 in problem.a.shape:  # one term of zero still brings each row its group's bias
        count, rows, columns = problem.c.shape
        a, b = (program.matrices(shape, method.dtype) for shape in ((1, rows, 1), (1, 1, columns)))
        for zeros in (a, b):
            copy(program, None, zeros, "write zeros, as a sum of no terms is")
        groups = problem.groups and replace(problem.groups, gather=None)
        problem = replace(
            problem, a=a.broadcast_to((count, rows, 1)), b=b.broadcast_to((count, 1, columns)), groups=groups
        )
    return multiply_reals(program, problem, method)
