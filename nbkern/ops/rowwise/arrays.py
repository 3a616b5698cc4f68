"""Checks a row operation's arrays, and brings them into a form that its kernels reach."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import contiguous_copy, deliver, made_plain
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import DType, bfloat16, float16, float32, float64
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.plan.strided import has_vectors, is_plain
from nbkern.plan.tiles import CHUNK
from nbkern.plan.view import View, merge_axes

FLOATS = float16, bfloat16, float32, float64


def check_dtype(name: str, layout: Layout, allowed: Sequence[DType]) -> None:
    if layout.dtype not in allowed:
        *others, last = map(str, allowed)
        raise TypeError(f"{name} has dtype {layout.dtype}; it must be {', '.join(others)} or {last}.")


def check_rows(name: str, layout: Layout, least_axes: int, form: str) -> None:
    check_dtype(name, layout, FLOATS)
    if len(layout.shape) < least_axes:
        raise ValueError(f"{name} has shape {layout.shape}; it must be {form}.")
    if any(length > MAX_LENGTH for length in layout.shape):
        raise ValueError(f"{name} has shape {layout.shape}; an axis can have {MAX_LENGTH:,} elements at most.")


def check_count(name: str, layout: Layout, count: int, what: str) -> None:
    if count > MAX_LENGTH:
        raise ValueError(f"{name} has shape {layout.shape}, which makes {count:,} {what}; {MAX_LENGTH:,} is the most.")


def plain_inputs(program: ProgramBuilder) -> dict[str, View]:
    """By name. Those that are misaligned or byte-swapped are copied."""
    return {name: made_plain(program, view, name) for name, view in program.named.items()}


@contextmanager
def as_rows(
    program: ProgramBuilder,
    request: Request,
    inputs: dict[str, View],
    axes: int,
    most_axes: int,
    in_place: Collection[str] = (),
    results: int | None = None,
) -> Iterator[tuple[dict[str, View], list[View]]]:
    """Gives the inputs and the results with their first `axes` axes, which they share, merged into 1 to `most_axes`.

    The rows keep their order. What is launched inside may write scratch, which is then copied to `out`. Of the inputs
    `in_place`, only the thread that writes an element of the result may read that element. With `results`, only
    the first so many have the rows.
    """
    made = program.results[:results]
    is_tangled = len(merge_axes([*inputs.values(), *made], axes)[-1].shape) - len(made[-1].shape) + axes > most_axes
    if is_tangled:
        program.reasons.append(
            f"The strides leave more than {most_axes} outer axes, so the arrays are made contiguous."
        )
        inputs = {name: contiguous_copy(program, view, f"repack {name}") for name, view in inputs.items()}
    if request.out and (is_tangled or request.out_spoils_input(in_place) or not is_plain(made[0])):
        made[0] = program.contiguous(made[0].shape, made[0].dtype)
    merged = merge_axes([*inputs.values(), *made], axes)
    if len(merged[-1].shape) == len(made[-1].shape) - axes:
        merged = [view.with_axis(0) for view in merged]
    yield dict(zip(inputs, merged, strict=False)), merged[len(inputs) :]
    deliver(program, made, program.results[:results])


def vector_widths(dtype: DType) -> list[int]:
    """Those to try, from 16 bytes down to two elements."""
    return [vec for vec in (8, 4, 2) if vec * dtype.itemsize <= CHUNK]


def all_have_vectors(views: Sequence[View], vec: int) -> bool:
    return vec == 1 or all(has_vectors(view, vec) for view in views)
