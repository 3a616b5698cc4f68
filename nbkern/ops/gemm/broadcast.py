"""Gives a function's operands and results the shape of the matrices that it runs over."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbkern.launch.entry import is_number
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.repack import made_plain
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.view import View

_AXES = {"Scalar": (False, False), "PerRow": (True, False), "PerColumn": (False, True)}  # any other role has both


@dataclass(frozen=True)
class BroadcastShapes:
    """A batch of matrices, as the user sees it: a vector operand leaves out the axis of the rows, or of the columns."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    def shape(self, by_row: bool = True, by_column: bool = True) -> tuple[int, ...]:
        return (*self.batch, *self.rows * by_row, *self.columns * by_column)

    def spread(self, view: View, by_row: bool = True, by_column: bool = True) -> View:
        """As (*batch, rows, columns), from something that broadcasts to `shape(by_row, by_column)`."""
        view = view.broadcast_to(self.shape(by_row, by_column))
        view = view if by_column and self.columns else view.with_axis(-1)
        view = view if by_row and self.rows else view.with_axis(-2)
        return view.broadcast_to((*self.batch, *(self.rows or (1,)), *(self.columns or (1,))))

    def layout_of(self, result: Reduction | None, stored: DType, reduced: DType) -> Layout:
        return Layout.contiguous(self.shape(*axes_of(result)), reduced if result else stored)

    def attach(self, program: ProgramBuilder, binding: Binding, own: Mapping[str, View | float] = {}) -> Fused:
        """`own` are further operands, which the operation has made."""
        operands: list[View | float | None] = []
        for operand, value in zip(binding.signature.operands, binding.values, strict=True):
            if isinstance(value, str):
                operands.append(self.operand(program, program.named[operand.title], operand.title, operand.role))
            else:
                may_be_number = value is None or operand.role in ("Scalar", "Broadcast")
                if not may_be_number and not (is_number(operand.default) and value == operand.default):
                    self._check(operand.title, operand.role, (), None)
                operands.append(own.get(operand.name, value))
        return Fused(binding.user, tuple(operands))

    def operand(self, program: ProgramBuilder, view: View, title: str, role: str) -> View:
        """Checked against its role, made readable and spread."""
        self._check(title, role, view.shape, view.dtype)
        return self.spread(made_plain(program, view, title), *axes_of_role(role))

    def _check(self, title: str, role: str, shape: Sequence[int], dtype: DType | None) -> None:
        if dtype and (dtype.kind == "complex" or dtype.is_fp8):
            raise TypeError(f"{title} has dtype {dtype}; it must be a bool, an integer, or a float of 16 bits or more.")
        if role == "Scalar":
            if shape:
                raise ValueError(f"{title} has shape {shape}; it must be a number or a 0-d array.")
            return
        wanted = self.shape(*axes_of_role(role))
        own = () if role == "Broadcast" else wanted[len(self.batch) :]
        if len(shape) < len(own) or not broadcasts(tuple(shape), wanted):
            each = {"PerRow": "row", "PerColumn": "column"}.get(role, "element")
            choices = f"{own}, or " if own and self.batch else ""
            raise ValueError(
                f"{title} has shape {shape}; it has a value for each {each}, so it must be {choices}{wanted}, "
                "where any length may be 1."
            )


def check_numbers(bindings: Iterable[Binding | None], dtype: DType) -> None:
    """`dtype` is that of the functions' arithmetic."""
    for binding in filter(None, bindings):
        for operand, value in zip(binding.signature.operands, binding.values, strict=True):
            if isinstance(value, float) and float(np.finfo(dtype.numpy).max) < abs(value) < math.inf:
                raise ValueError(f"{operand.title} is {value!r}; it must be in the range of {dtype}, or infinite.")


def axes_of_role(role: str) -> tuple[bool, bool]:
    """As `axes_of`, for an operand."""
    return _AXES.get(role, (True, True))


def axes_of(result: Reduction | None) -> tuple[bool, bool]:
    """Whether it has a value for each row, and for each column."""
    return (result.by_row, not result.by_row) if result else (True, True)
