"""From a call of `mixture_of_experts` to its launches: a sort, two grouped products, and a weighted sum."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkern.kernels.experts.plan import Combine, Shrink, Sort
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import MarkedFunction, version_of
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.grouped.groups import Groups
from nbkern.ops.gemm.grouped.indices import LONGEST_GATHERED
from nbkern.ops.gemm.grouped.planner import multiply_groups
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.gathered import Gathered
from nbkern.ops.gemm.operands.packed import operand_of
from nbkern.ops.gemm.operands.paired import as_one
from nbkern.ops.gemm.planner import method_and_dtype
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import contiguous_copy, made_plain
from nbkern.ops.rowwise.arrays import FLOATS, as_rows, check_count, check_dtype, vector_widths
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import float16, float32, int32, int64
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Program, Request, Work
from nbkern.plan.strided import has_vectors
from nbkern.plan.traced import most
from nbkern.plan.view import View, merge_axes

WEIGHTS = "gate_weight", "up_weight", "down_weight"
_MOST_EXPERTS = 4096  # each has a block that reads all the picks
NO_FACTORS = View(NOWHERE, Layout.contiguous((0,), float32))


class ExpertKeywords(NamedTuple):
    dtype: Any
    tf32: Any
    config: None
    activation: MarkedFunction  # `gated_linear`'s epilogue


class _Sorted(NamedTuple):
    """The picks, by expert."""

    sizes: View
    tokens: View
    picks: View


def plan_experts(request: Request) -> Program:
    given = request.named
    check_layer(given)
    matrices = {name: given[name] for name in ("x", *WEIGHTS)}
    method, stored = method_and_dtype(request, matrices, request.out, [None])
    tokens, (count, outputs, _) = given["x"].shape[:-1], given["down_weight"].shape
    program = ProgramBuilder(request, Layout.contiguous((*tokens, outputs), stored))
    outcome: Outcome = "portable", None
    if not program.result.layout.size:
        return program.finish(*outcome)

    rows = {name: made_plain(program, program.named[name], name) for name in ("x", "experts", "shares")}
    with as_rows(program, request, rows, len(tokens), 1, in_place=["x"]) as (rows, (out,)):
        picks = rows["experts"]
        # float16 could overflow where a share of it does not.
        by_pick = program.matrices((picks.layout.size, outputs), float32 if method.dtype == float16 else method.dtype)
        factors = program.contiguous(by_pick.shape[:1], float32) if method.dtype == float16 else NO_FACTORS
        if count and picks.layout.size:
            order = sort(program, picks, count)
            outcome = _through_experts(program, rows["x"], order, by_pick, factors, method, request.settings.activation)
        combine(program, by_pick, picks, rows["shares"], factors, count, out)
    return program.finish(*outcome)


def check_layer(given: Mapping[str, Layout]) -> None:
    x, experts, shares, gate, up, down = (given[name] for name in ("x", "experts", "shares", *WEIGHTS))
    if experts.size:  # an empty list becomes float64
        check_dtype("experts", experts, (int32, int64))
    check_dtype("shares", shares, FLOATS)
    if not (x.shape and experts.shape) or experts.shape[:-1] != x.shape[:-1] or shares.shape != experts.shape:
        raise ValueError(
            f"x has shape {x.shape}, experts {experts.shape} and shares {shares.shape}; they must be (..., inputs), "
            "(..., k) and (..., k)."
        )
    if len(gate.shape) != 3 or gate.shape[2] != x.shape[-1] or up.shape != gate.shape:
        raise ValueError(
            f"gate_weight has shape {gate.shape} and up_weight {up.shape}; with x {x.shape}, both must be "
            f"(experts, hidden, {x.shape[-1]})."
        )
    count, hidden, inputs = gate.shape
    if len(down.shape) != 3 or down.shape[::2] != (count, hidden):
        raise ValueError(
            f"down_weight has shape {down.shape}; with gate_weight {gate.shape}, it must be "
            f"({count}, outputs, {hidden})."
        )
    if count > _MOST_EXPERTS or most(inputs, hidden) > LONGEST_GATHERED:
        raise ValueError(
            f"gate_weight has shape {gate.shape}; there can be {_MOST_EXPERTS:,} experts at most, and each width can "
            f"be {LONGEST_GATHERED:,}."
        )
    check_count("experts", experts, experts.size, "picks")
    check_count("x", x, Layout.contiguous((*x.shape[:-1], down.shape[1]), x.dtype).size, "elements of the result")


def check_host_experts(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if (experts := on_host.get("experts")) is not None:
        check_layer(request.named)
        count = request.named["gate_weight"].shape[0]
        if len(wrong := np.argwhere((experts < 0) | (experts >= count))):
            at = tuple(wrong[0].tolist())
            raise ValueError(f"experts{list(at)} is {experts[at]}; it must be 0 or more, and less than {count}.")


def sort(program: ProgramBuilder, picks: View, count: int) -> _Sorted:
    size = picks.layout.size
    is_flat = len(merge_axes([picks], 2)[0].shape) < 2
    (flat,) = merge_axes([picks if is_flat else contiguous_copy(program, picks, "repack experts")], 2)
    order = _Sorted(*(program.contiguous((length,), int32) for length in (count, size, size)))
    arrays = dict(zip(("picks", "sizes", "gather", "scatter"), (flat.broadcast_to((size,)), *order), strict=True))
    arguments = {**arrays, "per_token": picks.shape[1]}
    effort = Work(bytes_moved=count * size * picks.dtype.itemsize)
    program.launch("experts.sort", Sort(picks.dtype), count, arguments, "sort the picks by expert", effort)
    return order


def _through_experts(
    program: ProgramBuilder,
    x: View,
    order: _Sorted,
    by_pick: View,
    factors: View,
    method: Method,
    gated: MarkedFunction,
) -> Outcome:
    """No token is copied: the first product gathers its rows, and the second scatters them."""
    gate, up, down = (operand_of(program.named[name].mT, name, method.dtype) for name in WEIGHTS)

    def for_each_expert(matrix: View) -> View:
        return matrix.broadcast_to((*order.sizes.shape, *matrix.shape))

    hidden = program.matrices((by_pick.shape[0], gate.shape[-1]), by_pick.dtype)
    rows, c = Gathered(for_each_expert(x), indices=order.tokens), for_each_expert(hidden)
    first = Problem(rows, as_one(gate, up), c, batching=Groups(order.sizes, None))
    with program.temporaries():
        multiply_groups(program, first.giving([c], Fused(version_of(gated), ())), method)
    if factors.layout.size:
        hidden = _shrunk(program, hidden, order, factors)
    second = Problem(Operand(for_each_expert(hidden)), down, for_each_expert(by_pick))
    return multiply_groups(program, replace(second, batching=Groups(order.sizes, order.picks)), method)


def _shrunk(program: ProgramBuilder, wide: View, order: _Sorted, factors: View) -> View:
    narrow = program.matrices(wide.shape, float16)
    arrays = {"wide": wide, "sizes": order.sizes, "scatter": order.picks, "narrow": narrow, "factors": factors}
    blocks, effort = ceil_div(wide.shape[0], Shrink.WARPS), Work(bytes_moved=10 * wide.layout.size)
    program.launch("experts.shrink", Shrink(), blocks, arrays, "fit the hidden values in float16", effort)
    return narrow


def combine(
    program: ProgramBuilder, by_pick: View, picks: View, shares: View, factors: View, count: int, out: View
) -> None:
    vec = next((it for it in vector_widths(by_pick.dtype) if has_vectors(out, it) and it * out.dtype.bits <= 128), 1)
    plan = Combine(by_pick.dtype, picks.dtype if picks.layout.size else int32, shares.dtype, out.dtype, vec)
    arguments = {"by_pick": by_pick, "picks": picks, "shares": shares, "factors": factors, "out": out, "count": count}
    blocks, effort = ceil_div(out.layout.size // vec, plan.THREADS), Work(bytes_moved=by_pick.layout.span[1])
    program.launch("experts.combine", plan, blocks, arguments, "add up each token's shares", effort)
