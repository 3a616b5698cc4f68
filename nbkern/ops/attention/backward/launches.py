"""Plans the backward pass's launches: repacking, the queries' row stats, the gradients, and rounding the sums of dq."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from nbkern.kernels.attention.backward.passes_plan import SumsPlan
from nbkern.kernels.attention.backward.plan import AddParts, Gradient, HopperGradient, MaskStores
from nbkern.ops.attention.backward.choice import Choice
from nbkern.ops.attention.backward.division import Division
from nbkern.ops.attention.backward.operands import OperandSums
from nbkern.ops.attention.backward.row_stats import (
    Scratch,
    columns_argument,
    prepare,
    shrink,
    sum_for_sinks,
    totals_argument,
)
from nbkern.ops.attention.backward.screens import screen_keys, screen_queries
from nbkern.ops.attention.clearing import clear_for_bad_offsets
from nbkern.ops.attention.launches import (
    Arguments,
    readable,
    scheduler_argument,
    scorer_argument,
    with_plain_extras,
    writable,
)
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import ceil_div, divisors, round_up
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import has_vectors, strided
from nbkern.plan.tiles import TmaAccess, boxes_argument
from nbkern.plan.traced import least
from nbkern.plan.view import View

_OF_QKV = "dq", "dk", "dv"


@dataclass(frozen=True)
class _Pass:
    """float16 has a second, which usually finds nothing to do, and so takes as few blocks as its kernels allow."""

    program: ProgramBuilder
    problem: Problem
    scratch: Scratch
    mask_gradient: View | None
    operand_sums: Arguments | None
    spoilt_keys: Arguments | None
    is_first: bool

    @property
    def argument(self) -> Arguments:
        return {"marks": self.scratch.marks, "is_first": self.is_first}

    def launch(self, name: str, kernel: Hashable, blocks: int, arguments: Arguments, purpose: str, work: Work) -> None:
        if not self.is_first:
            purpose, work = f"{purpose} again if float16 overflowed", Work()
        self.program.launch(f"attention.backward.{name}", kernel, blocks, arguments, purpose, work)


def plan(
    program: ProgramBuilder,
    problem: Problem,
    arrays: Mapping[str, View],
    choice: Choice,
    lse_is_own: bool,
    operand_sums: OperandSums | None,
) -> None:
    """`arrays` has the gradients that are given, and those to make, each in its input's dtype or that of the sums.

    The problem's `out` and `lse` are inputs.
    """
    program.reasons += choice.reasons
    grad_out, wanted, of_mask = arrays["grad_out"], [arrays[name] for name in _OF_QKV], arrays.get("dmask")

    def loadable(view: View, name: str) -> View:
        return readable(program, view, name, by_elements=choice.path == "portable")

    q, keys, grad_out = loadable(problem.q, "q"), problem.keys.map_arrays(loadable), loadable(grad_out, "grad_out")
    problem = with_plain_extras(program, replace(problem, q=q, keys=keys))

    adds_dq, for_keys = choice.for_queries is None, _storing(choice.for_keys, wanted[1:])
    for_queries = _storing(choice.for_queries or choice.for_keys, wanted[:1])
    if of_mask:
        for_queries = replace(for_queries, mask_gradient=MaskStores(of_mask.dtype, 1 + has_vectors(of_mask, 2)))
    if operand_sums:
        for_queries = operand_sums.summing(for_queries)
    of_operands = operand_sums.argument(arrays) if operand_sums else None
    made = [writable(program, view, by) for view, by in zip(wanted, (for_queries, for_keys, for_keys), strict=True)]

    scratch = Scratch.of(program, problem, for_keys, adds_dq)
    clear_for_bad_offsets(program, problem, [*made, scratch.entries])
    kernels = [(for_queries, made[:1])] * (not adds_dq) + [(for_keys, made[1:])]
    scorers = [scorer_argument(program, problem, kernel) for kernel, _ in kernels]
    totals = totals_argument(problem, scorers[-1], lse_is_own)
    columns = columns_argument(program, problem, arrays.get("grad_lse"))
    prepare(program, problem, scratch, grad_out, columns, choice.totals, totals)
    spoilt_keys = screen_keys(program, problem, scorers[-1]) if problem.score_mod else None
    if problem.sinks:
        screen_queries(program, problem, scratch, scorers[-1], columns)
    if "dsinks" in arrays:
        sum_for_sinks(program, problem, scratch, arrays["dsinks"])
    for is_first in (True, False)[: 1 + for_keys.stats.may_overflow]:
        if not is_first:
            shrink(program, scratch)
        this_pass = _Pass(program, problem, scratch, of_mask, of_operands, spoilt_keys, is_first)
        for (kernel, gradients), scorer in zip(kernels, scorers, strict=True):
            _launch_gradients(this_pass, grad_out, gradients, choice.path, kernel, scorer)
        if adds_dq:
            _round_dq(this_pass, made[0], for_queries.result_vec)
    for source, target, name in zip(made, wanted, _OF_QKV, strict=True):
        if source != target:
            copy(program, source.restrided(target.shape, source.strides), target, f"repack {name}")


def plan_for_sinks_alone(program: ProgramBuilder, problem: Problem, arrays: Mapping[str, View], choice: Choice) -> None:
    """Where no query has a key."""
    scratch = Scratch.of(program, problem, choice.for_keys, adds_dq=False)
    grad_out = readable(program, arrays["grad_out"], "grad_out", by_elements=True)
    columns = columns_argument(program, problem, arrays.get("grad_lse"))
    prepare(program, problem, scratch, grad_out, columns, None, {})
    plain = replace(problem, q=grad_out, mask=None, score_mod=None)  # with no key, q reaches nothing
    screen_queries(program, plain, scratch, scorer_argument(program, plain, choice.for_keys), columns)
    sum_for_sinks(program, problem, scratch, arrays["dsinks"])


def _storing(kernel: Gradient, gradients: Sequence[View]) -> Gradient:
    """It rounds all of its gradients, or none."""
    return replace(kernel, is_split=any(view.dtype != kernel.dtype for view in gradients))


def _launch_gradients(
    this_pass: _Pass, grad_out: View, gradients: Sequence[View], path: str, kernel: Gradient, scorer: Arguments
) -> None:
    problem, scratch = this_pass.problem, this_pass.scratch
    sides = (problem.q, grad_out), (problem.keys.k, problem.keys.v)
    own, visited = sides[::-1] if kernel.owns_keys else sides
    tiled = problem.with_sides_swapped() if kernel.owns_keys else problem
    parts = ceil_div(max(gradient.shape[-1] for gradient in gradients), kernel.value_dim)
    work, query_scheduler = (
        scheduler_argument(tiled, kernel.own, other_parts=parts),
        scheduler_argument(problem, kernel.rows),
    )
    scales = (problem.scale * scratch.gain, scratch.gain)[: kernel.gradients]
    out = {"arrays": numbered(map(strided, gradients)), "scales": numbered(scales), "stats": scratch.stats}
    if this_pass.mask_gradient:
        out["mask"] = {"array": strided(this_pass.mask_gradient), "gain": scratch.gain}
    arguments: Arguments = {
        "out": out | {"this_pass": this_pass.argument, "operands": this_pass.operand_sums},
        "scorer": scorer,
        "iterators": {"query_scheduler": query_scheduler, "spoilt": this_pass.spoilt_keys},
    }
    if problem.mask is not None:
        arguments["iterators"]["summary"] = scorer["summary"]
        if kernel.owns_keys:
            arguments["scorer"] = scorer | {"mask": strided(problem.mask.mT)}
    purpose = "sum dk and dv" if kernel.owns_keys else "sum dq"
    effort = _effort(problem, path, kernel, query_scheduler["units"] * parts)
    if not isinstance(kernel, HopperGradient):
        arguments |= {"own": numbered(map(strided, own)), "visited": numbered(map(strided, visited)), "scheduler": work}
        this_pass.launch(path, kernel, work["units"], arguments, purpose, effort)
        return
    for name, side, lines in (("own", own, kernel.own), ("visited", visited, kernel.visited)):
        arguments[name] = numbered(map(TmaAccess(kernel.tile(lines)).argument, side))
    entries = scratch.entries
    arguments |= {"entries": boxes_argument(entries, (1, *entries.shape[1:])), "dq_sums": scratch.dq_sums}
    with this_pass.program.temporaries():
        _launch_divided(this_pass, kernel, work, arguments, purpose, effort)


def _launch_divided(
    this_pass: _Pass, kernel: HopperGradient, scheduler: Arguments, arguments: Arguments, purpose: str, effort: Work
) -> None:
    program, problem = this_pass.program, this_pass.problem
    division = Division.of(problem, kernel, scheduler["units"], scheduler["tiles"], program.card.sms)
    size = division.shared_tasks * division.parts * kernel.slot_bytes
    if not program.has_room_for(size):
        division = replace(division, parts=1)
    is_shared = division.parts > 1
    partials = {"pointer": program.buffer(size) if is_shared else NOWHERE, "bands": kernel.bands}
    common = {"partials": partials, "schedule": division.argument(scheduler), "out": arguments["out"]}
    # Where tasks differ in ways that only the device knows, it deals them out better than a fixed order would.
    is_even = problem.mask is None and problem.keys.lengths is None and not problem.offsets
    blocks = least(division.turns, division.sms) if is_even or not this_pass.is_first else division.turns
    this_pass.launch("sm90", kernel, blocks, arguments | common, purpose, effort)
    if not is_shared:
        return
    side, gradients = ("keys", "dk and dv") if kernel.owns_keys else ("queries", "dq")
    if this_pass.is_first:
        program.reasons.append(
            f"The last {division.shared_tasks} tiles of {side} would leave SMs idle, so {division.parts} blocks "
            "share each, and their parts are added in order."
        )
    shape = (division.shared_tasks, kernel.gradients, kernel.bands)
    arguments, purpose = common | {"shape": divisors(shape, 2)}, f"add the parts of {gradients}"
    this_pass.launch("add_parts", AddParts.after(kernel), math.prod(shape), arguments, purpose, Work(bytes_moved=size))


def _round_dq(this_pass: _Pass, dq: View, vec: int) -> None:
    scratch = this_pass.scratch
    rounding = SumsPlan(dq.dtype, vec, scratch.plan.rows, scratch.plan.may_overflow)
    scale = this_pass.problem.scale * scratch.gain
    arguments = {"dq": strided(dq), "scale": scale, "this_pass": this_pass.argument, **scratch.arguments}
    blocks = scratch.tiles if this_pass.is_first else min(scratch.tiles, 2 * this_pass.program.card.sms)
    this_pass.launch("finish", rounding, blocks, arguments, "round dq", Work(bytes_moved=scratch.sums_bytes * 3 // 2))


def _effort(problem: Problem, path: str, kernel: Gradient, tiles: int) -> Work:
    scores = tiles * kernel.rows * round_up(ceil_div(problem.keys.length, problem.sequences), kernel.keys)
    terms = sum(round_up(view.shape[-1], kernel.dim) for view in (problem.q, problem.keys.v))
    sums = kernel.gradients + (isinstance(kernel, HopperGradient) and kernel.adds_dq)
    moved = scores // kernel.own * terms * kernel.dtype.itemsize
    return Work.on_path(path, scores * (terms + sums * kernel.value_dim), moved)
