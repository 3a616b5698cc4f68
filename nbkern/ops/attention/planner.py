"""From a call of `attention` or `attention_varlen` to the problems that its kernels take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from nbkern.ops.attention import launches, score_mod
from nbkern.ops.attention.dropout import Dropout
from nbkern.ops.attention.entries import ENTRIES, entries_view, with_entries_numbered
from nbkern.ops.attention.heads import SCALES, check_scales, check_sinks, scale_of
from nbkern.ops.attention.lengths import OFFSETS, check_lengths
from nbkern.ops.attention.pages import PagedSource
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.settings import Settings
from nbkern.ops.attention.shapes import Sizes, check_mask
from nbkern.ops.attention.sources import KeySource
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy, made_plain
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
    check_scales(request, request.named["k"].dtype, sizes.key_heads)
    further = [Layout.contiguous(sizes.rows, sum_dtype(dtype))] * settings.return_lse
    program = ProgramBuilder(request, Layout.contiguous(sizes.result, dtype), further)
    dropout = Dropout.of(program, request)
    if 0 in sizes.result:
        program.reasons.append("The result is empty.")
        return program.finish("portable")

    inputs = program.named
    out = wanted = by_head(program.result, sizes, sizes.heads)
    if request.out_overlaps_input:
        program.reasons.append("out overlaps an input, so the result is made in scratch.")
        out = program.matrices(wanted.shape, dtype)
    arrays = batched_arrays(inputs, out, program.further[0] if program.further else None, sizes)
    pools = _pools(program, sizes)
    sinks = inputs.get("sinks") and made_plain(program, inputs["sinks"], "sinks")
    scales = tuple(scale_of(program, request, name, sizes.key_heads) for name in SCALES)
    of_entries, by_sequence = arrays_of_entries(program, sizes, settings, dropout)
    with over_problems(program, arrays | of_entries, sizes) as part:
        problem = problem_of(part | pools | by_sequence, inputs, sizes, settings)
        problem = replace(problem, sinks=sinks, dropout=dropout)
        if request.settings.shares_values:
            problem = replace(problem, keys=replace(problem.keys, is_shared=True))
        if problem.keys.cache.narrow:
            problem = replace(problem, keys=replace(problem.keys, scales=(scales[0], scales[1])))
        path, config = launches.plan(program, problem, request.arch)
    if out != wanted:
        copy(program, out, wanted, "copy the result to its place")
    finished = program.finish(path, config)
    return with_entries_numbered(finished) if problem.entries else finished


def arrays_of_entries(
    program: ProgramBuilder, sizes: Sizes, settings: Settings, dropout: Dropout | None
) -> tuple[dict[str, View], dict[str, View]]:
    """What a `score_mod` and dropout need: arrays with the call's batch axes, or else with a Problem's."""
    inputs, entries = program.named, entries_of(program.named, sizes)
    arrays = {ENTRIES: entries_view(entries)} if settings.score_mod or dropout else {}
    if settings.score_mod:
        dtype = sum_dtype(inputs["q"].dtype)
        arrays |= score_mod.batched_arrays(program, settings.score_mod, inputs, entries, sizes.heads, dtype)
    if dropout:
        program.reasons.append("The kernels draw dropout's pattern from the seed, and never store it.")
    return by_entry_or_sequence(program, arrays)


def by_entry_or_sequence(program: ProgramBuilder, arrays: dict[str, View]) -> tuple[dict[str, View], dict[str, View]]:
    """Of arrays whose first axes are `entries_of`."""
    if OFFSETS[0] in program.named:
        return {}, {name: view.with_axis(0) for name, view in arrays.items()}
    return arrays, {}


@contextmanager
def over_problems(program: ProgramBuilder, arrays: Mapping[str, View], sizes: Sizes) -> Iterator[dict[str, View]]:
    """Gives the arrays with a Problem's two batch axes. What is launched inside is repeated over any others."""
    views = merge_axes(list(arrays.values()), len(sizes.batch))
    while (batch_axes := len(views[0].shape) - 3) < _BATCH_AXES:
        views = [view.with_axis(0) for view in views]
    with program.over_batches(views, batch_axes, _BATCH_AXES) as inner:
        yield dict(zip(arrays, inner, strict=True))


def _pools(program: ProgramBuilder, sizes: Sizes) -> dict[str, View]:
    """With a page table, k and v as (1, pages, key heads, page size, dim)."""
    order = (0, 2, 1, 3) if sizes.layout == "bshd" else range(4)
    return {name: program.named[name].permuted(order).with_axis(0) for name in "kv" if sizes.pool}


def entries_of(inputs: Mapping[str, Layout | View], sizes: Sizes) -> tuple[int, ...]:
    """The shape of what a `score_mod` knows as the batch."""
    return (inputs[OFFSETS[0]].shape[0] - 1,) if OFFSETS[0] in inputs else sizes.batch


def checked_sizes(inputs: Mapping[str, Layout], settings: Settings) -> Sizes:
    sizes = Sizes.of(inputs, settings.layout)
    if "attn_mask" in inputs:
        check_mask(inputs["attn_mask"], inputs["q"], sizes)
    check_lengths(inputs, sizes.batch, sizes.heads)
    if "sinks" in inputs:
        check_sinks(inputs["sinks"], sizes.heads)
    if settings.score_mod:
        dtype = sum_dtype(inputs["q"].dtype)
        score_mod.check_operands(settings.score_mod, inputs, entries_of(inputs, sizes), sizes.heads, dtype)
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
    arrays = {"q": by_head(inputs["q"], sizes, sizes.heads)}
    arrays |= {name: by_head(inputs[name], sizes, sizes.key_heads) for name in "kv" if not sizes.pool}
    arrays["out"] = out
    if lse:
        arrays["lse"] = lse.broadcast_to(rows)
    if "attn_mask" in inputs:
        arrays["mask"] = inputs["attn_mask"].broadcast_to((*rows, sizes.keys))
    if "kv_lengths" in inputs and OFFSETS[0] not in inputs:
        arrays["kv_lengths"] = inputs["kv_lengths"].broadcast_to(sizes.batch)
        if table := inputs.get("page_table"):
            arrays["page_table"] = table.broadcast_to((*sizes.batch, table.shape[-1]))
    return arrays


def _keys_of(part: Mapping[str, View], inputs: Mapping[str, View], sizes: Sizes) -> KeySource:
    k, v, lengths, table = part["k"], part["v"], part.get("kv_lengths"), part.get("page_table")
    entries = entries_of(inputs, sizes)
    if 0 in (*entries, *(sizes.pool or ())) or (sizes.pool and not sizes.keys):  # no query has a key
        k, v = (x.restrided((1, 1, sizes.key_heads, 0, x.shape[-1]), (0, 0, 0, 0, x.strides[-1])) for x in (k, v))
        return KeySource(k, v)
    if OFFSETS[0] in inputs:
        lengths = inputs["kv_lengths"].with_axis(0) if "kv_lengths" in inputs else None
        if table := inputs.get("page_table"):
            table = table.broadcast_to((1, *entries, table.shape[-1]))
    return PagedSource(k, v, lengths, table=table) if table else KeySource(k, v, lengths, inputs.get(OFFSETS[1]))


def problem_of(part: Mapping[str, View], inputs: Mapping[str, View], sizes: Sizes, settings: Settings) -> Problem:
    entries = entries_of(inputs, sizes)
    largest = most(sizes.queries, sizes.keys, sizes.heads, math.prod(entries))
    return Problem(
        q=part["q"],
        keys=_keys_of(part, inputs, sizes),
        out=part["out"],
        lse=part.get("lse"),
        mask=part.get("mask"),
        offsets=None if 0 in entries else inputs.get(OFFSETS[0]),
        scale=1 / math.sqrt(sizes.dim) if settings.scale is None else settings.scale,
        softcap=settings.softcap,
        score_mod=score_mod.score_mod_of(settings.score_mod, part, largest) if settings.score_mod else None,
        window=settings.window_within(sizes.queries, sizes.keys),
        bottom_right=settings.bottom_right,
        entries=part.get(ENTRIES),
    )
