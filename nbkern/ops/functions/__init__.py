"""Python functions that run inside a kernel: their decorators, and the roles of their operands and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbkern.ops.functions.marked import MarkedFunction
from nbkern.ops.functions.roles import (
    EPILOGUE,
    PROLOGUE,
    SCORE_MOD,
    ColumnMax,
    ColumnSum,
    PerBatch,
    PerColumn,
    PerElement,
    PerHead,
    PerRow,
    RowMax,
    RowSum,
    Scalar,
)

__all__ = [
    "ColumnMax",
    "ColumnSum",
    "PerBatch",
    "PerColumn",
    "PerElement",
    "PerHead",
    "PerRow",
    "RowMax",
    "RowSum",
    "Scalar",
    "epilogue",
    "prologue",
    "score_mod",
]


def epilogue(function: Callable[..., Any]) -> MarkedFunction:
    """Marks a function of one unrounded sum, for `matmul(..., epilogue=function(name=operand, ...))`.

    Each further parameter is annotated `Scalar`, `PerRow`, `PerColumn` or `PerElement`, and gets that operand's value
    for the element. It may return a tuple, whose annotation can mark members `RowSum`, `RowMax`, `ColumnSum` or
    `ColumnMax`.
    """
    return MarkedFunction(function, EPILOGUE)


def prologue(function: Callable[..., Any]) -> MarkedFunction:
    """Marks a function of one element of `a`, for `matmul(..., prologue=function(name=operand, ...))`.

    Its operands are as an epilogue's, with the rows and columns of `a`. It has one result.
    """
    return MarkedFunction(function, PROLOGUE)


def score_mod(function: Callable[..., Any]) -> MarkedFunction:
    """Marks a function `(score, batch, head, i, j, ...)`, for `attention(..., score_mod=function(name=operand, ...))`.

    Each further parameter is annotated `Scalar`, `PerHead` or `PerBatch`.
    """
    return MarkedFunction(function, SCORE_MOD)
