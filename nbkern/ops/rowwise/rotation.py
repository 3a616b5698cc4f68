"""From a call of `rope` to its launches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.kernels.rowwise.plan import HEADS_PER_THREAD, THREADS, Rope
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.rowwise.arrays import (
    all_have_vectors,
    as_rows,
    check_count,
    check_dtype,
    check_rows,
    plain_inputs,
    vector_widths,
)
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import int32, int64
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.toolkit import MOST_AXES
from nbkern.plan.traced import least

_STRETCH_BYTES = 2**19  # of one head, after which the next heads take the same tokens
_FORMS = {"bhsd": "(..., heads, L, dim)", "bshd": "(..., L, heads, dim)"}


def plan_rope(request: Request) -> Program:
    (interleaved, heads_first, tokens_shape), layout = _check(request), request.inputs[0]
    program = ProgramBuilder(request, layout)
    if not layout.size:
        return program.finish("portable")
    given = plain_inputs(program)
    rows, tables = {"x": given["x"]}, [given["cos"], given["sin"]]
    if positions := given.get("positions"):
        rows["positions"] = positions.broadcast_to(tokens_shape)
    with as_rows(program, request, rows, len(tokens_shape) - 1, MOST_AXES - 3, in_place=["x"]) as (rows, (out,)):
        x, out = (view.with_axis(1) if len(layout.shape) == 2 else view for view in (rows["x"], out))
        *batch, outer, inner, dim = x.shape
        dtypes = x.dtype, tables[0].dtype, tables[1].dtype, positions.dtype if positions else None
        plan = Rope(*dtypes, interleaved, heads_first, len(batch), vec=1)
        for wider in (replace(plan, vec=vec) for vec in vector_widths(x.dtype)):
            if all_have_vectors([x, out], wider.vec) and all_have_vectors(tables, wider.table_vec):
                plan = wider
                break
        program.reasons.append(f"A thread turns {HEADS_PER_THREAD} heads, in vectors of {plan.vec}.")
        heads, tokens = (outer, inner) if heads_first else (inner, outer)
        stretches = least(ceil_div(tokens * dim * x.dtype.itemsize, _STRETCH_BYTES), tokens) if heads_first else 1
        stretch, entries = ceil_div(tokens, stretches), ceil_div(dim // plan.vec, plan.vectors)
        stretches = ceil_div(tokens, stretch)
        threads = math.prod(batch) * stretches * ceil_div(heads, HEADS_PER_THREAD) * stretch * entries
        check_count("x", layout, threads, "threads")
        unused = x.restrided((0,) * (len(batch) + 1), (0,) * (len(batch) + 1))
        arrays = {"x": x, "cos": tables[0], "sin": tables[1], "positions": rows.get("positions", unused), "out": out}
        arguments = {**arrays, "stretches": stretches, "stretch": stretch, "sign": request.settings[2]}
        work = Work(bytes_moved=2 * layout.size * x.dtype.itemsize)
        program.launch("rowwise.rope", plan, ceil_div(threads, THREADS), arguments, "turn the heads", work)
    return program.finish("portable")


def _check(request: Request) -> tuple[bool, bool, tuple[int, ...]]:
    """Gives whether pairs are interleaved, whether heads come first, and the shape (..., L)."""
    (interleaved, layout, _), given = request.settings, request.named
    if not isinstance(layout, str) or layout not in _FORMS:
        raise ValueError(f'layout is {layout!r}; it must be "bhsd" or "bshd".')
    x, cos, heads_first = given["x"], given["cos"], layout == "bhsd"
    check_rows("x", x, 2 if heads_first else 3, _FORMS[layout])
    check_tables(given, "x")
    tokens_shape = (*x.shape[:-3], x.shape[-2 if heads_first else -3])
    if positions := given.get("positions"):
        if positions.size:  # an empty list becomes float64
            check_dtype("positions", positions, (int32, int64))
        if not broadcasts(positions.shape, tokens_shape):
            raise ValueError(
                f"positions has shape {positions.shape}; with x {x.shape} as {_FORMS[layout]}, it must broadcast to "
                f"{tokens_shape}."
            )
    elif tokens_shape[-1] > cos.shape[0]:
        raise ValueError(
            f"x has shape {x.shape}, which as {_FORMS[layout]} has {tokens_shape[-1]} positions, but the tables have "
            f"only {cos.shape[0]}."
        )
    return read_flag(interleaved, "interleaved"), heads_first, tokens_shape


def check_tables(given: Mapping[str, Layout], turned: str) -> None:
    x, cos, sin = given[turned], given["cos"], given["sin"]
    for name in ("cos", "sin"):
        check_rows(name, given[name], 2, "(positions, R / 2)")
    if len(cos.shape) != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos has shape {cos.shape} and sin {sin.shape}; both must be (positions, R / 2), where R is at most "
            f"{turned}'s last axis, {x.shape[-1]}. Of tables that repeat their halves, pass the first half."
        )


def check_host_positions(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if (positions := on_host.get("positions")) is not None:
        _check(request)
        rows = request.named["cos"].shape[0]
        if len(wrong := np.argwhere((positions < 0) | (positions >= rows))):
            at = tuple(wrong[0].tolist())
            raise ValueError(f"positions{list(at) or ''} is {positions[at]}; the tables have rows 0 to {rows - 1}.")
