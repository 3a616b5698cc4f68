"""Plans the launches of the elementwise kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbkern.kernels.arrays.plan import MAP_THREADS, Formula, Map, Operand
from nbkern.ops import repack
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
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import DType, bool_, float64, int64, uint64
from nbkern.plan.program import Request, Work, numbered
from nbkern.plan.strided import is_plain
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import most
from nbkern.plan.view import View, merge_axes

_RUN = 64  # bytes of a row that a warp takes, where another array lies crosswise


class Term(NamedTuple):
    """A source or a target of the kernel."""

    value: Any  # a view or a number
    seen_as: DType


class Rows(NamedTuple):
    """The axis of the second source that the first one's elements pick from."""

    length: int
    stride: int


def as_bits(view: View) -> Term:
    """So that one kernel serves all dtypes of a size, and changes no NaN."""
    return Term(view.as_type(view.dtype.unsigned), view.dtype.unsigned)


def readable(program: ProgramBuilder, view: View) -> View:
    return repack.made_plain(program, view, "a misaligned or byte-swapped operand")


@contextmanager
def writable_results(program: ProgramBuilder, request: Request, in_place: Collection[str] = ()) -> Iterator[list[View]]:
    """The results, with scratch for an `out` that the kernels cannot write in place. It is copied there afterwards.

    Of the inputs `in_place`, an element goes only into the same element of the results.
    """
    out = program.result
    check_size(out.shape)
    if (is_plain(out) and not request.out_spoils_input(in_place)) or not out.layout.size:
        yield program.results
        return
    yield [made := program.contiguous(out.shape, out.dtype), *program.further]
    if is_plain(out):
        convert(program, made, out, "copy the result to an out that overlaps an operand")
    else:
        repack.copy(program, made, out, "repack the result")


def convert(program: ProgramBuilder, source: View, target: View, purpose: str) -> None:
    """As NumPy's assignment does."""
    if source.dtype.kind == "complex" != target.dtype.kind:
        raise TypeError(f"{source.dtype} cannot be converted to {target.dtype}, which would drop the imaginary parts.")
    for given, wanted in zip(source.parts(), target.parts(), strict=True):
        if wanted is None:
            continue
        if given is None or given.dtype == wanted.dtype:
            sources = [as_bits(given) if given else Term(0, wanted.dtype.unsigned)]
            launch_map(program, None, sources, [as_bits(wanted)], purpose)
        else:
            launch_map(program, None, [Term(given, given.dtype)], [Term(wanted, wanted.dtype)], purpose)


def clear(program: ProgramBuilder, target: View, purpose: str) -> None:
    launch_map(program, None, [Term(0, target.dtype.unsigned)], [as_bits(target)], purpose)


def launch_map(
    program: ProgramBuilder,
    formula: Formula | None,
    sources: Sequence[Term | None],
    targets: Sequence[Term],
    purpose: str,
    rows: Rows | None = None,
) -> None:
    """The sources broadcast to the targets, which come from `writable_results`."""
    first = targets[0].value
    if not first.layout.size:
        return
    read = (readable(program, it.value) for it in sources if it and isinstance(it.value, View))
    views = [*(it.value for it in targets), *(view.broadcast_to(first.shape) for view in read)]
    order = furthest_first(first, range(len(first.shape)))
    views = merge_axes([view.permuted(order) for view in views], len(order))
    views = _in_tiles(views) if views[0].shape else [view.with_axis(0) for view in views]
    for piece in pieces(views, range(len(views[0].shape))):
        _launch(program, formula, (*targets, *sources), len(targets), piece, purpose, rows)


def _in_tiles(views: list[View]) -> list[View]:
    """Where an array lies crosswise, a warp takes short runs of several rows, and so uses whole sectors of all."""
    *outer, length = views[0].shape
    last, run = len(outer), _RUN // views[0].dtype.itemsize
    for view in views[1:]:
        if outer and abs(view.strides[last]) >= _RUN and length > run and length % run == 0:
            across = furthest_first(view, range(last))[-1]
            if distance(view, across) < _RUN:
                order = [*(axis for axis in range(last + 1) if axis != across), across, last + 1]
                shape = (*outer, length // run, run)
                split = (it.restrided(shape, (*it.strides[:-1], run * it.strides[-1], it.strides[-1])) for it in views)
                return [it.permuted(order) for it in split]
    return views


def _vector_width(views: Sequence[View], targets: int, gathers: bool) -> int:
    """The widest array moves 16 bytes at a time, unless some array's neighbours could then not be moved together."""
    shape, last = views[0].shape, len(views[0].shape) - 1
    vec = CHUNK // max(view.dtype.itemsize for view in views if view.strides[last] or view is views[0])
    if (last and shape[last] % vec) or (gathers and views[targets].strides[last]):
        return 1
    packed = (view for at, view in enumerate(views) if at < targets or view.strides[last] == view.dtype.itemsize)
    return vec if all(access_of(view, last, vec) == "vector" for view in packed) else 1


def _launch(
    program: ProgramBuilder,
    formula: Formula | None,
    terms: Sequence[Term | None],
    targets: int,
    views: Sequence[View],
    purpose: str,
    rows: Rows | None,
) -> None:
    """The first `targets` terms are written. The views stand for those that are arrays."""
    shape, vec, arrays = views[0].shape, _vector_width(views, targets, bool(rows)), iter(views)
    order = range(len(shape))[::-1]
    operands: list[Any] = []
    given: list[Any] = []
    for term in terms:
        operand, argument = None, None
        if term and isinstance(term.value, View):
            view = next(arrays)
            operand = Operand(view.dtype, term.seen_as, access_of(view, order[0], vec))
            argument = walked_array(view, order, order[0], vec)
        elif term:
            operand, argument = _number(*term)
        operands.append(operand)
        given.append(argument)
    plan = Map(formula, tuple(operands[targets:]), tuple(operands[:targets]), vec, len(shape), bool(rows))
    walk = walk_argument(shape, vec)
    named = {"targets": numbered(given[:targets]), "sources": numbered(given[targets:])}
    named |= {"rows": {"count": rows.length, "stride": rows.stride}} if rows else {}
    reason = f"Threads take {vec} adjacent elements at a time."
    reason = reason if vec > 1 else "The layouts allow no vectors, so elements move one by one."
    program.reasons += [reason] * (reason not in program.reasons)
    blocks = most(ceil_div(walk["count"], plan.vectors * MAP_THREADS), 1)
    work = Work(bytes_moved=views[0].layout.size * sum(view.dtype.itemsize for view in views))
    program.launch("arrays.map", plan, blocks, {"operands": named, "walk": walk}, purpose, work)


def holds(dtype: DType, number: int) -> bool:
    low = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
    return low <= number < low + (1 << dtype.bits)


def _number(value: Any, seen_as: DType) -> tuple[Operand, Any]:
    """It is passed in the widest type of its kind, and the kernel rounds it."""
    if seen_as == bool_:
        return Operand(bool_, bool_), value != 0
    if seen_as.kind == "float" or isinstance(value, float):
        return Operand(float64, seen_as), value * 1.0
    if not holds(seen_as, value):
        raise OverflowError(f"The integer {value} is out of bounds for {seen_as}.")
    return Operand(uint64 if seen_as == uint64 else int64, seen_as), value + 0
