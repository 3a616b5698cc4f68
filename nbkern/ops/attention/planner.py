"""From a call of `attention` or `attention_varlen` to the problems that its kernels take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from nbkern.ops.attention import launches, score_mod
from nbkern.ops.attention.lengths import OFFSETS, check_lengths
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.settings import Settings
from nbkern.ops.attention.shapes import Sizes, check_mask
from nbkern.ops.attention.sources import KeySource
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.traced import most
from nbkern.plan.view import View, merge_axes

_BATCH_AXES = 2  # of a Problem


def plan_attention(request: Request) -> Program:
    dtype = request.named["q"].dtype
    settings = Settings.of(request)
    sizes = checked_sizes(request.named, settings)
    further = [Layout.contiguous(sizes.rows, sum_dtype(dtype))] * settings.return_lse
    program = ProgramBuilder(request, Layout.contiguous(sizes.result, dtype), further)
    if 0 in sizes.result:
        program.reasons.append("The result is empty.")
        return program.finish("portable")

    inputs = program.named
    out = wanted = by_head(program.result, sizes, sizes.heads)
    if request.out_overlaps_input:
        program.reasons.append("out overlaps an input, so the result is made in scratch.")
        out = program.matrices(wanted.shape, dtype)
    arrays = batched_arrays(inputs, out, program.further[0] if program.further else None, sizes)
    by_sequence = {}
    if settings.score_mod:
        entries = _entries(inputs, sizes)
        of_mod = score_mod.batched_arrays(program, settings.score_mod, inputs, entries, sizes.heads, sum_dtype(dtype))
        if OFFSETS[0] in inputs:
            by_sequence = {name: view.with_axis(0) for name, view in of_mod.items()}
        else:
            arrays |= of_mod
    with over_problems(program, arrays, sizes) as part:
        problem = problem_of(part | by_sequence, inputs, sizes, settings)
        path, config = launches.plan(program, problem, request.arch)
    if out != wanted:
        copy(program, out, wanted, "copy the result to its place")
    finished = program.finish(path, config)
    return score_mod.with_entries_numbered(finished) if settings.score_mod else finished


@contextmanager
def over_problems(program: ProgramBuilder, arrays: Mapping[str, View], sizes: Sizes) -> Iterator[dict[str, View]]:
    """Gives the arrays with a Problem's two batch axes. What is launched inside is repeated over any others."""
    views = merge_axes(list(arrays.values()), len(sizes.batch))
    while (batch_axes := len(views[0].shape) - 3) < _BATCH_AXES:
        views = [view.with_axis(0) for view in views]
    with program.over_batches(views, batch_axes, _BATCH_AXES) as inner:
        yield dict(zip(arrays, inner, strict=True))


def _entries(inputs: Mapping[str, Layout | View], sizes: Sizes) -> tuple[int, ...]:
    """The shape of what a `score_mod` knows as the batch."""
    return (inputs[OFFSETS[0]].shape[0] - 1,) if OFFSETS[0] in inputs else sizes.batch


def checked_sizes(inputs: Mapping[str, Layout], settings: Settings) -> Sizes:
    sizes = Sizes.of(inputs, settings.layout)
    if "attn_mask" in inputs:
        check_mask(inputs["attn_mask"], inputs["q"], sizes)
    check_lengths(inputs, sizes)
    if settings.score_mod:
        dtype = sum_dtype(inputs["q"].dtype)
        score_mod.check_operands(settings.score_mod, inputs, _entries(inputs, sizes), sizes.heads, dtype)
    if "kv_lengths" in inputs:
        settings.require_alignment("kv_lengths can make S differ from L")
    elif OFFSETS[0] in inputs:
        settings.require_alignment("cu_seqlens_q and cu_seqlens_k are distinct, so S can differ from L")
    elif sizes.queries != sizes.keys:
        settings.require_alignment(f"L is {sizes.queries} and S is {sizes.keys}")
    return sizes


def by_head(view: View, sizes: Sizes, heads: int) -> View:
    """As (*batch, heads, length, dim)."""
    if sizes.layout == "bshd":
        rank = len(view.shape)
        view = view.permuted([*range(rank - 3), rank - 2, rank - 3, rank - 1])
    return view.broadcast_to((*sizes.batch, heads, *view.shape[-2:]))


def batched_arrays(inputs: Mapping[str, View], out: View, lse: View | None, sizes: Sizes) -> dict[str, View]:
    """The arrays that have the call's batch axes, by their names in a Problem."""
    rows = (*sizes.batch, sizes.heads, sizes.queries)
    arrays = {name: by_head(inputs[name], sizes, sizes.heads if name == "q" else sizes.key_heads) for name in "qkv"}
    arrays["out"] = out
    if lse:
        arrays["lse"] = lse.broadcast_to(rows)
    if "attn_mask" in inputs:
        arrays["mask"] = inputs["attn_mask"].broadcast_to((*rows, sizes.keys))
    if "kv_lengths" in inputs and OFFSETS[0] not in inputs:
        arrays["kv_lengths"] = inputs["kv_lengths"].broadcast_to(sizes.batch)
    return arrays


def problem_of(part: Mapping[str, View], inputs: Mapping[str, View], sizes: Sizes, settings: Settings) -> Problem:
    largest = most(sizes.queries, sizes.keys, sizes.heads, math.prod(_entries(inputs, sizes)))
    keys, offsets = KeySource(part["k"], part["v"], part.get("kv_lengths")), inputs.get(OFFSETS[0])
    if offsets and offsets.shape == (1,):  # with no sequence, no query has a key
        keys, offsets = keys.map_arrays(lambda x, _: x.restrided((*x.shape[:-2], 0, x.shape[-1]), x.strides)), None
    elif offsets:
        lengths = inputs["kv_lengths"].with_axis(0) if "kv_lengths" in inputs else None
        keys = replace(keys, lengths=lengths, offsets=inputs[OFFSETS[1]])
    return Problem(
        q=part["q"],
        keys=keys,
        out=part["out"],
        lse=part.get("lse"),
        mask=part.get("mask"),
        offsets=offsets,
        scale=1 / math.sqrt(sizes.dim) if settings.scale is None else settings.scale,
        softcap=settings.softcap,
        score_mod=score_mod.score_mod_of(settings.score_mod, part, largest) if settings.score_mod else None,
        window=settings.window_within(sizes.queries, sizes.keys),
        bottom_right=settings.bottom_right,
    )
