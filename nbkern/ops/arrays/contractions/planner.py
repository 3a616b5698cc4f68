"""From a call of `einsum` or `tensordot` to its launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbkern.kernels.arrays.plan import Formula
from nbkern.ops import repack
from nbkern.ops.arrays.contractions.order import Step, steps_of
from nbkern.ops.arrays.contractions.products import contract
from nbkern.ops.arrays.contractions.subscripts import Equation, Modes, einsum_equation, lengths_of, tensordot_equation
from nbkern.ops.arrays.contractions.tensors import Lengths, Tensor, among, without
from nbkern.ops.arrays.contractions.weighted_sums import UNSWAPPED, weighted_sums
from nbkern.ops.arrays.formulas import FORMULAS, complex_product
from nbkern.ops.arrays.mapping import Term, convert, launch_map, writable_results
from nbkern.ops.arrays.reductions import launch_reduction
from nbkern.ops.arrays.ufuncs import compiled_formula
from nbkern.ops.arrays.walks import check_size
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.planner import method_and_dtype
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, bool_, function_dtype, sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View, part_dtype


class Keywords(NamedTuple):
    subscripts: Any  # or `tensordot`'s axes
    dtype: Any
    tf32: Any
    config: Any


def plan_einsum(request: Request) -> Program:
    return _plan(request, einsum_equation(request.settings.subscripts, request.named))


def plan_tensordot(request: Request) -> Program:
    return _plan(request, tensordot_equation(request.settings.subscripts, *request.inputs))


def floats_first(operands: Mapping[str, Layout]) -> dict[str, Layout]:
    """Promotion in pairs then gives NumPy's common type: int8, uint8 and float16 have float16."""
    return dict(sorted(operands.items(), key=lambda it: it[1].dtype.kind not in ("float", "complex")))


def _plan(request: Request, equation: Equation) -> Program:
    lengths = lengths_of(equation, request.named)
    method, stored = method_and_dtype(request, floats_first(request.named), request.out, ())
    program = ProgramBuilder(request, Layout.contiguous(tuple(lengths[mode] for mode in equation.result), stored))
    if 0 in lengths.values():
        if program.result.layout.size:
            repack.copy(program, None, program.result, "write zeros, as a sum of no terms is")
        return program.finish("portable")

    tensors = list(map(Tensor.of, program.inputs, equation.operands))
    for it in tensors:
        check_size(it.view.shape)
    longer = tuple(mode for mode in equation.result if lengths[mode] != 1)
    steps = steps_of(Equation(tuple(it.modes for it in tensors), longer), lengths)
    modes = [*(it.modes for it in tensors), *(step.kept for step in steps)]
    later = method.for_intermediates
    outcome: Outcome = "portable", None
    with writable_results(program, request) as (result,):
        whole = Tensor.of(result, equation.result)
        for step in steps:
            if problem := _last_two_as_one(steps, step, tensors, whole, lengths, method, program.card):
                program.reasons.append("The last operand weights the product in its epilogue, which sums each row.")
                outcome = multiply(program, problem, replace(method, config=UNSWAPPED))
                break
            sources = [tensors[at] for at in step.sources]
            if step is steps[-1]:
                target = whole
            else:
                target = Tensor.scratch(program, _layout_for_next(steps, step, tensors, modes), lengths, later.dtype)
            if len(sources) == 1:
                _sum(program, sources[0], target, lengths, method.dtype)
            elif without(sources[0].modes, step.kept):
                own = method if max(step.sources) < len(program.inputs) else later
                outcome = contract(program, sources[0], sources[1], target, lengths, own)
            else:
                _multiply(program, [it.along(target.modes, lengths) for it in sources], target.view, method.dtype)
            tensors.append(target)
    return program.finish(*outcome)


def _last_two_as_one(
    steps: Sequence[Step],
    step: Step,
    tensors: list[Tensor],
    result: Tensor,
    lengths: Lengths,
    method: Method,
    card: Card,
) -> Problem | None:
    """If `step` is the last but one."""
    if len(steps) < 2 or step is not steps[-2] or len(step.sources) == 1:
        return None
    a, b, weights = (tensors[at] for at in step.sources + steps[-1].sources if at < len(tensors))
    return weighted_sums(a, b, weights, result, lengths, method, card)


def _layout_for_next(steps: Sequence[Step], step: Step, tensors: list[Tensor], modes: list[Modes]) -> list[Modes]:
    """Groups of the modes of this step's result, which the step that uses it can take as its batch, lines and K."""
    made, first, last = len(tensors), tensors[step.sources[0]].modes, tensors[step.sources[-1]].modes
    shared = among(among(first, last), step.kept)
    as_made = [shared, without(first, last), without(last, first)]
    user = next(it for it in steps if made in it.sources)
    (other,) = (at for at in user.sources if at != made)
    others = tensors[other].modes if other < made else modes[other]
    own = sum(as_made, ())
    if not (terms := among(without(others, user.kept), own)):
        return as_made
    batch, lines = without(among(others, own), terms), without(own, others)
    # K comes last, as every kernel likes it, if this step can write its lines along that.
    ends = as_made[1][-1:] + as_made[2][-1:] or shared[-1:]
    return [batch, lines, terms] if terms[-1] in ends else [batch, terms, lines]


def _real(dtype: DType) -> DType:
    return part_dtype(dtype) if dtype.kind == "complex" else dtype


def _sum(program: ProgramBuilder, source: Tensor, target: Tensor, lengths: Lengths, dtype: DType) -> None:
    """Over the modes that the target lacks, if there are any."""
    x = source.along(target.modes + without(source.modes, target.modes), lengths)
    if not (axes := range(len(target.modes), len(source.modes))):
        convert(program, x, target.view, "copy")
        return
    held = sum_dtype(_real(dtype))
    name, seen_as = ("any", bool_) if dtype == bool_ else ("sum", held)
    for part, total in zip(x.parts(), target.view.parts(), strict=True):
        if part and total:
            launch_reduction(program, name, part, axes, total, seen_as, held)
        elif total:
            repack.copy(program, None, total, "write zeros as the imaginary parts")


def _multiply(program: ProgramBuilder, factors: Sequence[View], target: View, dtype: DType) -> None:
    sums = sum_dtype(_real(dtype))
    seen_as = sums if sums.kind == "float" else dtype
    if dtype.kind == "complex":
        function, targets = complex_product, [*target.parts()]
        values = [part or 0.0 for factor in factors for part in factor.parts()]
    else:
        function, targets, values = FORMULAS[np.multiply], [target], [*factors]
    formula = Formula(compiled_formula(function, len(targets)), function_dtype(sums))
    read, written = ([Term(it, seen_as) for it in its] for its in (values, targets))
    launch_map(program, formula, read, written, "multiply elements")
