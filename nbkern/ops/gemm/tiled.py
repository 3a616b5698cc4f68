"""Plans the launches of a chosen tiled product: repacking, the product, and adding up partial sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from nbkern.kernels.gemm.passes.plan import Combine
from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.builder import ProgramBuilder, spec_of
from nbkern.ops.gemm.epilogues import Arguments, epilogue_argument
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.ranking import Choice
from nbkern.ops.repack import deliver
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.dtypes import function_dtype
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import has_vectors, strided
from nbkern.plan.view import View


def plan(program: ProgramBuilder, problem: Problem, choice: Choice) -> None:
    """The problem is as the kernel sees it."""
    kernel, division, batching = choice.kernel, choice.division, problem.batching
    tiling, sums = kernel.tiling, kernel.sum_dtype
    program.reasons += choice.reasons
    operands = _operands(program, problem, choice)
    made = [_stand_in(program, problem, kernel, c) if choice.fit.repacks_c(kernel) else c for c in problem.stored]
    partial_bytes = division.partial_slots * tiling.cluster * tiling.rows * tiling.columns * sums.itemsize
    shared: dict[str, Arguments] = {
        "partials": {"pointer": program.buffer(partial_bytes) if partial_bytes else NOWHERE},
        "schedule": batching.schedule_argument(tiling, division, problem.shape),
    }
    with epilogue_argument(
        program, problem.epilogue, problem.c.shape, tiling, kernel.warps, function_dtype(sums)
    ) as epilogue:
        results = _results(kernel, problem, made) | {"epilogue": epilogue}
        arguments = operands | shared | {"results": results}
        spec = spec_of(f"gemm.{choice.path}", kernel.compiled, choice.siblings)
        program.launch_spec(spec, choice.blocks, arguments, "multiply", _work(choice, made), kernel.cluster)
        if partial_bytes:
            vectorized = all(has_vectors(c, Combine.VEC) for c in made)
            combine = Combine(sums, problem.c.dtype, vectorized, kernel.epilogue and kernel.epilogue.unstaged())
            per_tile = ceil_div(tiling.rows * tiling.columns, Combine.THREADS * Combine.VEC)
            arguments = {name: fields | {"tiling": vars(tiling)} for name, fields in shared.items()}
            arguments["results"] = {"targets": numbered(map(strided, made)), "epilogue": epilogue}
            width = Combine.STRIP if choice.fit.result_major == "column" else tiling.columns
            arguments |= {"blocks_per_tile": divisor(per_tile), "width": divisor(width), "height": divisor(tiling.rows)}
            blocks = division.shared_patches * tiling.cluster * per_tile
            program.launch(
                "gemm.passes.combine", combine, blocks, arguments, "add the partial sums", Work(0, 0, partial_bytes)
            )
    deliver(program, *([c.without_broadcast_batch() for c in views] for views in (made, problem.stored)))


def _stand_in(program: ProgramBuilder, problem: Problem, kernel: Gemm, c: View) -> View:
    make = problem.batching.stand_in
    return make(program, c.mT).mT if kernel.result_major == "column" else make(program, c)


def _operands(program: ProgramBuilder, problem: Problem, choice: Choice) -> Arguments:
    kernel, fit, names = choice.kernel, choice.fit, "ba" if choice.swap else "ab"
    a, b = (
        operand.repacked(program, fitted.load, name) if fitted.repacks else operand
        for operand, fitted, name in zip((problem.a, problem.b), (fit.a, fit.b), names, strict=True)
    )
    repair = {"a": a.repair_argument("a"), "b": b.repair_argument("b")} if kernel.repairs else None
    return {
        "a": a.argument(kernel, "a"),
        "b": b.argument(kernel, "b"),
        "prologue": a.transform_argument(kernel, "a"),
        "rewrite": b.transform_argument(kernel, "b"),
        "scales": {"of_rows": a.scales_argument("a"), "of_columns": b.scales_argument("b")},
        "repair": repair,
    }


def _results(kernel: Gemm, problem: Problem, made: Sequence[View]) -> Arguments:
    targets = [problem.batching.target_argument(kernel, c) for c in made]
    if not (isinstance(kernel, HopperGemm) and problem.epilogue and kernel.epilogue):
        return {"targets": numbered(targets)}
    if (place := kernel.epilogue.streamed) is not None:
        source = problem.batching.target_argument(kernel, cast(View, problem.epilogue.operands[place]))
        return {"targets": numbered(targets), "streamed": {"source": source}}
    pairs = zip(problem.epilogue.operands, kernel.epilogue.operands, strict=True)
    staged = [view for view, plan in pairs if isinstance(view, View) and plan and plan.is_staged]
    sources = (access.argument(view) for access, view in zip(kernel.staged.values(), staged, strict=True))
    normalizer = {"tops": problem.epilogue.tops and strided(problem.epilogue.tops)}
    return {"targets": numbered(targets), "staged": {"sources": numbered(sources)}, "normalizer": normalizer}


def _work(choice: Choice, made: Sequence[View]) -> Work:
    kernel, tiling = choice.kernel, choice.kernel.tiling
    tiles = choice.division.patches * tiling.cluster
    terms, elements = choice.division.steps * tiling.depth, tiling.rows * tiling.columns
    loads = (kernel.a, tiling.rows), (kernel.b, tiling.columns)
    moved = tiles * sum(load.source_dtype.bytes_of(lines * terms * load.slices) for load, lines in loads)
    functions = (
        (kernel.a.transform, tiling.rows * terms),
        (kernel.b.transform, terms * tiling.columns),
        (kernel.epilogue, elements),
    )
    fused = tiles * sum(function.cost * count for function, count in functions if function)
    moved += sum(c.without_broadcast_batch().layout.size * c.dtype.itemsize for c in made)
    return Work.on_path(choice.path, tiles * elements * terms * kernel.products, moved, further_scalar=fused)
