"""Arithmetic and `map`, for values that are spread over the registers of some warps."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from nbkern.compiler import Scalar, Value, convert, device_function
from nbkern.plan.dtypes import DType, float32


def _operator(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def apply(first: Any, second: Any) -> Any:
        for operand in (first, second):
            if not isinstance(operand, Elementwise | Value | int | float):
                advice = ": call its wait() first" if hasattr(operand, "wait") else ""
                raise TypeError(
                    f"arithmetic takes fragments, row values and numbers, not {type(operand).__name__}{advice}"
                )
        return _combined(function, (first, second))

    return apply, lambda self, other: apply(other, self)


class Elementwise:
    layout: Any
    dtype: DType
    registers: tuple[Scalar, ...]

    __add__, __radd__ = _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv)

    def __neg__(self) -> Self:
        return _combined(operator.neg, (self,))

    advice_if_number = "Use map to reach its elements: x.map(math.exp), x.map(min, y), or with a function of your own."

    def _refuse(self, *operands: Any) -> NoReturn:
        """Python's own `==` and truth would be constants, whatever the elements."""
        raise TypeError(f"fragments and row values cannot be compared, tested or indexed. {self.advice_if_number}")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __getitem__ = _refuse

    def map(self, function: Callable[..., Scalar], *operands: Any) -> Any:
        """Applies `function(element, *operands)` to each element.

        Args:
            function: One of `math`'s functions, `min`, `max`, or your own. Yours may branch and read an `Input`, and
                gets the kernel's variables only as operands.
            *operands: A fragment or row values give their matching element. Anything else is passed as it is.

        Returns:
            The results in the same dtype, except that a float turns int32 into float32. So an index travels as a float,
            which in float32 is exact up to 2²⁴.
        """
        if not callable(function):
            raise TypeError("map takes a function of your own, or one of `math`'s, min or max")
        if isinstance(function, types.BuiltinFunctionType):
            function = _as_python(function, len(operands))
        return _combined(device_function(function), (self, *operands))

    def _spread(self, operand: Elementwise) -> Sequence[Scalar]:
        """The operand's value for each of this one's registers."""
        if (type(operand), operand.layout) != (type(self), self.layout):
            raise TypeError("these come from MMAs of different shapes, so the same threads do not hold them")
        return operand.registers

    def _require_wide(self) -> None:
        if self.dtype.bits < 32:
            raise TypeError(f"a {self.dtype} fragment can only be multiplied or stored: compute first, and round last")


def _combined(function: Callable[..., Scalar], operands: tuple[Any, ...]) -> Any:
    spread = [it for it in operands if isinstance(it, Elementwise)]
    for operand in spread:
        operand._require_wide()
    widest: Any = max(spread, key=lambda it: len(it.registers))
    columns = [widest._spread(it) if isinstance(it, Elementwise) else [it] * len(widest.registers) for it in operands]
    results = [function(*arguments) for arguments in zip(*columns, strict=True)]
    if not isinstance(results[0], Value | int | float):
        raise TypeError(f"the function must return one number, not {results[0]!r}")
    is_float = results[0].dtype.kind == "float" if isinstance(results[0], Value) else isinstance(results[0], float)
    dtype = float32 if is_float and widest.dtype.is_integer else widest.dtype
    return replace(widest, dtype=dtype, registers=tuple(convert(result, dtype) for result in results))


@functools.cache
def _as_python(builtin: Callable[..., Scalar], operands: int) -> Callable[..., Scalar]:
    if operands > 1:
        raise TypeError(f"map gives {builtin.__name__} one or two arguments: for more, write a function")
    return (lambda x, y: builtin(x, y)) if operands else (lambda x: builtin(x))
