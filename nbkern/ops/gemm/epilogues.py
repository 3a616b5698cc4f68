"""Plans an epilogue's part of a launch, the merging of its reductions, and a pass that runs it on its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbkern.kernels.gemm.passes.plan import Apply, Reduce
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.repack import deliver
from nbkern.plan.arithmetic import ceil_div, divisors
from nbkern.plan.dtypes import DType
from nbkern.plan.program import Work, numbered
from nbkern.plan.schedule import Division, Tiling
from nbkern.plan.strided import has_vectors, is_plain, strided
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View, merge_axes

Arguments = dict[str, Any]


@contextmanager
def epilogue_argument(
    program: ProgramBuilder,
    epilogue: Fused | None,
    shape: tuple[int, ...],
    tiling: Tiling,
    warps: tuple[int, int],
    dtype: DType,
) -> Iterator[Arguments | None]:
    """For an `Epilogue` in the launches made inside, after which its reductions are merged.

    `warps` go down and across a tile, and `dtype` is that of the sums.
    """
    if epilogue is None:
        yield None
        return
    rows, columns = shape[-2:]
    shapes = [_parts_shape(reduced, shape, tiling, warps) for reduced in epilogue.reduced]
    pairs = [
        (reduced, program.matrices(own, dtype) if own else reduced.targets[0].mT)
        for reduced, own in zip(epilogue.reduced, shapes, strict=True)
    ]
    sizes = {"rows": rows, "columns": columns, "tiling": vars(tiling)}
    yield {"function": epilogue.argument(), "parts": numbered(strided(own) for _, own in pairs), **sizes}
    for reduced, own in pairs:
        if reduced.width and (group := _slots_in(reduced.width, tiling, warps)) > 1:
            _merge_groups(program, Reduce((reduced.reduction,), dtype, False, group), [own], [[reduced.targets[0].mT]])
    for by_row in (True, False):
        if alike := [(it, own) for it, own in pairs if it.reduction.by_row == by_row and not it.width]:
            merge(program, *zip(*alike, strict=True))


def count_parts(epilogue: Fused, shape: tuple[int, ...], tiling: Tiling, warps: tuple[int, int]) -> int:
    """The numbers that `epilogue_argument` keeps in scratch."""
    return sum(math.prod(_parts_shape(reduced, shape, tiling, warps) or (0,)) for reduced in epilogue.reduced)


def _parts_shape(
    reduced: Reduced, shape: tuple[int, ...], tiling: Tiling, warps: tuple[int, int]
) -> tuple[int, ...] | None:
    """None if they are its results."""
    (*batch, rows, columns), fields = shape, reduced.reduction.fields
    if reduced.width and _slots_in(reduced.width, tiling, warps) == 1:
        return None
    if reduced.reduction.by_row:
        return *batch, ceil_div(columns, tiling.columns) * warps[1] * fields, rows
    return *batch, ceil_div(rows, tiling.rows) * warps[0] * fields, columns


def _slots_in(width: int, tiling: Tiling, warps: tuple[int, int]) -> int:
    assert width % tiling.columns == 0
    return width // tiling.columns * warps[1]


def merge(program: ProgramBuilder, reduced: Sequence[Reduced], parts: Sequence[View]) -> None:
    """Of reductions along one axis. Their parts have a row for each field of each slot, and a column for each line."""
    reductions, (*batch, rows, length), dtype = tuple(it.reduction for it in reduced), parts[0].shape, parts[0].dtype
    if not length:
        return
    groups = max(ceil_div(rows // reductions[0].fields, Reduce.GROUP), 1)
    if groups > 1:
        targets = [[program.matrices((*batch, groups * it.fields, length), dtype)] for it in reductions]
    else:
        lines = ([target.mT if it.reduction.by_row else target for target in it.targets] for it in reduced)
        targets = [[line.restrided((*batch, 1, length), line.strides) for line in its] for its in lines]
    _merge_groups(program, Reduce(reductions, dtype, groups == 1, result_dtype=targets[0][0].dtype), parts, targets)
    if groups > 1:
        merge(program, reduced, [states for (states,) in targets])


def _merge_groups(
    program: ProgramBuilder, kernel: Reduce, parts: Sequence[View], targets: Sequence[Sequence[View]]
) -> None:
    *batch, rows, length = parts[0].shape
    slots = rows // kernel.reductions[0].fields
    shape = (*batch, max(ceil_div(slots, kernel.group), 1), ceil_div(length, Reduce.THREADS))
    arguments = {
        "parts": numbered(map(strided, parts)),
        "targets": numbered(numbered(map(strided, its)) for its in targets),
        "slots": slots,
        "shape": divisors(shape, BATCH_AXES + 1),
    }
    work = Work(bytes_moved=sum(it.layout.span[1] for it in parts))
    program.launch("gemm.passes.reduce", kernel, math.prod(shape), arguments, "merge the parts of reductions", work)


def apply(
    program: ProgramBuilder, source: View, epilogue: Fused, dtype: DType, purpose: str, reads: bool = True
) -> None:
    """Runs the epilogue on the source's elements or, unless it `reads`, on zeros. `dtype` is that of the arithmetic."""
    made = [view if is_plain(view) else program.matrices(view.shape, view.dtype) for view in epilogue.stored]
    vectorized = all(has_vectors(view, Apply.VEC) for view in [source] * reads + made)
    kernel, tiles = Apply(source.dtype, dtype, vectorized, epilogue.as_epilogue()), Apply.TILING.count(source.shape)
    with epilogue_argument(program, epilogue, source.shape, Apply.TILING, Apply.warps, dtype) as argument:
        if tiles:
            arguments = {
                "source": strided(source) | ({} if reads else {"rows": 0}),
                "results": {"targets": numbered(map(strided, made)), "epilogue": argument},
                "schedule": Division.by_tiles(tiles, 1, tiles).argument(Apply.TILING, source.shape),
            }
            elements = source.layout.size
            work = Work(scalar_multiply_adds=elements * kernel.epilogue.cost, bytes_moved=2 * elements * dtype.itemsize)
            program.launch("gemm.passes.apply", kernel, tiles, arguments, purpose, work)
    deliver(program, made, epilogue.stored)


def apply_by_rows(
    program: ProgramBuilder, source: View, function: Fused, dtype: DType, purpose: str, reads: bool = True
) -> None:
    """As `apply`, for a function with no reduction on views of any rank. It takes as many axes as it can for rows."""
    views = merge_axes([source, *function.views], len(source.shape) - 1)
    views = views if len(views[0].shape) > 1 else [view.with_axis(0) for view in views]
    with program.over_batches(views, len(views[0].shape) - 2, BATCH_AXES) as (source, *others):
        given = iter(others)
        apply(program, source, function.map_views(lambda _: next(given)), dtype, purpose, reads)
