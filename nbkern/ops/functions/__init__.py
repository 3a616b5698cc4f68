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
    PerDistance,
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
    "PerDistance",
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
    """Marks a scalar function that runs on each unrounded sum of a product. See `docs/fusion.md`.

    Call the marked function with its operands, by keyword, and pass what that gives as `epilogue=`. One with no
    operands can be passed as it is.

    - An operand with a default may be left out, and a default of None arrives as None.
    - Operands may be on the host or the device, in any layout. Their batch axes, and axes of length 1, broadcast to the
      result's. If `a` or `b` is a vector, they lose M or N as the result does.
    - Floats arrive as float32, or float64 in a float64 product, and integers and bools as they are. A Python float must
      be in float32's range or infinite, and a Python integer within int64.
    - New values compile nothing, but an integer in place of a float does.

    Args:
        function: Its first parameter is the sum. Each further one is annotated `Scalar`, `PerRow`, `PerColumn` or
            `PerElement`. It may return a tuple, whose annotation can mark members as `RowSum`, `RowMax`, `ColumnSum` or
            `ColumnMax`. `out=` then takes the first member.
    """
    return MarkedFunction(function, EPILOGUE)


def prologue(function: Callable[..., Any]) -> MarkedFunction:
    """Marks a scalar function that runs on each element of `a` before a product. Pass it as `prologue=`.

    Args:
        function: Its first parameter is the element. Further ones are as for `nbkern.epilogue`, with the rows and
            columns of `a`, so `PerColumn` is (..., K). It has one result, which is rounded to the product's type.
            Padding beyond K stays zero.
    """
    return MarkedFunction(function, PROLOGUE)


def score_mod(function: Callable[..., Any]) -> MarkedFunction:
    """Marks a scalar function that changes each of attention's scores. Pass it as `score_mod=`.

    Its operands are bound as for `nbkern.epilogue`. An array among them holds bools, integers or floats of 16 bits or
    more, and a number or a 0-d array serves for any role. Floats take the score's type. A float64 operand of a narrower
    call, a misaligned or byte-swapped one, or a table whose entries are not adjacent, costs a small launch.

    It is also called for excluded scores and for a tile's padding, with `i` and `j` beyond the lengths. What it returns
    there is ignored, even NaN, but it must not raise.

    Args:
        function: Takes `(score, batch, head, i, j)`, and then operands that are annotated `Scalar`, `PerHead`,
            `PerBatch` or `PerDistance`. `score` is float32 (float64 for float64), after the scale and the soft cap.
            `batch` is the row-major index in the broadcast batch axes, or a packed sequence's number. `head` is the
            query head. `i` and `j` are the places of the query and the key in their sequence, with S - L added to `i`
            under `causal_align="bottom_right"`.
    """
    return MarkedFunction(function, SCORE_MOD)
