"""Plans copies between layouts and dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbkern.kernels.repack.plan import ELEMENTS_PER_THREAD, THREADS, Repack, Transpose
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.arithmetic import ceil_div, divisor, divisors
from nbkern.plan.dtypes import DType
from nbkern.plan.program import Work
from nbkern.plan.strided import StridedAccess, has_vectors, is_plain
from nbkern.plan.tiles import Major
from nbkern.plan.view import View, merge_axes

_TRANSPOSING_WIDTH = 32  # a tile that is read down and written across is kept near square, to use whole sectors


def closer_major(matrices: View) -> Major:
    """The way in which neighbouring elements lie closer together."""
    lengths, strides = matrices.shape[-2:], matrices.strides[-2:]
    down, across = (abs(s) if n > 1 and s else math.inf for n, s in zip(lengths, strides, strict=True))
    return "column" if down < across else "row"


def repacked(program: ProgramBuilder, source: View, dtype: DType, major: Major, purpose: str) -> View:
    """A copy in scratch. Batch axes that are broadcast stay so."""
    distinct = source.without_broadcast_batch()
    target = program.matrices(distinct.shape, dtype, major)
    copy(program, distinct, target, purpose)
    return target.broadcast_to(source.shape)


def as_plain(program: ProgramBuilder, matrices: View, dtype: DType, name: str) -> View:
    """As they are, if one access reads an element of this type. Otherwise a copy."""
    if matrices.dtype == dtype and is_plain(matrices):
        return matrices
    return repacked(program, matrices, dtype, closer_major(matrices), f"repack {name} as {dtype}")


def deliver(program: ProgramBuilder, made: Sequence[View], wanted: Sequence[View]) -> None:
    """Copies the results that were made in scratch to their places."""
    for source, target in zip(made, wanted, strict=True):
        if source != target and target.layout.size:
            copy(program, source, target, "repack the result")


def contiguous_copy(program: ProgramBuilder, source: View, purpose: str) -> View:
    target = program.contiguous(source.shape, source.dtype)
    copy(program, source, target, purpose)
    return target


def made_plain(program: ProgramBuilder, view: View, name: str) -> View:
    """As it is, if one access reads an element. Otherwise a copy."""
    return view if is_plain(view) or not view.layout.size else contiguous_copy(program, view, f"repack {name}")


def copy(program: ProgramBuilder, source: View | None, target: View, purpose: str, negates: bool = False) -> None:
    """Copy and convert, or with no source fill with zeros."""
    if target.dtype.kind == "complex":
        parts = (None, None) if source is None else source.parts()
        for part, target_part in zip(parts, target.parts(), strict=True):
            assert target_part is not None
            copy(program, part, target_part, purpose)
    elif source is None:
        _launch_copy(program, _as_bits(target), _as_bits(target), purpose, reads=False)
    elif source.dtype == target.dtype and not negates:
        for rest in _transpose_squares(program, _as_bits(source), _as_bits(target), purpose):
            _launch_copy(program, *rest, purpose)
    else:
        _launch_copy(program, source, target, purpose, negates=negates)


def _as_bits(view: View) -> View:
    """So that one kernel serves all dtypes of a size."""
    return view.as_type(view.dtype.unsigned)


def _transpose_squares(program: ProgramBuilder, source: View, target: View, purpose: str) -> list[tuple[View, View]]:
    """Copies what it can of matrices of bytes whose lines lie crosswise, and gives the parts that are left."""
    side = Transpose.SIDE
    if source.dtype.itemsize > 1 or len(source.shape) < 2 or min(source.shape[-2:]) < side:
        return [(source, target)]
    if closer_major(source) == "column":
        source, target = source.mT, target.mT
    height, width = source.shape[-2:]
    rows, columns = height // side * side, width // side * side
    squares = [it.part((range(rows), range(columns))) for it in (source, target)]
    reads, writes = merge_axes([squares[0], squares[1].mT], len(source.shape) - 2)
    if not (has_vectors(reads, side) and has_vectors(writes, side)):
        return [(source, target)]

    plan = Transpose(StridedAccess.of(reads))
    tiles = (*reads.shape[:-2], ceil_div(rows, side * plan.DOWN), ceil_div(columns, side * plan.ACROSS))
    arguments = {
        "source": plan.access.argument(reads),
        "target": plan.access.argument(writes),
        "tiles": divisors(tiles, plan.access.batch_axes + 1),
    }
    program.launch(
        "repack.transpose", plan, math.prod(tiles), arguments, purpose, Work(bytes_moved=2 * reads.layout.size)
    )
    edges = (range(rows, height), range(width)), (range(rows), range(columns, width))
    return [(source.part(edge), target.part(edge)) for edge in edges if all(edge)]


def _launch_copy(
    program: ProgramBuilder, source: View, target: View, purpose: str, negates: bool = False, reads: bool = True
) -> None:
    order = sorted(range(len(target.shape)), key=lambda axis: -abs(target.strides[axis]))
    source, target = merge_axes([source.permuted(order), target.permuted(order)], len(order))
    while len(target.shape) < 2:
        source, target = source.with_axis(0), target.with_axis(0)
    *batch, rows, columns = target.shape

    across = min(THREADS if closer_major(source) == "row" else _TRANSPOSING_WIDTH, 1 << (columns - 1).bit_length())
    down = THREADS // across
    # A thread's further elements lie down or across the tile, whichever leaves fewer of them outside.
    shapes = {(down, 0): (down * ELEMENTS_PER_THREAD, across), (0, across): (down, across * ELEMENTS_PER_THREAD)}
    grids = {step: (ceil_div(rows, height), ceil_div(columns, width)) for step, (height, width) in shapes.items()}
    step = min(grids, key=lambda step: math.prod(grids[step]))

    plan = Repack(StridedAccess.of(source), StridedAccess.of(target), negates)
    arguments = {
        "source": plan.source.argument(source) | ({} if reads else {"rows": 0}),  # beyond the edge, all reads as zero
        "target": plan.target.argument(target),
        "tiles": divisors((*batch, *grids[step]), plan.target.batch_axes + 1),
        "tile": dict(zip("01", shapes[step], strict=True)),
        "threads_across": divisor(across),
        "step": dict(zip("01", step, strict=True)),
    }
    work = Work(bytes_moved=target.layout.size * (source.dtype.itemsize + target.dtype.itemsize))
    program.launch("repack.strided", plan, math.prod((*batch, *grids[step])), arguments, purpose, work)
