"""From a call of `append_kv` or `rope_and_append` to its launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nbkern.kernels.attention.plan import Append, Cache, Turning
from nbkern.ops.attention.append.checks import CACHES, NEW, Sizes, checked_sizes
from nbkern.ops.attention.heads import SCALES, per_head_argument, scale_of
from nbkern.ops.attention.pages import page_table_argument
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.repack import contiguous_copy, made_plain
from nbkern.plan.arithmetic import ceil_div, divisors
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.strided import StridedAccess, counts_argument, has_vectors
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import most
from nbkern.plan.view import View, merge_axes


def plan_append(request: Request) -> Program:
    sizes, program = checked_sizes(request), ProgramBuilder(request, request.named.get("q"))
    given, interleaved = program.named, read_flag(request.settings[1], "interleaved")
    has_slots = sizes.capacity and given["k_cache"].layout.size + given["v_cache"].layout.size
    if not (program.result.layout.size if program.results else has_slots and 0 not in (*sizes.entries, sizes.tokens)):
        return program.finish("portable")
    for name in [name for name in given if name not in CACHES]:
        is_overwritten = name in request.overwritten
        view = given[name]
        given[name] = (
            contiguous_copy(program, view, f"keep {name}") if is_overwritten else made_plain(program, view, name)
        )
    scales = {name: per_head_argument(scale_of(program, request, name, sizes.heads)) for name in SCALES}

    queries = {"q": given["q"], "out": program.result} if program.results else {}
    arrays = {name: given[name] for name in (*NEW, *CACHES)} | queries
    if sizes.layout == "bshd":
        arrays = {name: view.with_moved_axis(-3, -2) for name, view in arrays.items()}
    arrays["lengths"] = given["kv_lengths"].broadcast_to(sizes.entries)
    if table := given.get("page_table"):
        arrays["table"] = table.broadcast_to((*sizes.entries, table.shape[-1]))
    offsets = given.get("cu_seqlens")
    batched = (*NEW, *queries) if offsets else [name for name in arrays if not (sizes.pool and name in CACHES)]
    views = merge_axes([arrays[name] for name in batched], len(sizes.batch))
    with program.over_batches(views, len(views[0].shape) - 3, 2) as inner:
        arrays |= dict(zip(batched, inner, strict=True))
        tables = {name: given[name] for name in ("cos", "sin") if queries}
        _launch(program, arrays | tables, offsets, sizes, scales, interleaved)
    return program.finish("portable")


def _launch(
    program: ProgramBuilder,
    arrays: Mapping[str, View],
    offsets: View | None,
    sizes: Sizes,
    scales: dict[str, Any],
    interleaved: bool,
) -> None:
    moved = {name: arrays[name] for name in (*NEW, *CACHES)}
    k, narrow = moved["k"], moved["k_cache"].dtype
    turned = {name: arrays[name] for name in ("q", "out", "cos", "sin") if name in arrays}
    vec = CHUNK // k.dtype.itemsize
    widths = (
        (view, vec // 2 if interleaved and name in ("cos", "sin") else vec) for name, view in (moved | turned).items()
    )
    vec = vec if all(width == 1 or has_vectors(view, width) for view, width in widths) else 1
    cache = Cache(sizes.pool is not None, narrow if narrow.is_fp8 else None)
    turning = Turning(tuple(map(StridedAccess.of, turned.values())), interleaved) if turned else None
    plan, heads = (
        Append(tuple(map(StridedAccess.of, moved.values())), cache, vec, turning),
        turned.get("q", k).shape[-3],
    )
    shape = (*k.shape[:-3], sizes.tokens, heads, most(k.shape[-1], moved["v"].shape[-1]) // vec)
    arguments = _arguments(moved) | {"rotation": _arguments(turned) or None}
    if table := arrays.get("table"):
        assert sizes.pool
        arguments["table"] = page_table_argument(table.broadcast_to((1, 1, *table.shape)[-3:]), *sizes.pool)
    counts = {
        "lengths": counts_argument(arrays["lengths"]),
        "offsets": counts_argument(offsets),
        "sequences": sizes.entries[0] if offsets else 1,
        "capacity": sizes.capacity,
        "heads": sizes.heads,
        "shape": divisors(shape, 4),
        "vectors": math.prod(shape),
    }
    blocks, effort = ceil_div(math.prod(shape), plan.THREADS), Work(bytes_moved=4 * CHUNK * math.prod(shape))
    program.launch("attention.append", plan, blocks, arguments | scales | counts, "append the keys and values", effort)


def _arguments(arrays: Mapping[str, View]) -> dict[str, Any]:
    return {name: StridedAccess.of(view).argument(view) for name, view in arrays.items()}
