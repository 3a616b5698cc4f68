"""From a call of `matmul`, or of a layer that is one product, to its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm.broadcast import BroadcastShapes, axes_of, check_numbers
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.fused import Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.packed import operand_of
from nbkern.ops.gemm.operands.paired import as_one
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.result_types import product_types, require_floats
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.repack import closer_major, copy
from nbkern.plan.dtypes import DType, bfloat16, float16, float32, sum_dtype
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout
from nbkern.plan.packing import Packing
from nbkern.plan.program import Program, Request
from nbkern.plan.strided import is_plain
from nbkern.plan.view import View


class ProductKeywords(NamedTuple):
    dtype: Any
    tf32: Any
    config: Any
    epilogue: Binding | None = None
    prologue: Binding | None = None


def plan_matmul(request: Request) -> Program:
    functions = [it for it in (request.settings.prologue, request.settings.epilogue) if it]
    return plan_product(request, shapes_of(request.named["a"], request.named["b"]), ("a", "b"), functions)


def plan_product(
    request: Request,
    shapes: BroadcastShapes,
    names: Sequence[str],
    functions: Sequence[Binding | None],
    transposes: bool = False,
    multiply: Callable[[ProgramBuilder, Problem, Method], Outcome] = multiply,
) -> Program:
    """`names` are those of `a`, `b` and perhaps a second `b`. With any `functions`, they must be real floats."""
    prologue, epilogue = request.settings.prologue, request.settings.epilogue
    matrices = {name: request.named[name] for name in names}
    is_reduced = reduces_first(epilogue)
    method, stored = method_and_dtype(request, matrices, None if is_reduced else request.out, functions)
    program = start_program(request, shapes, epilogue, stored, sum_dtype(method.dtype))

    a, *others = (program.named[name] for name in names)
    views = (view.mT if transposes else view for view in others)
    b = as_one(*(operand_of(view, name, method.dtype) for view, name in zip(views, names[1:], strict=True)))
    of_a = replace(shapes, columns=a.shape[-1:])
    with result_of(program, request, must_be_plain=is_reduced) as result:
        outputs = outputs_of(program, shapes, result, epilogue)
        problem = Problem.spread(shapes, Operand(a, prologue and of_a.attach(program, prologue)), b)
        fused = epilogue and shapes.attach(program, epilogue)
        outcome = multiply(program, problem.giving(outputs, fused), method)
    return program.finish(*outcome)


def method_and_dtype(
    request: Request, matrices: Mapping[str, Layout], out: Layout | None, functions: Sequence[Binding | None]
) -> tuple[Method, DType]:
    """How to multiply, and the stored results' type. Every product has the keywords that this reads."""
    keywords = request.settings
    plain = {name: it for name, it in matrices.items() if not isinstance(it.dtype, Packing)}
    operands, stored = product_types(plain, out, keywords.dtype)
    if len(plain) < len(matrices) and operands not in (float16, bfloat16, float32):
        raise TypeError(
            f"The product would be {operands}; with a packed weight it must be float16, bfloat16 or float32. "
            "Activations of 8 bits go with a 2:4 weight, in scaled_matmul."
        )
    if functions:
        require_floats(matrices, operands)
        check_numbers(functions, sum_dtype(operands))
    return Method.of(operands, request.arch, keywords.tf32, keywords.config), stored


def start_program(
    request: Request, shapes: BroadcastShapes, epilogue: Binding | None, stored: DType, sums: DType
) -> ProgramBuilder:
    first, *further = (shapes.layout_of(result, stored, sums) for result in _results_of(epilogue))
    return ProgramBuilder(request, first, further, keeps_strides=True)


def outputs_of(
    program: ProgramBuilder, shapes: BroadcastShapes, first: View, epilogue: Binding | None
) -> list[View | Reduced]:
    """The program's results, as the epilogue gives them."""
    return [
        Reduced(kind, (shapes.spread(view, *axes_of(kind)),)) if kind else shapes.spread(view)
        for kind, view in zip(_results_of(epilogue), (first, *program.further), strict=True)
    ]


def reduces_first(epilogue: Binding | None) -> bool:
    """Whether `out` takes a reduction, and so says nothing of the stored results' type."""
    return _results_of(epilogue)[0] is not None


def _results_of(epilogue: Binding | None) -> tuple[Reduction | None, ...]:
    return epilogue.signature.results if epilogue else (None,)


@contextmanager
def result_of(
    program: ProgramBuilder, request: Request, must_be_plain: bool = False, is_updated: bool = False
) -> Iterator[View]:
    """Where the launches made inside should put the first result. If it `is_updated`, they may leave some of it."""
    wanted = made = program.result
    if wanted.layout.size and (request.out_overlaps_input or (must_be_plain and not is_plain(wanted))):
        program.reasons.append("out overlaps an input, or is misaligned, so the result is made in scratch.")
        if len(wanted.shape) < 2:
            made = program.contiguous(wanted.shape, wanted.dtype)
        else:
            made = program.matrices(wanted.shape, wanted.dtype, closer_major(wanted))
        if is_updated:
            copy(program, wanted, made, "copy out to scratch")
    yield made
    if made != wanted:
        copy(program, made, wanted, "copy the product to out")
