"""The types of a matrix product: what its operands are brought to, and what its result is."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkern.plan.dtypes import BY_NAME, DType, bfloat16, float16, float32, sum_dtype
from nbkern.plan.layout import Layout
from nbkern.runtime.dtypes import as_dtype

_KINDS = ("bool", "uint", "int", "float", "complex")  # NumPy's "same_kind" casts never go back in this list


@dataclass(frozen=True)
class PartOf:
    """Stands for `dtype=` in one panel of K: the operands get the whole product's type, whatever the sums' is."""

    operands: DType


def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion. bfloat16 ranks as float16 does, and the two together give float32."""
    if {a, b} == {float16, bfloat16}:
        return float32
    common = BY_NAME[np.promote_types(*((float16 if x == bfloat16 else x).numpy for x in (a, b))).name]
    return bfloat16 if common == float16 and bfloat16 in (a, b) else common


def require_floats(matrices: Mapping[str, Layout], common: DType) -> None:
    """Integers may be among the operands, but the product must be real and floating."""
    if common.kind != "float":
        listed = ", ".join(f"{name} is {layout.dtype}" for name, layout in matrices.items())
        raise TypeError(f"{listed}, so the product is {common}; a fused one must be a real float.")


def requested_dtype(out: Layout | None, dtype: Any) -> DType | None:
    """Of the result, if the user names one."""
    wanted = None if dtype is None else as_dtype(dtype, "dtype")
    if out is not None and wanted not in (None, out.dtype):
        raise TypeError(f"dtype is {wanted} but out is {out.dtype}; give only one of them, or the same type.")
    return out.dtype if out is not None else wanted


def product_types(matrices: Mapping[str, Layout], out: Layout | None, dtype: Any) -> tuple[DType, DType]:
    """The operands' common type and the result's."""
    if isinstance(dtype, PartOf) and out is not None:
        return dtype.operands, out.dtype
    given, name_of_result = {name: layout.dtype for name, layout in matrices.items()}, "dtype" if out is None else "out"
    requested = requested_dtype(out, dtype)
    for name, found in (*given.items(), (name_of_result, requested)):
        if found and found.is_fp8:
            raise TypeError(f"{name} is {found}; matmul takes no FP8, which needs scales: that is for scaled_matmul.")
    operands = functools.reduce(promote, given.values())
    result = requested or operands
    if _KINDS.index(result.kind) < _KINDS.index(operands.kind):
        types = " and ".join(map(str, given.values()))
        raise TypeError(f"{name_of_result} is {result}, which cannot hold a product of {types}; use {operands}.")
    if result.is_integer:
        return (result if result.bits > operands.bits or operands.kind == "bool" else operands), result
    if operands.kind == result.kind == "float" and result.bits <= 32:  # the sums are float32 or wider anyway
        return operands, result
    return promote(operands, result), result


def dtype_of_parts(operands: DType, result: DType) -> DType:
    """In which the parts of a sum that was cut are added. Integers wrap alike wherever their sum is narrowed."""
    return {"float": sum_dtype(operands), "complex": operands}.get(operands.kind, result)
