"""From a call of `attention_backward` or `attention_varlen_backward` to the problems that its kernels take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nbkern.ops.attention.backward import broadcast, launches
from nbkern.ops.attention.backward.choice import choose
from nbkern.ops.attention.backward.operands import OperandSums, checked_learned, differentiated
from nbkern.ops.attention.backward.row_stats import gain_of
from nbkern.ops.attention.dropout import Dropout
from nbkern.ops.attention.entries import with_entries_numbered
from nbkern.ops.attention.lengths import OFFSETS
from nbkern.ops.attention.planner import (
    arrays_of_entries,
    batched_arrays,
    by_entry_or_sequence,
    by_head,
    checked_sizes,
    entries_of,
    over_problems,
    problem_of,
)
from nbkern.ops.attention.settings import Settings
from nbkern.ops.attention.shapes import Sizes
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.repack import copy, made_plain
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View


def plan_backward(request: Request) -> Program:
    layouts, keywords = request.named, request.settings
    deterministic = read_flag(keywords.deterministic, "deterministic")
    renormalize = read_flag(keywords.renormalize, "renormalize")
    settings = Settings.of(request)
    if mod := settings.score_mod:
        settings = replace(settings, score_mod=differentiated(mod))
    sizes = checked_sizes(layouts, settings)
    _check_arrays(layouts, sizes)
    learned = checked_learned(keywords.return_grad_operands, mod, layouts)
    wanted = {"dq": layouts["q"], "dk": layouts["k"], "dv": layouts["v"], **_further_gradients(request)}
    wanted |= {it.title: layouts[it.title] for it in learned}
    program = ProgramBuilder(request, wanted["dq"], tuple(wanted.values())[1:])
    gradients, dropout = dict(zip(wanted, program.results, strict=True)), Dropout.of(program, request)
    has_keys = not (0 in (*sizes.result, sizes.keys) or (OFFSETS[0] in layouts and layouts[OFFSETS[0]].shape == (1,)))
    if not has_keys:
        program.reasons.append("No query has a key.")
        for gradient in gradients.values():
            if gradient.layout.size:
                copy(program, None, gradient, "write zeros")
        if "dsinks" not in gradients or 0 in sizes.result:
            return program.finish("portable")
        gradients = {"dsinks": gradients["dsinks"]}

    inputs = program.named
    arrays = batched_arrays(inputs, by_head(inputs["out"], sizes, sizes.heads), inputs["lse"], sizes)
    arrays["grad_out"] = by_head(inputs["grad_out"], sizes, sizes.heads)
    if "grad_lse" in inputs:
        arrays["grad_lse"] = inputs["grad_lse"].broadcast_to(arrays["lse"].shape)
    sums, by_use = None, {}
    if mod and learned and has_keys:
        sums = OperandSums.cleared(program, mod, learned, [gradients.pop(it.title) for it in learned])
    for name, gradient in gradients.items():
        by_use[name], arrays[name] = _for_each_use(program, name, gradient, sizes)
    of_entries, by_sequence = arrays_of_entries(program, sizes, settings, dropout)
    if sums:
        more = by_entry_or_sequence(program, sums.batched_arrays(entries_of(inputs, sizes), sizes.heads))
        of_entries, by_sequence = of_entries | more[0], by_sequence | more[1]
    sinks = inputs.get("sinks") and made_plain(program, inputs["sinks"], "sinks")
    if "dmask" in by_use:
        copy(program, None, by_use["dmask"], "clear the mask's gradient")
    with over_problems(program, arrays | of_entries, sizes) as part:
        problem = replace(problem_of(part | by_sequence, inputs, sizes, settings), sinks=sinks, dropout=dropout)
        choice = choose(problem, program.card, request.arch, deterministic, renormalize, bool(sums))
        if has_keys:
            launches.plan(program, problem, part | by_sequence, choice, renormalize, sums)
        else:
            launches.plan_for_sinks_alone(program, problem, part, choice)
    if sums:
        sums.round(program, gain_of(problem))
    for name, gradient in gradients.items():
        if by_use[name] != gradient:
            broadcast.add_entries(program, by_use[name], gradient, name)
    finished = program.finish(choice.path, choice.config) if has_keys else program.finish("portable")
    return with_entries_numbered(finished) if problem.entries else finished


def _further_gradients(request: Request) -> dict[str, Layout]:
    inputs, keywords, wanted = request.named, request.settings, {}
    if read_flag(keywords.return_grad_mask, "return_grad_mask"):
        if "attn_mask" not in inputs or inputs["attn_mask"].dtype.kind != "float":
            raise ValueError("return_grad_mask is True, so attn_mask must be given, and be a float one.")
        wanted["dmask"] = inputs["attn_mask"]
    if read_flag(keywords.return_grad_sinks, "return_grad_sinks"):
        if "sinks" not in inputs:
            raise ValueError("return_grad_sinks is True, so sinks must be given.")
        wanted["dsinks"] = inputs["sinks"]
    return wanted


def _for_each_use(program: ProgramBuilder, name: str, gradient: View, sizes: Sizes) -> tuple[View, View]:
    """Where the kernels write a gradient, and the same with the call's batch axes and then its heads."""
    heads = (*sizes.batch, sizes.key_heads if name in ("dk", "dv") else sizes.heads)
    if shape := {"dmask": (*heads, sizes.queries, sizes.keys), "dsinks": heads}.get(name):
        parts = broadcast.for_each_entry(program, gradient, shape, own_axes=0)
        return parts, parts.broadcast_to(shape)
    parts = broadcast.for_each_entry(program, gradient, sizes.batch)
    return parts, by_head(parts, sizes, heads[-1])


def _check_arrays(inputs: Mapping[str, Layout], sizes: Sizes) -> None:
    q = inputs["q"]
    for name, shape, dtype in (
        ("grad_out", sizes.result, q.dtype),
        ("out", sizes.result, q.dtype),
        ("lse", sizes.rows, sum_dtype(q.dtype)),
        ("grad_lse", sizes.rows, sum_dtype(q.dtype)),
    ):
        if name not in inputs:
            continue
        if inputs[name].dtype != dtype:
            raise TypeError(f"{name} has dtype {inputs[name].dtype}; with {q.dtype} inputs it must be {dtype}.")
        if inputs[name].shape != shape:
            raise ValueError(f"{name} has shape {inputs[name].shape}; with these q, k and v it must be {shape}.")
