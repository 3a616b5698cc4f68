"""Plans attention's launches: repacking, summarizing the mask, attending, and merging the parts of the keys."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from nbkern.kernels.attention.plan import SUMMARY_ENTRY_BYTES, UNBOUNDED, Attention, HopperAttention, Summarize
from nbkern.ops.attention.balance import blocks_of, weigh
from nbkern.ops.attention.choice import AttentionConfig, Choice, choose, queries_to_lead, siblings_of
from nbkern.ops.attention.clearing import clear_for_bad_offsets
from nbkern.ops.attention.heads import per_head_argument
from nbkern.ops.attention.merging import bytes_of_parts, merge, merge_pieces, new_parts, optional
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.schedule import schedule_argument
from nbkern.ops.attention.score_mod import mod_argument
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import contiguous_copy, copy, repacked
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors, round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import int32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import counts_argument, has_vectors, is_plain, strided
from nbkern.plan.tiles import CHUNK, aligned_major
from nbkern.plan.traced import least
from nbkern.plan.view import View

Arguments = dict[str, Any]

_FEW_QUERIES = 8  # as in decoding, where vectors gain little and only some lengths would allow them


def plan(program: ProgramBuilder, problem: Problem, arch: str) -> tuple[str, AttentionConfig]:
    """Gives the path, and the configuration that most queries take."""
    problem = with_plain_extras(program, problem)
    leading = queries_to_lead(problem, program.card, arch)
    if not leading:
        return _attend(program, problem, arch)
    keys = problem.keys.map_arrays(lambda view, name: readable(program, view, name, by_elements=False))
    problem = replace(problem, keys=keys)
    first = _attend(program, problem.with_queries(0, leading), arch)
    program.reasons.append("The last queries would fill a wave of those tiles badly, so they have their own launch.")
    _attend(program, problem.with_queries(leading, problem.q.shape[3] - leading), arch)
    return first


def _attend(program: ProgramBuilder, problem: Problem, arch: str) -> tuple[str, AttentionConfig]:
    choice = choose(problem, program.card, arch, program.tuning)
    shape, dtype = _shape_of_parts(problem, choice, program.card), choice.kernel.sum_dtype
    if shape and not program.has_room_for(bytes_of_parts(shape, dtype)):
        choice, shape = choice.with_whole_keys(), None
    kernel, parts = choice.kernel, new_parts(program, shape, dtype) if shape else None
    program.reasons += [reason for reason in choice.reasons if reason not in program.reasons]
    out, lse = problem.out, problem.lse and problem.lse.with_axis(-1)
    made = parts if parts and kernel.is_split else (writable(program, out, kernel), lse)
    output = _output_argument(problem, kernel, *made)
    if not kernel.is_split:  # the merge checks them itself, while it waits
        clear_for_bad_offsets(program, problem, [it for it in made if it and not program.is_out(it)])

    blocks, order = _order(program, problem, choice)
    scorer = scorer_argument(program, problem, kernel, choice.packed)
    if problem.keys.scales:
        scorer["k_scale"] = per_head_argument(problem.keys.scales[0])
    if parts and kernel.is_balanced:
        output = {"whole": output, "cut": _output_argument(problem, replace(kernel, is_split=True), *parts)}
    arguments = {**_operands(program, problem, choice), "out": output, "scorer": scorer, **order}
    siblings = functools.partial(siblings_of, problem, choice.path, program.card, arch)
    program.launch(f"attention.{choice.path}", kernel, blocks, arguments, "attend", _effort(problem, choice), siblings)

    if parts and kernel.is_split:
        merge(program, parts, problem, lse)
    else:
        result = made[0].restrided(out.shape, made[0].strides)
        if parts:
            merge_pieces(program, kernel, order["schedule"], parts, result, lse)
        if result != out:
            copy(program, result, out, "repack the result")
    return choice.path, choice.config


def _shape_of_parts(problem: Problem, choice: Choice, card: Card) -> tuple[int, ...] | None:
    """A balanced block cuts two tasks at most, and each piece has a slot."""
    if choice.kernel.is_balanced:
        rows = choice.packed * least(choice.per_tile, problem.q.shape[3])
        return 2 * _workers(choice.kernel, card), rows, problem.out.shape[-1]
    return (choice.key_parts, *problem.out.shape) if choice.key_parts > 1 else None


def _workers(kernel: Attention, card: Card) -> int:
    return card.sms * (kernel.resident if isinstance(kernel, HopperAttention) else kernel.block.resident_on(card))


def _order(program: ProgramBuilder, problem: Problem, choice: Choice) -> tuple[int, Arguments]:
    """The blocks, and the argument that gives each its tasks."""
    kernel, card = choice.kernel, program.card
    column_parts = ceil_div(problem.out.shape[-1], kernel.value_dim)
    work = scheduler_argument(problem, choice.per_tile, choice.packed, choice.key_parts, column_parts)
    if kernel.is_balanced:
        balance = weigh(program, problem, kernel, work, _workers(kernel, card))
        return blocks_of(balance), {"schedule": balance}
    if isinstance(kernel, HopperAttention):
        blocks = least(work["units"], _workers(kernel, card))
        return blocks, {"schedule": schedule_argument(problem, work, blocks, card)}
    return work["units"], {"schedule": {"scheduler": work}}


def _output_argument(problem: Problem, kernel: Attention, result: View, lse: View | None) -> Arguments:
    arrays: Arguments = {"result": kernel.result.argument(result), "lse": optional(kernel.lse, lse, result)}
    if problem.sinks:
        arrays["sinks"] = per_head_argument(problem.sinks)
    if problem.keys.scales:
        arrays["v_scale"] = per_head_argument(problem.keys.scales[1])
    return arrays | {"gain": problem.gain}


def with_plain_extras(program: ProgramBuilder, problem: Problem) -> Problem:
    def counts(view: View) -> View:
        return view if is_plain(view) else contiguous_copy(program, view, "repack lengths")

    mask = problem.mask if problem.keys.length else None
    if mask is not None and not is_plain(mask):
        distinct = mask.restrided([n if s else 1 for n, s in zip(mask.shape, mask.strides, strict=True)], mask.strides)
        mask = repacked(program, distinct, mask.dtype, "row", "repack the mask").broadcast_to(mask.shape)
    return replace(
        problem, mask=mask, offsets=problem.offsets and counts(problem.offsets), keys=problem.keys.map_counts(counts)
    )


def readable(program: ProgramBuilder, view: View, name: str, by_elements: bool) -> View:
    """Repacked, unless a kernel can load it as it is: by elements, or else by tiles."""
    if is_plain(view) if by_elements else aligned_major(view, "row"):
        return view
    return repacked(program, view, view.dtype, "row", f"repack {name}")


def writable(program: ProgramBuilder, view: View, kernel: Attention) -> View:
    """The view itself if the kernel can store to it, else scratch to copy from."""
    if view.dtype == kernel.result.dtype and has_vectors(view, kernel.result_vec):
        return view
    return program.matrices((*view.shape[:-1], round_up(view.shape[-1], kernel.result_vec)), kernel.result.dtype)


def _operands(program: ProgramBuilder, problem: Problem, choice: Choice) -> Arguments:
    def loadable(view: View, name: str) -> View:
        if view.shape[3] == 0:  # it is never read, but a tensor map needs something to describe
            return program.matrices((1, 1, 1, 1, view.shape[-1]), view.dtype)
        return readable(program, view, name, by_elements=choice.path == "portable")

    kernel, q, keys = choice.kernel, loadable(problem.q, "q"), problem.keys.map_arrays(loadable)
    others = keys.arguments(kernel) | {"repair": {"q": strided(q), **keys.by_rows()} if kernel.repairs else None}
    if not isinstance(kernel, HopperAttention):
        return {"q": strided(q)} | others

    by_query = q.permuted((0, 1, 3, 2, 4))  # a tile's lines are heads, and then queries
    if not aligned_major(by_query, "row"):
        expanded = program.matrices(by_query.shape, by_query.dtype)
        copy(program, by_query, expanded, "repack q")
        by_query = expanded
    tiles, queries = kernel.access("q").argument(by_query), least(choice.per_tile, by_query.shape[2])
    tiles["map"] = tiles["map"]._replace(box=(tiles["map"].box[0], choice.packed, queries, 1, 1))
    tiles["extent"] = (kernel.rows - choice.packed * queries) * kernel.tiles["q"].columns * kernel.dtype.itemsize
    return {"q": tiles} | others


def scheduler_argument(
    problem: Problem, per_tile: int, packed: int = 1, key_parts: int = 1, other_parts: int = 1
) -> Arguments:
    """The launch argument for a `TileScheduler`."""
    (*batch, heads, length, _), tiles = problem.q.shape, problem.tiles(per_tile)
    batch_first = problem.mask is not None and problem.mask.strides[1] == 0 and 0 not in problem.mask.strides[2:4]
    middle = (heads // packed, batch[1]) if batch_first else (batch[1], heads // packed)
    shape = (batch[0], *middle, tiles, key_parts * other_parts)
    if math.prod(shape) > MAX_COUNT // 2:
        raise ValueError(f"q has {math.prod(shape):,} tiles, and {MAX_COUNT // 2:,} is the most; split the call.")
    left, right = (UNBOUNDED if bound is None else bound for bound in problem.window)
    return {
        "units": math.prod(shape),
        "shape": divisors(shape, len(shape) - 1),
        "batch_first": batch_first,
        "tiles": tiles,
        "per_tile": divisor(per_tile),
        "packed": divisor(packed),
        "groups_per_key_head": divisor(max(1, heads // packed // problem.keys.heads)),
        "key_parts": divisor(key_parts),
        "all_queries": length,
        "left": left,
        "right": right,
        "bottom_right": problem.bottom_right,
        "sequences": problem.sequences,
        "query_offsets": counts_argument(problem.offsets),
        **problem.keys.scheduler_argument(),
    }


def scorer_argument(program: ProgramBuilder, problem: Problem, kernel: Attention, packed: int = 1) -> Arguments:
    """The launch argument for a `Scorer`. It plans the launch that summarizes the mask."""
    scorer: Arguments = {"scale": problem.scale / (problem.softcap or 1), "softcap": problem.softcap or 0}
    if problem.mask is not None:
        scorer |= {"mask": strided(problem.mask), "summary": _summarize(program, problem, problem.mask, kernel, packed)}
    if problem.score_mod and problem.entries:
        scorer["mod"] = mod_argument(problem.score_mod, problem.entries)
    if problem.dropout and problem.entries:
        scorer["dropout"] = problem.dropout.argument(problem.entries)
    return scorer


def _summarize(program: ProgramBuilder, problem: Problem, mask: View, kernel: Attention, packed: int) -> Arguments:
    """Returns the argument for a `Summary`. Axes along which the mask is broadcast are summarized once."""
    shape = [length if stride else 1 for length, stride in zip(mask.shape[:4], mask.strides, strict=False)]
    if shape[3] == 1:  # every query sees the same mask, so the window can be applied apart from it
        problem = replace(problem, window=(None, None), keys=replace(problem.keys, lengths=None))
    elif problem.keys.lengths is not None:
        shape[:2] = mask.shape[:2]
    per_tile, blocks = kernel.rows // packed, ceil_div(mask.shape[-1], kernel.keys)
    heads_together = packed if shape[2] > 1 else 1
    entries = (*shape[:2], shape[2] // heads_together, ceil_div(shape[3], per_tile), blocks)
    table = Layout.contiguous((*entries, SUMMARY_ENTRY_BYTES // 4), int32)
    strides = [stride if length > 1 else 0 for length, stride in zip(entries[:4], table.strides, strict=False)]
    summary = {"pointer": program.buffer(table.span[1]), "strides": numbered(strides[::-1])}
    distinct = replace(problem, q=problem.q.restrided((*shape, 1), problem.q.strides))
    work = scheduler_argument(distinct, per_tile, heads_together, other_parts=blocks)
    arguments = {"mask": strided(mask), "summary": summary, "scheduler": work, "size": kernel.keys}
    effort = Work(bytes_moved=math.prod(shape) * mask.shape[-1] * mask.dtype.itemsize)
    vec = CHUNK // mask.dtype.itemsize
    summarize = Summarize(mask.dtype, vec if shape[3] > _FEW_QUERIES and has_vectors(mask, vec) else 1)
    program.launch("attention.summarize", summarize, work["units"], arguments, "summarize the mask", effort)
    return summary


def _effort(problem: Problem, choice: Choice) -> Work:
    kernel = choice.kernel
    tiles = math.prod(problem.q.shape[:3]) // choice.packed * problem.tiles(choice.per_tile)
    keys = tiles * round_up(problem.typical_keys, kernel.keys)
    width = round_up(problem.q.shape[-1], kernel.dim) + round_up(problem.keys.value_dim, kernel.value_dim)
    return Work.on_path(choice.path, keys * kernel.rows * width, keys * width * kernel.dtype.itemsize)
