"""From a call of `attention_backward` or `attention_varlen_backward` to the problems that its kernels take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nbkern.ops.attention.backward import broadcast, launches
from nbkern.ops.attention.backward.choice import choose
from nbkern.ops.attention.dropout import Dropout
from nbkern.ops.attention.entries import with_entries_numbered
from nbkern.ops.attention.lengths import OFFSETS
from nbkern.ops.attention.planner import (
    arrays_of_entries,
    batched_arrays,
    by_head,
    checked_sizes,
    over_problems,
    problem_of,
)
from nbkern.ops.attention.settings import Settings
from nbkern.ops.attention.shapes import Sizes
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.repack import copy
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request


def plan_backward(request: Request) -> Program:
    layouts, keywords = request.named, request.settings
    deterministic = read_flag(keywords.deterministic, "deterministic")
    renormalize = read_flag(keywords.renormalize, "renormalize")
    settings = Settings.of(request)
    sizes = checked_sizes(layouts, settings)
    _check_arrays(layouts, sizes)
    program = ProgramBuilder(request, layouts["q"], (layouts["k"], layouts["v"]))
    gradients = {"dq": program.result, "dk": program.further[0], "dv": program.further[1]}
    dropout = Dropout.of(program, request)
    if 0 in (*sizes.result, sizes.keys) or (OFFSETS[0] in layouts and layouts[OFFSETS[0]].shape == (1,)):
        program.reasons.append("No query has a key.")
        for gradient in gradients.values():
            if gradient.layout.size:
                copy(program, None, gradient, "write zeros")
        return program.finish("portable")

    inputs = program.named
    arrays = batched_arrays(inputs, by_head(inputs["out"], sizes, sizes.heads), inputs["lse"], sizes)
    by_entry = {name: broadcast.for_each_entry(program, gradient, sizes.batch) for name, gradient in gradients.items()}
    for name, view in {"grad_out": inputs["grad_out"], **by_entry}.items():
        arrays[name] = by_head(view, sizes, sizes.key_heads if name in ("dk", "dv") else sizes.heads)
    if "grad_lse" in inputs:
        arrays["grad_lse"] = inputs["grad_lse"].broadcast_to(arrays["lse"].shape)
    of_entries, by_sequence = arrays_of_entries(program, sizes, settings, dropout)
    with over_problems(program, arrays | of_entries, sizes) as part:
        problem = replace(problem_of(part | by_sequence, inputs, sizes, settings), dropout=dropout)
        choice = choose(problem, program.card, request.arch, deterministic, renormalize)
        upstream, wanted = (part["grad_out"], part.get("grad_lse")), [part[name] for name in gradients]
        launches.plan(program, problem, *upstream, wanted, choice, renormalize)
    for name, gradient in gradients.items():
        if by_entry[name] != gradient:
            broadcast.add_entries(program, by_entry[name], gradient, name)
    finished = program.finish(choice.path, choice.config)
    return with_entries_numbered(finished) if problem.entries else finished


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
