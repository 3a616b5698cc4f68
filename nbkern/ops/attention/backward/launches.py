"""Plans the backward pass's launches: repacking, the queries' facts, the gradients, and rounding the sums of dq."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nbkern.ops.attention.backward.choice import Choice
from nbkern.ops.attention.choice import Choice as Tiling
from nbkern.ops.attention.launches import Arguments, summarize, whole_runs, with_plain_extras, work_argument
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy, repacked
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.attention_backward import Gradient, HopperGradient, Prepare, SumsPlan
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import has_runs, is_plain, strided
from nbkern.plan.tiles import CHUNK, Tile, TmaAccess, aligned_major, boxes_argument
from nbkern.plan.view import View


def plan(program: ProgramBuilder, problem: Problem, grad_out: View, wanted: Sequence[View], choice: Choice) -> None:
    """`wanted` are dq, dk and dv. The problem's `out` and `lse` are inputs."""

    def readable(view: View, name: str, by_elements: bool = choice.path == "portable") -> View:
        if is_plain(view) if by_elements else aligned_major(view, "row"):
            return view
        return repacked(program, view, view.dtype, "row", f"repack {name}")

    assert problem.lse is not None
    lse = readable(problem.lse.with_axis(-1), "lse", by_elements=True)
    kernel, adds_dq = choice.for_keys, choice.for_queries is None
    program.reasons += choice.reasons
    q, k, v = readable(problem.q, "q"), readable(problem.k, "k"), readable(problem.v, "v")
    problem, grad_out = replace(with_plain_extras(program, problem), q=q, k=k, v=v), readable(grad_out, "grad_out")
    out = readable(problem.out, "out", by_elements=True)
    made = [it if has_runs(it, kernel.result_run) else whole_runs(program, it.shape, kernel) for it in wanted]

    by_tile = _work(problem, kernel.rows)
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

    # dq comes first, since with a float mask it completes the facts.
    for each, gradients in ((choice.for_queries, made[:1]), (kernel, made[1:])):
        if each is not None:
            _sweep(program, problem, grad_out, gradients, choice.path, each, entries, facts, dq_sums)
    if adds_dq:
        arguments = {"dq": strided(made[0]), "scale": problem.scale, **shared}
        rounding, effort = SumsPlan(q.dtype, kernel.rows), Work(bytes_moved=sums_bytes * 3 // 2)
        program.launch("attention.backward.finish", rounding, by_tile["units"], arguments, "round dq", effort)
    for source, target, name in zip(made, wanted, ("dq", "dk", "dv"), strict=True):
        if source != target:
            copy(program, source.restrided(target.shape, source.strides), target, f"repack {name}")


def _work(problem: Problem, per_tile: int, parts: int = 1, folded: bool = False) -> Arguments:
    length = problem.q.shape[3]
    tiles = length // per_tile + problem.sequences + 1 if problem.offsets else ceil_div(length, per_tile)
    return work_argument(problem, 1, per_tile, tiles, 1, parts, folded)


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
    work, query_work = _work(tiled, kernel.own, parts), _work(problem, kernel.rows)
    blocks, sms = work["units"], program.card.sms
    arguments: Arguments = {
        "out": {"arrays": numbered(map(strided, gradients)), "scale": problem.scale, "facts": facts},
        "scorer": {"scale": problem.scale / (problem.softcap or 1), "softcap": problem.softcap or 0},
        "sweeps": {"query_work": query_work},
    }
    if problem.mask is not None:
        summary = summarize(program, problem, Tiling(path, kernel, 1, 1, query_work["tiles"], ()))
        arguments["scorer"] |= {
            "mask": strided(problem.mask.mT if kernel.owns_keys else problem.mask),
            "summary": summary,
        }
        arguments["sweeps"]["summary"] = summary
    if isinstance(kernel, HopperGradient):
        is_causal = problem.window[0] is None and problem.window[1] is not None
        work = _work(tiled, kernel.own, folded=is_causal and not problem.offsets and blocks > sms)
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
