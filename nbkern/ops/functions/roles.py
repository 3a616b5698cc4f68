"""The annotations that give an operand or a result its role. To a type checker, each is a float."""

from __future__ import annotations

import typing
from dataclasses import dataclass
from typing import Annotated, Any

from nbkern.plan.fusion import Reduction


@dataclass(frozen=True)
class Role:
    name: str
    reduction: Reduction | None = None


#: Marks an operand that is a number or a 0-d array. A CUDA graph freezes a number, and reads an array at each replay.
Scalar = Annotated[float, Role("Scalar")]
#: Marks an operand with a value for each row, (..., M).
PerRow = Annotated[float, Role("PerRow")]
#: Marks an operand with a value for each column, (..., N).
PerColumn = Annotated[float, Role("PerColumn")]
#: Marks an operand or a result with a value for each element, (..., M, N). Such a result has the product's type.
PerElement = Annotated[float, Role("PerElement")]
#: Marks a `score_mod`'s operand with a value for each head. It broadcasts to (..., heads), or to (sequences, heads).
PerHead = Annotated[float, Role("PerHead")]
#: Marks a `score_mod`'s operand with a value for each batch entry or sequence. An axis of length 1 broadcasts.
PerBatch = Annotated[float, Role("PerBatch")]
#: Marks a `score_mod`'s table of relative positions, which broadcasts to (..., heads, 2n + 1), or to (sequences, heads,
#: 2n + 1). A score gets its entry `n + j - i`, or beyond its ends the nearest.
PerDistance = Annotated[float, Role("PerDistance")]
#: Marks a result that is summed along each row, to (..., M) in float32 (float64 for float64).
RowSum = Annotated[float, Role("RowSum", Reduction("sum", by_row=True))]
#: Marks a result that is reduced to each row's maximum, like `RowSum`. A NaN propagates.
RowMax = Annotated[float, Role("RowMax", Reduction("max", by_row=True))]
#: Marks a result that is summed down each column, to (..., N) in float32 (float64 for float64).
ColumnSum = Annotated[float, Role("ColumnSum", Reduction("sum", by_row=False))]
#: Marks a result that is reduced to each column's maximum, like `ColumnSum`. A NaN propagates.
ColumnMax = Annotated[float, Role("ColumnMax", Reduction("max", by_row=False))]

# For the built-in operations alone:
Broadcast = Annotated[float, Role("Broadcast")]  # as PerElement, from any shape that broadcasts


def role_of(annotation: Any) -> Role | None:
    """`Role | None` counts as the role."""
    if isinstance(annotation, Role):
        return annotation
    if typing.get_origin(annotation) is tuple:
        return None
    return next(filter(None, map(role_of, typing.get_args(annotation))), None)


@dataclass(frozen=True)
class Use:
    """What a decorator marks a function for."""

    keyword: str
    given: tuple[str, ...]  # the first parameters, which the kernel fills
    roles: tuple[str, ...]  # of the others; with none, they need no annotation
    has_one_result: bool = True
    is_built_in: bool = False  # its operands are an operation's own arguments, and errors name them so


_MATRIX_ROLES = ("Scalar", "PerRow", "PerColumn", "PerElement")
EPILOGUE = Use("epilogue", ("sum",), _MATRIX_ROLES, has_one_result=False)
PROLOGUE = Use("prologue", ("element",), _MATRIX_ROLES)
ELEMENTWISE = Use("elementwise", (), (), has_one_result=False)
SCORE_MOD = Use("score_mod", ("score", "batch", "head", "i", "j"), ("Scalar", "PerHead", "PerBatch", "PerDistance"))
