"""Lays groups of rows out in whole steps, padded with zeros. TMA could not stop at a group's end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbkern.kernels.grouped.plan import Pad, Spread
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.rowwise.arrays import all_have_vectors, vector_widths
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import DType, float32, int32
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Work
from nbkern.plan.traced import least
from nbkern.plan.view import View

_NO_INDICES = View(NOWHERE, Layout.contiguous((0,), int32))
_NO_SHARES = View(NOWHERE, Layout.contiguous((0, 0), float32))
_ROWS_OF_A_BLOCK = 1024  # that it lists, in a group of the mean size


def padded_rows(rows: int, groups: int) -> int:
    """Enough for any sizes."""
    return (rows + (Pad.STEP - 1) * groups) // Pad.STEP * Pad.STEP


class Padding(NamedTuple):
    """Parts of one array of int32."""

    sizes: View  # with the padding
    starts: View  # and the end of the last group
    sources: View  # for each padded row, what `gather` names, or -1
    targets: View  # likewise, of `scatter`

    @staticmethod
    def length(rows: int, groups: int) -> int:
        return 2 * (groups + padded_rows(rows, groups)) + 1

    @classmethod
    def within(cls, array: View, rows: int, groups: int) -> Padding:
        count, lists = padded_rows(rows, groups), 2 * groups + 1
        spans = (0, groups), (groups, groups + 1), (lists, count), (lists + count, count)
        return cls(*(array.along(0, *span) for span in spans))


def check_padded_rows(rows: int, groups: int) -> None:
    if (count := padded_rows(rows, groups)) > MAX_LENGTH // 2:
        raise ValueError(f"Gradients pad the groups to {count:,} rows, and {MAX_LENGTH // 2:,} is the most.")


def pad(
    program: ProgramBuilder, into: View, sizes: View, indices: Sequence[View | None], rows: int, ends: Sequence[int]
) -> Padding:
    """`indices` are a gather and a scatter. A row is left out if either is not below its end."""
    (groups,), (gather, scatter) = sizes.shape, (it or _NO_INDICES for it in indices)
    padding = Padding.within(into, rows, groups)
    parts = least(ceil_div(rows, groups * _ROWS_OF_A_BLOCK), program.card.sms)
    arrays = {"given": sizes, "gather": gather, "scatter": scatter, **padding._asdict()}
    arguments = {**arrays, "rows": rows, "gathered": ends[0], "scattered": ends[1], "parts": parts}
    plan, effort = Pad(sizes.dtype, gather.dtype, scatter.dtype), Work(bytes_moved=2 * into.layout.span[1])
    program.launch("grouped.pad", plan, (groups + 1) * parts, arguments, "list the groups' rows in whole steps", effort)
    return padding


def spread(
    program: ProgramBuilder, source: View, indices: View, dtype: DType, name: str, shares: Sequence[View] = ()
) -> View:
    """The rows of a plain matrix that these name. `shares` are those of each token, and the pick of each row."""
    made, (factors, picks) = program.matrices((*indices.shape, source.shape[1]), dtype), shares or (None, _NO_INDICES)
    plan = Spread(source.dtype, factors.dtype if factors else None, dtype, widest_vector(source, made))
    arrays = {"source": source, "indices": indices, "picks": picks, "shares": factors or _NO_SHARES, "out": made}
    blocks, effort = ceil_div(made.shape[0], plan.WARPS), Work(bytes_moved=2 * made.layout.span[1])
    program.launch("grouped.spread", plan, blocks, arrays, f"lay {name} out by groups", effort)
    return made


def widest_vector(*views: View) -> int:
    widest = max((it.dtype for it in views), key=lambda dtype: dtype.itemsize)
    return next((it for it in vector_widths(widest) if all_have_vectors(views, it)), 1)
