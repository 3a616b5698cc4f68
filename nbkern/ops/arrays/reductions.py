"""Sums, means, extremes and their positions, along any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from nbkern.kernels.arrays.plan import TEAM_BITS, Operand, Reduce
from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays.mapping import readable, writable_results
from nbkern.ops.arrays.walks import (
    access_of,
    check_size,
    distance,
    furthest_first,
    pieces,
    walk_argument,
    walked_array,
)
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.arithmetic import ceil_div, divisor, is_integer
from nbkern.plan.dtypes import DType, bool_, float32, float64, int32, int64, uint64
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work, numbered
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import least, most
from nbkern.plan.view import View, merge_axes
from nbkern.runtime.dtypes import as_dtype

KINDS = {"sum": "sum", "mean": "mean", "max": "max", "min": "min"}
KINDS |= {"argmax": "max", "argmin": "min", "any": "max", "all": "min"}

_LANE_BITS = 5
_MOST_ACROSS = 8  # results of one thread
_LEAST_SHARE = 4  # vectors of a member, where a team has several
# With fewer blocks than the first for each SM, and more steps than the third, each result is made in parts.
_FEW_BLOCKS, _ENOUGH_BLOCKS, _FEW_STEPS = 4, 16, 4


def reduce(name: str, x: Any, axis: Any = None, out: Any = None, keepdims: Any = False, stream: Any = None) -> Any:
    """`name` is one of KINDS."""
    return run(_REDUCE, (x,), out, (name, axis, keepdims, None), stream)


def sum_as(x: Any, axes: tuple[int, ...], dtype: Any) -> Any:
    """Of floats, rounded once to `dtype`. It keeps the axes."""
    return run(_REDUCE, (x,), None, ("sum", axes, True, dtype), None)


@dataclass(frozen=True)
class _Job:
    """All its views have the kept axes first. The sources' other axes are reduced."""

    kind: Any
    seen_as: DType
    held: DType
    sources: tuple[View, ...]  # the elements, or partial results and their positions
    targets: tuple[View | None, View | None]  # for values and for positions
    kept: int
    count: int  # of a mean's elements
    origin: int = 0  # the first element's position

    def in_parts(self, program: ProgramBuilder, parts: int) -> tuple[_Job, _Job]:
        """One whose targets have a last axis for the parts, and one that finishes those."""
        shape = (*self.sources[0].shape[: self.kept], parts)
        values, places = program.contiguous(shape, self.held), self.targets[1] and program.contiguous(shape, int64)
        first = replace(self, kind="sum" if self.kind == "mean" else self.kind, targets=(values, places))
        return first, replace(self, seen_as=self.held, sources=(values, places) if places else (values,), origin=0)


def _plan(request: Request) -> Program:
    (name, axis, keepdims, wanted), (layout,) = request.settings, request.inputs
    locates, rank = name.startswith("arg"), len(layout.shape)
    if not (axis is None or all(map(is_integer, axis if type(axis) is tuple and not locates else [axis]))):
        raise TypeError(f"axis is {axis!r}; it must be None{' or' if locates else ', a tuple or'} an integer.")
    axes = range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    kept, count = [at for at in range(rank) if at not in axes], math.prod(layout.shape[at] for at in axes)
    seen_as, held, dtype = _types(name, layout.dtype)
    dtype = as_dtype(wanted, "dtype") if wanted else dtype
    if name not in ("sum", "mean", "any", "all") and not count:
        raise ValueError(f"The array has shape {layout.shape}, so {name} has no element to give along axis={axis}.")
    check_size(layout.shape)
    shape = tuple(length if at in kept else 1 for at, length in enumerate(layout.shape) if keepdims or at in kept)
    program = ProgramBuilder(request, Layout.contiguous(shape, dtype))
    with writable_results(program, request) as (result,):
        if result.layout.size:
            result = result.permuted(kept) if keepdims else result
            launch_reduction(program, name, program.inputs[0], axes, result, seen_as, held)
    return program.finish("portable")


def launch_reduction(
    program: ProgramBuilder, name: str, x: View, axes: Sequence[int], result: View, seen_as: DType, held: DType
) -> None:
    """`result` has the other axes of `x`, is not empty, and comes from `writable_results`."""
    x, locates, count = readable(program, x), name.startswith("arg"), math.prod(x.shape[at] for at in axes)
    kept = [at for at in range(len(x.shape)) if at not in axes]
    order = furthest_first(x, kept)
    result = result.permuted([kept.index(at) for at in order])
    x, result = _merged(x, result, order, axes if locates else furthest_first(x, axes))
    for x_part, result_part in pieces([x, result], range(len(result.shape))):
        targets = (None, result_part) if locates else (result_part, None)
        _in_pieces(program, _Job(KINDS[name], seen_as, held, (x_part,), targets, len(result.shape), count))


def _types(name: str, dtype: DType) -> tuple[DType, DType, DType]:
    """Of an element as it is seen, of what threads hold, and of the result."""
    if dtype.kind == "complex":
        raise TypeError(f"The array is {dtype}, and {name} takes only real numbers here.")
    if name in ("any", "all"):
        return bool_, int32, bool_
    if dtype.kind == "float" or name not in ("sum", "mean"):
        held = dtype if dtype.bits >= 32 else float32 if dtype.kind == "float" else int32
        return dtype, held, int64 if name.startswith("arg") else dtype
    wide = float64 if name == "mean" else uint64 if dtype.kind == "uint" else int64
    return dtype, wide, wide


def _merged(x: View, result: View, kept: Sequence[int], reduced: Sequence[int]) -> tuple[View, View]:
    """With as few kept and reduced axes as the strides allow, and at least one of each."""
    outer, result = merge_axes([x.permuted(kept), result], len(kept))
    (inner,) = merge_axes([x.permuted(reduced)], len(reduced)) if x.layout.size else [x.restrided([0], [0])]
    outer, inner, result = (it if it.shape else it.with_axis(0) for it in (outer, inner, result))
    return x.restrided(outer.shape + inner.shape, outer.strides + inner.strides), result


def _in_pieces(program: ProgramBuilder, job: _Job) -> None:
    """Reduced axes that are too long to count take a launch for each piece."""
    found = list(pieces(job.sources, range(job.kept, len(job.sources[0].shape))))
    if len(found) == 1:
        _launch(program, job)
        return
    first, last = job.in_parts(program, len(found))
    for at, (piece,) in enumerate(found):
        values, places = (it and it.along(job.kept, at, 1).permuted(range(job.kept)) for it in first.targets)
        _launch(program, replace(first, sources=(piece,), targets=(values, places)))
        first = replace(first, origin=first.origin + math.prod(piece.shape[job.kept :]))
    _launch(program, last, finishes=True)


def _launch(program: ProgramBuilder, job: _Job, finishes: bool = False) -> None:
    x, kept = job.sources[0], job.kept
    last = len(x.shape) - 1
    is_across = not finishes and distance(x, kept - 1) < distance(x, last)
    axis, vec = kept - 1 if is_across else last, CHUNK // x.dtype.itemsize
    vec = min(vec, _MOST_ACROSS) if is_across else vec
    if finishes or access_of(x, axis, vec) != "vector" or ((is_across or last > kept) and x.shape[axis] % vec):
        vec = 1
    width = vec if is_across else 1
    walks = {"kept": walk_argument(x.shape[:kept], width), "reduced": walk_argument(x.shape[kept:], vec // width)}
    results, vectors = walks["kept"]["count"], walks["reduced"]["count"]

    # Across, the lowest bits of a thread's index count teams, so that a warp reads along a row.
    room = TEAM_BITS - least((results - 1).bit_length(), _LANE_BITS) if is_across else TEAM_BITS
    member_bits = least(most(vectors // _LEAST_SHARE, 1).bit_length() - 1, room)
    tiles = ceil_div(results, 1 << TEAM_BITS - member_bits)
    steps, sms = ceil_div(vectors, Reduce.vectors_for(vec) << member_bits), program.card.sms
    rest, parts = None, 1
    if not finishes and tiles < _FEW_BLOCKS * sms and steps > _FEW_STEPS:
        parts = least(ceil_div(_ENOUGH_BLOCKS * sms, tiles), steps // 2)
        job, rest = job.in_parts(program, parts)
        program.reasons.append("The results are too few to fill the card, so each is made in parts, joined in order.")
    targets = job.targets if rest else [it and it.with_axis(-1) for it in job.targets]

    values, places = (Operand(it.dtype, it.dtype, "strided") if it else None for it in targets)
    source = Operand(x.dtype, job.seen_as, access_of(x, axis, vec))
    plan = Reduce(
        job.kind, source, job.held, values, places, len(job.sources) > 1, vec, width > 1, kept, last + 1 - kept
    )
    outer, inner = range(kept)[::-1], range(kept, last + 1)[::-1]
    shift = TEAM_BITS - member_bits if is_across else 0
    arguments = {
        "sources": numbered(walked_array(it, [*outer, *inner], axis, vec) for it in job.sources),
        "targets": numbered(it and walked_array(it, [*outer, kept], kept - 1, width) for it in targets),
        "teams": {"tiles": divisor(tiles), "parts": parts, "member_bits": member_bits, "member_shift": shift},
        "count": job.count,
        "origin": job.origin,
    }
    work = Work(bytes_moved=x.layout.size * x.dtype.itemsize)
    purpose = "join the parts" if finishes else "reduce"
    program.launch("arrays.reduce", plan, tiles * parts, arguments | walks, purpose, work)
    if rest:
        _launch(program, rest, finishes=True)


_REDUCE = Operation("reduce", ("x",), _plan)
