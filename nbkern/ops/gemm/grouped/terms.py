"""The gradient of a grouped product's matrices: a batch of products, whose entries share K out.

Each group's rows are first copied and padded with zeros to whole steps, so no loader needs a mask. A group is never
split among blocks, so a few small matrices leave SMs idle.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.plan import Batching, Gemm, Load
from nbkern.kernels.grouped.plan import Pad
from nbkern.launch.entry import Operation, run
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.batches import Batch
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply_reals
from nbkern.ops.gemm.grouped.indices import COUNTS
from nbkern.ops.gemm.grouped.padding import Padding, check_padded_rows, pad, spread
from nbkern.ops.gemm.grouped.planner import readable_counts
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import ProductKeywords, method_and_dtype, result_of
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import closer_major, copy, made_plain
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import int32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.schedule import Division, Tiling
from nbkern.plan.strided import counts_argument
from nbkern.plan.view import View


@dataclass(frozen=True)
class TermGroups(Batch):
    """Batch entry g of the problem has only the terms of group g."""

    starts: View
    terms: int

    plan = Batching("grouped terms", is_static=False)  # which keeps K and the batch whole

    @staticmethod
    def mean_terms(terms: int, shape: tuple[int, ...]) -> int:
        return ceil_div(terms, shape[0])

    def schedule_argument(self, tiling: Tiling, division: Division, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"tiles": division.argument(tiling, shape), "starts": counts_argument(self.starts), "terms": self.terms}


@dataclass(frozen=True)
class _Padded(Operand):
    def completed(self, load: Load) -> Load:
        return replace(load, deepest=Pad.STEP)

    @staticmethod
    def check(kernel: Gemm) -> None:
        if Pad.STEP % kernel.tiling.depth:
            raise ValueError(f"where groups share K out, a tile's depth must divide {Pad.STEP}")


def multiply_terms(program: ProgramBuilder, a: View, b: View, c: View, padding: Padding, method: Method) -> Outcome:
    """`c[g] = a[rows of g].T @ b[rows of g]`, where `a` and `b` have the padding's rows."""
    if closer_major(c) == "column":
        a, b, c = b, a, c.mT
    left, right = (_Padded(it.broadcast_to((c.shape[0], *it.shape))) for it in (a.mT, b))
    with program.temporaries():
        return multiply_reals(program, Problem(left, right, c, batching=TermGroups(padding.starts, a.shape[0])), method)


def grouped_outer(
    a: Any,
    b: Any,
    group_sizes: Any,
    *,
    gather: Any = None,
    scatter: Any = None,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: Any = None,
    stream: Any = None,
) -> Any:
    """For each group, the sum over its rows r of `outer(a[gather[r]], b[scatter[r]])`.

    With the gradient of `grouped_matmul`'s result as `b`, it is that of its matrices. Sizes and indices count as they
    do on the device there, and a row with a bad index adds nothing.
    """
    return run(_OUTER, (a, b, group_sizes), out, (dtype, tf32, config), stream, {"gather": gather, "scatter": scatter})


def _plan(request: Request) -> Program:
    inputs, rows = request.named, _count_rows(request)
    method, stored = method_and_dtype(request, {name: inputs[name] for name in "ab"}, request.out, [None])
    (groups,), widths = inputs["group_sizes"].shape, [inputs[name].shape[1] for name in "ab"]
    check_padded_rows(rows, groups)
    program = ProgramBuilder(request, Layout.contiguous((groups, *widths), stored))
    outcome: Outcome = "portable", None
    if not program.result.layout.size:
        return program.finish(*outcome)
    if not rows:
        copy(program, None, program.result, "write zeros, as a sum of no terms is")
        return program.finish(*outcome)

    views = program.named
    sizes, *indices = (readable_counts(program, views[name], name) if name in views else None for name in COUNTS)
    assert sizes is not None
    lists, ends = program.contiguous((Padding.length(rows, groups),), int32), [inputs[name].shape[0] for name in "ab"]
    padding = pad(program, lists, sizes, indices, rows, ends)
    a, b = (
        spread(program, made_plain(program, views[name], name), own, method.dtype, name)
        for name, own in (("a", padding.sources), ("b", padding.targets))
    )
    with result_of(program, request) as result:
        outcome = multiply_terms(program, a, b, result, padding, method)
    return program.finish(*outcome)


def _count_rows(request: Request) -> int:
    inputs = request.named
    lists = [inputs.get(indices, inputs[matrix]) for matrix, indices in (("a", "gather"), ("b", "scatter"))]
    has_axes = all(len(it.shape) == (1 if name in COUNTS else 2) for name, it in inputs.items())
    if not has_axes or lists[0].shape[0] != lists[1].shape[0]:
        shapes = ", ".join(f"{name} {it.shape}" for name, it in inputs.items())
        raise ValueError(f"The shapes are {shapes}; a and b must be matrices that give the same number of rows.")
    for name in COUNTS:
        if name in inputs and inputs[name].size and not inputs[name].dtype.is_integer:
            raise TypeError(f"{name} has dtype {inputs[name].dtype}; it must be an integer type.")
    return lists[0].shape[0]


_OUTER = Operation("grouped_outer", ("a", "b", "group_sizes"), _plan, ProductKeywords)
