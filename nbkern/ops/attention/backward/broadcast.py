"""The gradient of an input that is broadcast: that of each of its uses, unrounded, and then their sum."""

from __future__ import annotations

from dataclasses import replace

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.dots import add_parts
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.traced import least
from nbkern.plan.view import View


def for_each_entry(program: ProgramBuilder, gradient: View, batch: tuple[int, ...], own_axes: int = 3) -> View:
    """The gradient itself, or scratch with the whole batch's axes in which those to sum over lie outermost."""
    shape = (1,) * (len(batch) + own_axes - len(gradient.shape)) + gradient.shape
    summed = [axis for axis, length in enumerate(batch) if shape[axis] != length]
    if not summed:
        return gradient
    parts = program.contiguous((*(batch[axis] for axis in summed), *shape), sum_dtype(gradient.dtype))
    strides = list(parts.strides[len(summed) :])
    for axis, stride in zip(summed, parts.strides, strict=False):
        strides[axis] = stride
    return parts.restrided((*batch, *shape[len(batch) :]), strides)


def add_entries(program: ProgramBuilder, by_entry: View, gradient: View, name: str) -> None:
    size = gradient.layout.size
    count = by_entry.layout.size // size
    program.reasons.append(f"Each element of {name} has {count} parts, which are added in order.")
    for piece in range(ceil_div(size, MAX_LENGTH)):  # the kernel counts its elements in 32 bits
        first = piece * MAX_LENGTH
        parts, total = (_elements(view, first, least(size - first, MAX_LENGTH)) for view in (by_entry, gradient))
        parts = parts.restrided((count, *parts.shape), (size * parts.dtype.itemsize, *parts.strides))
        add_parts(program, parts, total, f"sum {name} where its input is broadcast")


def _elements(view: View, first: int, count: int) -> View:
    """Consecutive ones, in the order of memory."""
    pointer = replace(view.pointer, offset=view.pointer.offset + first * view.dtype.itemsize)
    return View(pointer, Layout.contiguous((count,), view.dtype))
