"""A DeviceArray's operators and reductions. They only name an operation, in `nbkern.ops.arrays`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nbkern.runtime.late_imports import importing

Method = Callable[..., Any]


@functools.cache
def operations() -> Any:
    with importing:
        from nbkern.ops import arrays  # which are built on the runtime, so they cannot be imported with it

    return arrays


def refuse(what: str, instead: str | None = None) -> NoReturn:
    advice = f" To stay on the device, write it as in `{instead}`." if instead else ""
    raise TypeError(
        f"{what} is not there for a DeviceArray; download it with nbkern.to_host(array), or share it by DLPack, as "
        f"with cupy.from_dlpack(array).{advice}"
    )


def _unary(ufunc: Any) -> Method:
    return lambda self: operations().apply(ufunc, (self,))


def _binary(ufunc: Any) -> Method:
    return lambda self, other: operations().apply(ufunc, (self, other))


def _reflected(ufunc: Any) -> Method:
    return lambda self, other: operations().apply(ufunc, (other, self))


def _operators(ufunc: Any) -> tuple[Method, Method, Method]:
    return _binary(ufunc), _reflected(ufunc), lambda self, other: operations().apply(ufunc, (self, other), self)


def _reduction(name: str) -> Method:
    def method(self: Any, axis: Any = None, *, out: Any = None, keepdims: bool = False, stream: Any = None) -> Any:
        return operations().reduce(name, self, axis, out, keepdims, stream)

    method.__name__, method.__qualname__ = name, f"DeviceArray.{name}"
    method.__doc__ = f"As `numpy.{name}`, on the device and with the same bits each time. `out` has the result's dtype."
    return method


class Arithmetic:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__, __rpow__ = _binary(np.divmod), _reflected(np.divmod), _reflected(np.power)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __lt__, __le__, __eq__ = _binary(np.less), _binary(np.less_equal), _binary(np.equal)
    __gt__, __ge__, __ne__ = _binary(np.greater), _binary(np.greater_equal), _binary(np.not_equal)
    __hash__ = None  # type: ignore[assignment]

    sum, mean, max, min = _reduction("sum"), _reduction("mean"), _reduction("max"), _reduction("min")
    argmax, argmin, any, all = _reduction("argmax"), _reduction("argmin"), _reduction("any"), _reduction("all")

    def __pow__(self, other: Any) -> Any:
        return operations().power(self, other)

    def __ipow__(self, other: Any) -> Any:
        return operations().power(self, other, self)

    def __matmul__(self, other: Any) -> Any:
        return operations().matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return operations().matmul(other, self)

    def __imatmul__(self, other: Any) -> Any:
        return operations().matmul(self, other, self)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any, **keywords: Any) -> Any:
        return operations().array_ufunc(ufunc, method, values, keywords)
