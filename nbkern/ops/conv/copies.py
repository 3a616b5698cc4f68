"""Copies of feature maps and filters, whose last axis is the channels."""

from __future__ import annotations

import math
from typing import Any

from nbkern.kernels.repack.plan import THREADS, PaddedRows, Planes
from nbkern.ops.arrays import convert
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.extent import LINE
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisors, round_up
from nbkern.plan.dtypes import DType
from nbkern.plan.program import Work
from nbkern.plan.strided import StridedAccess, has_vectors, is_plain, strided
from nbkern.plan.tiles import BATCH_AXES, CHUNK
from nbkern.plan.traced import least
from nbkern.plan.view import View, merge_axes

_SMALL_PLANE = 64  # bytes
_MOST_PIXELS = 256  # that neighbouring threads take, before the next channels. So both sides are read in long runs


def in_lines(program: ProgramBuilder, shape: tuple[int, ...], dtype: DType) -> View:
    """Scratch whose channels start on a line of L2."""
    return program.contiguous((*shape[:-1], round_up(shape[-1], LINE // dtype.itemsize)), dtype).along(-1, 0, shape[-1])


def rearrange(program: ProgramBuilder, source: View, target: View, purpose: str) -> None:
    """As `convert`, which is slow at writing planes, and at reading very small ones such as a filter's."""
    views, vec = merge_axes([source, target], len(source.shape) - 1), CHUNK // source.dtype.itemsize
    from_planes = has_vectors(views[1], vec)
    planes, last = views if from_planes else views[::-1]
    if not (
        source.dtype == target.dtype
        and source.dtype.bits in (16, 32)
        and 1 < len(last.shape) <= BATCH_AXES + 2
        and 0 < planes.strides[-2] < planes.strides[-1]
        and (not from_planes or planes.strides[-1] < _SMALL_PLANE)
        and is_plain(planes)
        and has_vectors(last, vec)
        and last.layout.size <= MAX_COUNT
    ):
        convert(program, source, target, purpose)
        return
    plan, (*batch, pixels, channels) = Planes(source.dtype.unsigned, from_planes), last.shape
    stretches = ceil_div(pixels, _MOST_PIXELS)
    order = (*batch, stretches, ceil_div(channels, plan.CHUNKS * vec), ceil_div(pixels, stretches))
    arguments = {"planes": strided(planes), "last": strided(last)}
    _launch(program, "repack.planes", plan, order, BATCH_AXES + 2, arguments, purpose, target)


def pad_rows(program: ProgramBuilder, x: View, rows: View, before: int, pitch: int) -> None:
    """Each row of pixels after so many of zeros, with `pitch` elements for each. `rows` end on whole chunks."""
    plan, vec = PaddedRows(StridedAccess.of(x), rows.dtype, int(pitch)), CHUNK // rows.dtype.itemsize
    order = (*rows.shape[:-1], ceil_div(rows.shape[-1], vec))
    arguments: dict[str, Any] = {"source": plan.source.argument(x), "target": strided(rows.with_axis(-2))}
    arguments |= {"before": least(before, rows.shape[-1])}
    _launch(program, "repack.padded", plan, order, BATCH_AXES, arguments, f"repack images as padded {rows.dtype}", rows)


def _launch(
    program: ProgramBuilder,
    kernel: str,
    plan: Planes | PaddedRows,
    order: tuple[int, ...],
    axes: int,
    arguments: dict[str, Any],
    purpose: str,
    target: View,
) -> None:
    """With a thread for each index of `order`, whose last axis is the fastest."""
    count, work = math.prod(order), Work(bytes_moved=2 * target.dtype.bytes_of(target.layout.size))
    arguments |= {"order": divisors(order, axes), "count": count}
    program.launch(kernel, plan, ceil_div(count, THREADS), arguments, purpose, work)
