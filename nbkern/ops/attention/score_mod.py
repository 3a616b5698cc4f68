"""Checks a `score_mod`'s operands, and plans how they reach the kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbkern.ops.attention.entries import entries_argument
from nbkern.ops.attention.problem import ScoreMod
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import ARRAY, Binding
from nbkern.ops.functions.signature import Operand
from nbkern.ops.gemm.broadcast import check_numbers
from nbkern.ops.repack import copy
from nbkern.plan.dtypes import DType, float64
from nbkern.plan.fusion import OperandPlan, ScoreModPlan
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import numbered
from nbkern.plan.strided import has_vectors, is_plain, strided
from nbkern.plan.view import View

_SHORT_REACH, _LONG_REACH = 2**22, 2**30  # float32 holds sums of a few short indices; no size is beyond the long


def check_operands(
    binding: Binding, inputs: Mapping[str, Layout], batch: tuple[int, ...], heads: int, dtype: DType
) -> None:
    """`dtype` is that of the scores."""
    check_numbers((binding,), dtype)
    for operand, value in zip(binding.signature.operands, binding.values, strict=True):
        if value == ARRAY:
            _check_array(operand.title, operand.role, inputs[operand.title], batch, heads)


def _check_array(title: str, role: str, array: Layout, batch: tuple[int, ...], heads: int) -> None:
    if array.dtype.kind == "complex" or (array.dtype.kind == "float" and array.dtype.bits < 16):
        raise TypeError(f"{title} has dtype {array.dtype}; it must be bool, an integer or a float of 16 bits or more.")
    shape = array.shape
    if role == "PerHead":
        fits = shape[-1:] == (heads,) and broadcasts(shape[:-1], batch)
        wanted = f"({heads},), a value for each query head" + f", or {(*batch, heads)}" * bool(batch)
    elif role == "PerBatch":  # with fewer axes than the batch, it would be a guess which of them they are
        fits = len(shape) == len(batch) and broadcasts(shape, batch)
        wanted = f"{batch}, a value for each batch entry or sequence"
    elif role == "PerDistance":
        fits = sum(shape[-1:]) % 2 == 1 and broadcasts(shape[:-1], (*batch, heads))
        wanted = (
            f"(2n + 1,) for j - i from -n to n, or have further axes before that which broadcast to {(*batch, heads)}"
        )
    else:
        fits, wanted = False, "a number or a 0-d array"
    if shape and not fits:
        raise ValueError(f"{title} has shape {shape}; as a {role} it must be {wanted}.")


def batched_arrays(
    program: ProgramBuilder,
    binding: Binding,
    inputs: Mapping[str, View],
    batch: tuple[int, ...],
    heads: int,
    dtype: DType,
) -> dict[str, View]:
    """What `score_mod_of` takes. Each has the batch's axes, so that it is merged and cut along with q, k and v."""
    arrays = {}
    for operand, value in zip(binding.signature.operands, binding.values, strict=True):
        if value == ARRAY:
            view = _loadable(program, operand, inputs[operand.title], dtype)
            arrays[operand.title] = by_entry_and_head(operand, view, batch, heads)
    return arrays


def by_entry_and_head(operand: Operand, view: View, batch: tuple[int, ...], heads: int) -> View:
    """As (*batch, heads, distances), with one distance unless it varies with them."""
    if not _has_distances(operand, view):
        view = (view if operand.role == "PerHead" else view.with_axis(-1)).with_axis(-1)
    return view.broadcast_to((*batch, heads, view.shape[-1]))


def _has_distances(operand: Operand, view: View) -> bool:
    return operand.role == "PerDistance" and bool(view.shape)


def _loadable(program: ProgramBuilder, operand: Operand, view: View, score_dtype: DType) -> View:
    dtype = score_dtype if view.dtype == float64 else view.dtype
    is_sound = has_vectors(view, 1) if _has_distances(operand, view) else is_plain(view)
    if not view.layout.size or (is_sound and dtype == view.dtype):
        return view
    plain = program.contiguous(view.shape, dtype)
    copy(program, view, plain, f"repack {operand.title}")
    return plain


def score_mod_of(binding: Binding, arrays: Mapping[str, View], largest_size: int) -> ScoreMod:
    """`largest_size` is that of the lengths, the heads and the batch entries or sequences of the whole call."""
    operands = tuple(
        arrays[operand.title] if isinstance(value, str) else value
        for operand, value in zip(binding.signature.operands, binding.values, strict=True)
    )
    reach = _SHORT_REACH if largest_size <= _SHORT_REACH else _LONG_REACH
    plans = tuple(map(_plan_of, binding.signature.operands, operands))
    return ScoreMod(ScoreModPlan(binding.user, plans, reach), operands)


def _plan_of(operand: Operand, value: View | float | None) -> OperandPlan | None:
    if isinstance(value, View):
        return OperandPlan(value.dtype, by_column=_has_distances(operand, value))
    return None if value is None else OperandPlan.of_number(value)


def mod_argument(mod: ScoreMod, entries: View) -> dict[str, Any]:
    """The launch argument for a kernel's `ScoreMod`."""
    sources = numbered(strided(it.with_axis(-2)) if isinstance(it, View) else it for it in mod.operands)
    return {"function": {"sources": sources}, "entries": entries_argument(entries)}
