"""The plans of the functions that run inside a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from nbkern.plan.dtypes import DType, bool_, int64

_FIELDS_AND_RESULTS = dict.fromkeys(("sum", "max", "largest", "smallest"), (1, 1)) | {
    "softmax": (2, 2),
    "moments": (4, 3),
}


@dataclass(frozen=True)
class UserFunction:
    function: Callable[..., Any]
    version: str  # changes with its code, and with any value that it reads
    cost: int  # a guess at its instructions
    results: int = 1
    first: UserFunction | None = None  # takes the sum and the first operands, and gives this one its sum


@dataclass(frozen=True)
class OperandPlan:
    """A number if it has no dtype. Else an array, which is read only along the axes on which it varies."""

    dtype: DType | None = None
    by_row: bool = False
    by_column: bool = False
    vec: int = 1  # neighbours in a row that one access loads
    is_staged: bool = False  # TMA brings each tile of it into shared memory
    is_streamed: bool = False  # warps bring it a piece at a time, through the result's staging buffers
    is_indexed: bool = False  # its rows are gathered by indices
    number_type: DType | None = None  # of a number that is not a float

    @classmethod
    def of_number(cls, number: float) -> OperandPlan:
        return cls(number_type=bool_ if isinstance(number, bool) else int64 if isinstance(number, int) else None)


@dataclass(frozen=True)
class Reduction:
    """Gives a value for each row or each column.

    "softmax" gives two, the maximum and the reciprocal of the sum of exp(x - maximum). "moments" gives the mean, the
    variance, and what rounding took off the mean. "largest" and "smallest" are top-k's: NaN is the largest, and
    the tiles must be whole along the line.
    """

    kind: Literal["sum", "max", "largest", "smallest", "softmax", "moments"]
    by_row: bool
    rounding: DType | None = None  # it sees the values as this type holds them

    @property
    def fields(self) -> int:
        """Of its state for a part of the elements."""
        return _FIELDS_AND_RESULTS[self.kind][0]

    @property
    def results(self) -> int:
        return _FIELDS_AND_RESULTS[self.kind][1]

    @property
    def cost(self) -> int:
        """For each element. A thread has few of a column, so lanes merge often, and softmax rescales at each merge."""
        return 1 + 2 * self.results + 8 * (self.kind == "softmax" and not self.by_row)

    @property
    def T(self) -> Reduction:
        return replace(self, by_row=not self.by_row)


@dataclass(frozen=True)
class WholeSoftmax:
    """Turns an epilogue's scores into each row's softmax. A block or a cluster holds whole rows."""


@dataclass(frozen=True)
class Distances:
    """Turns an epilogue's scores into uint16: how far each lies below its row's *top*, the largest in its tile."""

    steps: int  # to a difference of 1

    FARTHEST = 2**16 - 1


@dataclass(frozen=True)
class FunctionPlan:
    user: UserFunction
    operands: tuple[OperandPlan | None, ...]  # None is passed as it is

    @property
    def cost(self) -> int:
        """For each element."""
        return self.user.cost + sum(1 + operand.by_row for operand in self.operands if operand and operand.by_column)


@dataclass(frozen=True)
class ScoreModPlan(FunctionPlan):
    reach: int  # no index is further from 0. Arithmetic on short ones needs neither int64 nor float64


@dataclass(frozen=True)
class ProloguePlan(FunctionPlan):
    source_dtype: DType  # of `a` in memory


@dataclass(frozen=True)
class EpiloguePlan(FunctionPlan):
    outputs: tuple[DType | Reduction, ...]  # one for each result, or any number for a single result
    sums: int = 1  # that it takes at once; two lie in the first half of each warp's columns, and in the second
    normalizes: WholeSoftmax | Distances | None = None  # its one output, row by row

    @property
    def stored_dtypes(self) -> tuple[DType, ...]:
        return tuple(output for output in self.outputs if isinstance(output, DType))

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return tuple(output for output in self.outputs if isinstance(output, Reduction))

    @property
    def arrays(self) -> list[OperandPlan]:
        """Less a streamed one."""
        return [it for it in self.operands if it and it.dtype and not it.is_streamed]

    @property
    def is_light(self) -> bool:
        """It makes one result from one sum, a few vectors and perhaps a streamed operand."""
        is_map = len(self.outputs) == len(self.stored_dtypes) == self.sums == 1 and not self.normalizes
        return is_map and len(self.arrays) <= 2 and not any(it.by_row and it.by_column for it in self.arrays)

    @property
    def forks(self) -> bool:
        """It stores several results of one type, and does nothing else. Their pieces can then leave together."""
        is_map = self.outputs == self.stored_dtypes and not self.normalizes
        return is_map and len(self.outputs) > 1 and len(set(self.outputs)) == 1

    @property
    def streamed(self) -> int | None:
        """That operand's place."""
        return next((place for place, it in enumerate(self.operands) if it and it.is_streamed), None)

    @property
    def staged(self) -> dict[str, DType]:
        """By the name of their tile in a stage."""
        operands = enumerate(self.operands)
        return {staged_name(place): it.dtype for place, it in operands if it and it.dtype and it.is_staged}

    @property
    def cost(self) -> int:
        return super().cost + 5 * bool(self.normalizes) + sum(reduction.cost for reduction in self.reductions)

    def unstaged(self) -> EpiloguePlan:
        return replace(
            self, operands=tuple(it and replace(it, is_staged=False, is_streamed=False) for it in self.operands)
        )

    def one_by_one(self) -> EpiloguePlan:
        """For tiles that may start at any column."""
        return replace(self, operands=tuple(it and replace(it, vec=1) for it in self.unstaged().operands))


def staged_name(place: int) -> str:
    return f"operand_{place}"
