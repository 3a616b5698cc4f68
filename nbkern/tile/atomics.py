"""The atomic updates of a user's outputs and scratch tiles."""

from __future__ import annotations

from typing import Any

from nbkern.compiler import Scalar, Value, convert
from nbkern.plan.dtypes import DType, float32, float64, int32, int64, uint32, uint64

_INTEGERS = int32, int64, uint32, uint64
_NUMBERS = *_INTEGERS, float32, float64


class Atomics:
    """Each gives what the element held before. They order no other access to memory."""

    def atomic_add(self, index: Any, value: Scalar) -> Value:
        return self._atomic("add", _NUMBERS, index, value)

    def atomic_min(self, index: Any, value: Scalar) -> Value:
        return self._atomic("min", _INTEGERS, index, value)

    def atomic_max(self, index: Any, value: Scalar) -> Value:
        return self._atomic("max", _INTEGERS, index, value)

    def atomic_exchange(self, index: Any, value: Scalar) -> Value:
        return self._atomic("exchange", _NUMBERS, index, value)

    def _atomic(self, name: str, allowed: tuple[DType, ...], index: Any, value: Scalar) -> Value:
        dtype = self._element_type()
        if dtype not in allowed:
            raise TypeError(f"atomic_{name} takes an array of {', '.join(map(str, allowed))}, not of {dtype}")
        form = f"b{dtype.bits}" if name == "exchange" else "u64" if (name, dtype) == ("add", int64) else dtype.ptx
        return self._update(index, convert(value, dtype), operation=name[:4], type=dtype, form=form)

    def _element_type(self) -> DType:
        raise NotImplementedError

    def _update(self, index: Any, value: Value, **fields: Any) -> Value:
        raise NotImplementedError
