"""Plans the backward pass's launches: repacking, the queries' facts, the gradients, and rounding the sums of dq."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nbkern.ops.attention.backward.choice import Choice
from nbkern.ops.attention.launches import (
    Arguments,
    readable,
    scorer_argument,
    with_plain_extras,
    work_argument,
    writable,
)
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.attention_backward import Gradient, HopperGradient, Prepare, SumsPlan
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import has_runs, strided
from nbkern.plan.tiles import CHUNK, Tile, TmaAccess, boxes_argument
from nbkern.plan.view import View


def plan(program: ProgramBuilder, problem: Problem, grad_out: View, wanted: Sequence[View], choice: Choice) -> None:
    """`wanted` are dq, dk and dv, each in the dtype of q or of the sums. The problem's `out` and `lse` are inputs."""
    assert problem.lse is not None
    program.reasons += choice.reasons
    lse = readable(program, problem.lse.with_axis(-1), "lse", by_elements=True)
    tiled = {"q": problem.q, "k": problem.k, "v": problem.v, "grad_out": grad_out}
    q, k, v, grad_out = (readable(program, view, name, choice.path == "portable") for name, view in tiled.items())
    problem = replace(with_plain_extras(program, problem), q=q, k=k, v=v)
    out = readable(program, problem.out, "out", by_elements=True)

    adds_dq, kernel = choice.for_queries is None, _storing(choice.for_keys, wanted[1:])
    for_queries = _storing(choice.for_queries or choice.for_keys, wanted[:1])
    made = [writable(program, view, by) for view, by in zip(wanted, (for_queries, kernel, kernel), strict=True)]

    by_tile = work_argument(problem, kernel.rows)
    entries = program.contiguous((by_tile["units"], kernel.facts.planes, kernel.rows), kernel.facts.dtype)
    sums_bytes = by_tile["units"] * SumsPlan.entry_bytes * adds_dq
    pitches = (by_tile["tiles"] * math.prod(q.shape[axis:3]) for axis in (3, 2, 1))
    facts: Arguments = {"pointer": entries.pointer, "pitches": numbered(pitches)}
    dq_sums = facts | {"pointer": program.buffer(sums_bytes) if adds_dq else NOWHERE}
    shared = {"facts": facts, "dq_sums": dq_sums, "work": by_tile}

    run = CHUNK // 2 if q.dtype.bits == 16 and has_runs(grad_out, CHUNK // 2) and has_runs(out, CHUNK // 2) else 1
    arguments: Arguments = {"grad_out": strided(grad_out), "out": strided(out), "lse": strided(lse), **shared}
    effort = Work(bytes_moved=2 * out.layout.size * out.dtype.itemsize + sums_bytes)
    preparing = Prepare(q.dtype, run, kernel.facts, adds_dq)
    program.launch("attention.backward.prepare", preparing, by_tile["units"], arguments, "sum grad_out * out", effort)

    if not adds_dq:  # dq comes first, since with a float mask it completes the facts
        _sweep(program, problem, grad_out, made[:1], choice.path, for_queries, entries, facts, dq_sums)
    _sweep(program, problem, grad_out, made[1:], choice.path, kernel, entries, facts, dq_sums)
    if adds_dq:
        arguments = {"dq": strided(made[0]), "scale": problem.scale, **shared}
        rounding = SumsPlan(made[0].dtype, for_queries.result_run, kernel.rows)
        effort = Work(bytes_moved=sums_bytes * 3 // 2)
        program.launch("attention.backward.finish", rounding, by_tile["units"], arguments, "round dq", effort)
    for source, target, name in zip(made, wanted, ("dq", "dk", "dv"), strict=True):
        if source != target:
            copy(program, source.restrided(target.shape, source.strides), target, f"repack {name}")


def _storing(kernel: Gradient, gradients: Sequence[View]) -> Gradient:
    """It rounds all of its gradients, or none."""
    return replace(kernel, is_split=any(view.dtype != kernel.dtype for view in gradients))


def _with_sides_swapped(problem: Problem) -> Problem:
    """Only to cut the keys into tiles."""
    offsets = problem.offsets and (problem.offsets[1], problem.offsets[0])
    return replace(problem, q=problem.k, k=problem.q, offsets=offsets, kv_lengths=None, bottom_right=False)


def _sweep(
    program: ProgramBuilder,
    problem: Problem,
    grad_out: View,
    gradients: Sequence[View],
    path: str,
    kernel: Gradient,
    entries: View,
    facts: Arguments,
    dq_sums: Arguments,
) -> None:
    sides = (problem.q, grad_out), (problem.k, problem.v)
    own, visited = sides[::-1] if kernel.owns_keys else sides
    tiled = _with_sides_swapped(problem) if kernel.owns_keys else problem
    parts = ceil_div(max(gradient.shape[-1] for gradient in gradients), kernel.value_dim)
    work, query_work = work_argument(tiled, kernel.own, other_parts=parts), work_argument(problem, kernel.rows)
    blocks, sms = work["units"], program.card.sms
    arguments: Arguments = {
        "out": {"arrays": numbered(map(strided, gradients)), "scale": problem.scale, "facts": facts},
        "scorer": scorer_argument(program, problem, kernel),
        "sweeps": {"query_work": query_work},
    }
    if problem.mask is not None:
        arguments["sweeps"]["summary"] = arguments["scorer"]["summary"]
        if kernel.owns_keys:
            arguments["scorer"]["mask"] = strided(problem.mask.mT)
    if isinstance(kernel, HopperGradient):
        work = work_argument(tiled, kernel.own, folded=problem.is_triangular and blocks > sms)
        # Where tasks differ in ways that only the device knows, it deals them out better than a fixed order would.
        is_even = problem.mask is None and problem.kv_lengths is None and not problem.offsets
        blocks = min(work["units"], sms) if is_even else work["units"]
        for name, side, lines in (("own", own, kernel.own), ("visited", visited, kernel.visited)):
            arguments[name] = numbered(map(TmaAccess(Tile(lines, kernel.dim, kernel.dtype)).argument, side))
        arguments |= {"entries": boxes_argument(entries, (1, *entries.shape[1:])), "dq_sums": dq_sums}
    else:
        arguments |= {"own": numbered(map(strided, own)), "visited": numbered(map(strided, visited))}
    purpose = "sum dk and dv" if kernel.owns_keys else "sum dq"
    effort = _effort(problem, path, kernel, query_work["units"] * parts)
    program.launch(f"attention.backward.{path}", kernel, blocks, arguments | {"work": work}, purpose, effort)


def _effort(problem: Problem, path: str, kernel: Gradient, tiles: int) -> Work:
    scores = tiles * kernel.rows * round_up(ceil_div(problem.k.shape[3], problem.sequences), kernel.keys)
    terms = sum(round_up(view.shape[-1], kernel.dim) for view in (problem.q, problem.v))
    sums = kernel.gradients + (isinstance(kernel, HopperGradient) and kernel.adds_dq)
    moved = scores // kernel.own * terms * kernel.dtype.itemsize
    return Work.on_path(path, scores * (terms + sums * kernel.value_dim), moved)
