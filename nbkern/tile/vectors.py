"""Adjacent elements that one thread loads, computes on and stores together."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from nbkern.compiler import Scalar, Value, convert
from nbkern.plan.dtypes import DType


def _operator(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Vector], Callable[..., Vector]]:
    def apply(vector: Vector, other: Any, is_reflected: bool = False) -> Vector:
        if not isinstance(other, Vector | Value | int | float):
            raise TypeError(f"a vector's arithmetic takes vectors and numbers, not {type(other).__name__}")
        others = other.values if isinstance(other, Vector) else (other,) * len(vector.values)
        if len(others) != len(vector.values):
            raise TypeError(f"vectors of {len(vector.values)} and {len(others)} elements cannot be combined")
        return Vector(tuple(map(function, *((others, vector.values) if is_reflected else (vector.values, others)))))

    return apply, lambda vector, other: apply(vector, other, is_reflected=True)


@dataclass(frozen=True, eq=False)
class Vector:
    """A tuple of numbers in one thread's registers, such as `x.vectors[i, j]` of an `Input`.

    It has `+`, `-`, `*` and `/` with vectors and numbers. Its elements are the tuple `vector.values`.
    """

    values: tuple[Scalar, ...]

    __add__, __radd__ = _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv)

    def _refuse(self, *operands: Any) -> NoReturn:
        """Python's own `==` and truth would be constants, whatever the elements."""
        raise TypeError("a vector cannot be compared, tested or indexed: its elements are the tuple `vector.values`")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __getitem__ = _refuse

    def __neg__(self) -> Vector:
        return Vector(tuple(-value for value in self.values))

    def to(self, dtype: DType) -> Vector:
        """The vector with each element converted to `dtype`."""
        return Vector(tuple(convert(value, dtype) for value in self.values))

    def sum(self) -> Scalar:
        """The sum of its elements."""
        return sum(self.values[1:], self.values[0])
