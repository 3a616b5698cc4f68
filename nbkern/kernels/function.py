"""A user's function of an element, with the operands that it reads beside it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.indexed import IndexedArray
from nbkern.kernels.subtile import Subtile
from nbkern.plan.fusion import FunctionPlan, OperandPlan, UserFunction
from nbkern.tile import convert, lane_index
from nbkern.tile.experimental import (
    DType,
    Offset,
    Parameter,
    Place,
    Scalar,
    StridedAccess,
    StridedArray,
    Value,
    plain_function,
)


def as_argument(value: Value, dtype: DType) -> Value:
    """What a user's function gets of an operand's element. `dtype` is that of its arithmetic."""
    return convert(value, dtype) if value.dtype.kind == "float" else value


def call(user: UserFunction, arguments: list[Any], dtype: DType) -> tuple[Value, ...]:
    return tuple(convert(result, dtype) for result in results_of(user, arguments, dtype))


def results_of(user: UserFunction, arguments: list[Any], dtype: DType) -> tuple[Scalar, ...]:
    """Each of the type that the function gave it."""
    if user.first:
        count = user.first.function.__code__.co_argcount
        arguments = [*call(user.first, arguments[:count], dtype), *arguments[count:]]
    code = user.function.__code__
    keywords = dict(zip(code.co_varnames[code.co_argcount :], arguments[code.co_argcount :], strict=False))
    function = plain_function(user.function, dtype, user.results)
    returned = function(*arguments[: code.co_argcount], **keywords)
    return returned if isinstance(returned, tuple) else (returned,)


@dataclass(frozen=True)
class ElementFunction:
    """A kernel parameter."""

    plan: FunctionPlan
    dtype: DType  # of its arithmetic
    sources: tuple[Any, ...]  # for each operand: a number, an array, or None if it is absent or staged

    @classmethod
    def describe(cls, plan: FunctionPlan, dtype: DType) -> ElementFunction:
        def source(operand: OperandPlan | None) -> Any:
            if operand is None or operand.is_staged:
                return None
            if operand.dtype is None:
                return Parameter(operand.number_type or dtype)
            return (IndexedArray if operand.is_indexed else StridedArray).describe(StridedAccess(operand.dtype))

        return cls(plan, dtype, tuple(map(source, plan.operands)))

    def read_rows(self, batch: tuple[Scalar, ...], rows: list[Scalar]) -> tuple[tuple[Value, ...] | None, ...]:
        """Of each array that does not vary along a row, its values for these rows."""
        return tuple(
            tuple(source[batch].load(row, 0) for row in rows)
            if operand and operand.dtype and not operand.by_column
            else None
            for operand, source in zip(self.plan.operands, self.sources, strict=True)
        )

    def prefetch(self, place: Place, rows: int, columns: int) -> None:
        """A warp brings a tile's part of the operands that are vectors into L1."""
        for operand, source in zip(self.plan.operands, self.sources, strict=True):
            if operand and operand.by_row != operand.by_column and not operand.is_indexed:
                vector = source[place.batch].moved(place.row, place.column)
                vector, length = (vector.T, rows) if operand.by_row else (vector, columns)
                vector.prefetch(0, lane_index() * length // 32, level="L1")


class Evaluation:
    """Applies a function to subtiles of one tile that share their origin. It loads no operand's element twice."""

    def __init__(
        self, function: ElementFunction, place: Place, origin: tuple[Scalar, Scalar], known: Container[int] = ()
    ) -> None:
        """`known` are the places of operands whose values `results` will be given."""
        self._function = function
        corner = place.row + origin[0], place.column + origin[1]
        self._readers = {
            index: _Reader(operand, source, place.batch, corner)
            for index, (operand, source) in enumerate(zip(function.plan.operands, function.sources, strict=True))
            if operand and isinstance(source, StridedArray | IndexedArray) and index not in known
        }

    def results(self, subtiles: list[Subtile], known: Mapping[int, Sequence[Scalar]]) -> list[Subtile]:
        """The function takes an element of each of `subtiles`, which cover the same places, and then its operands."""
        function, first = self._function, subtiles[0]
        rows = []
        for at, offset in enumerate(first.offsets):
            found = {index: reader.read(offset) for index, reader in self._readers.items()}
            found |= {index: values[at] for index, values in known.items()}
            operands = [
                as_argument(found[index], function.dtype) if index in found else source
                for index, source in enumerate(function.sources)
            ]
            given = [convert(subtile.values[at], function.dtype) for subtile in subtiles]
            rows.append(call(function.plan.user, [*given, *operands], function.dtype))
        return [Subtile(*first.origin(), first.starts, values) for values in zip(*rows, strict=True)]


class _Reader:
    def __init__(
        self,
        plan: OperandPlan,
        array: StridedArray | IndexedArray,
        batch: tuple[Scalar, ...],
        corner: tuple[Scalar, Scalar],
    ) -> None:
        matrix = array[batch].with_adjacent_columns() if plan.vec > 1 else array[batch]
        self._plan = plan
        self._matrix = matrix.moved(corner[0] if plan.by_row else 0, corner[1] if plan.by_column else 0)
        self._vectors: dict[Offset, tuple[Value, ...]] = {}

    def read(self, offset: Offset) -> Value:
        plan = self._plan
        start = offset[0] * plan.by_row, offset[1] // plan.vec * plan.vec * plan.by_column
        if start not in self._vectors:
            self._vectors[start] = self._matrix.load_run(*start, plan.vec)
        return self._vectors[start][offset[1] % plan.vec]
