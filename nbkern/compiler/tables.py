"""The constant arrays that a user's function looks numbers up in."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from nbkern.compiler.control import Items
from nbkern.compiler.integers import bounded
from nbkern.compiler.promotion import LLVM
from nbkern.compiler.python_numbers import is_float
from nbkern.compiler.tracing import builder
from nbkern.compiler.values import Scalar, Value, convert, is_scalar, select
from nbkern.plan import dtypes
from nbkern.plan.dtypes import DType, bool_, int32, int64, uint8, uint64

_GLOBAL_SPACE = 1  # unlike constant memory, it serves a warp's different indices at once, and has no limit on size


@dataclass(frozen=True)
class _Entries:
    data: bytes
    dtype: DType
    bounds: range | None  # of integers

    def load(self, place: Value) -> Value:
        code, name = builder(), f"table_{hashlib.sha256(self.data).hexdigest()[:16]}"
        if name not in code.module.globals:
            kind = ir.ArrayType(ir.IntType(8), len(self.data))
            array = ir.GlobalVariable(code.module, kind, name, _GLOBAL_SPACE)
            array.linkage, array.align, array.global_constant = "internal", 8, True
            array.initializer = kind(bytearray(self.data))
        stored = uint8 if self.dtype == bool_ else self.dtype
        first = code.bitcast(code.module.globals[name], LLVM[stored].as_pointer(_GLOBAL_SPACE))
        return convert(Value(stored, code.load(code.gep(first, [place.llvm]))), self.dtype)


@dataclass(frozen=True)
class Table:
    """An index beyond an end, which padding may bring about, reads 0."""

    _entries: _Entries
    shape: tuple[int, ...]
    _start: Scalar = 0
    _is_inside: Scalar = True

    advice_if_number = "A table can be indexed, looped over, and asked for its len and shape."

    @classmethod
    def of(cls, array: np.ndarray, float_type: DType) -> Table:
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            raise TypeError(f"a table holds bools, integers or real floats, not {array.dtype}")
        if not array.size:
            raise TypeError("a table cannot be empty")
        dtype = dtypes.BY_NAME[array.dtype.name] if array.dtype.kind in "biu" else float_type
        bounds = range(min(int(array.min()), 0), max(int(array.max()), 0) + 1) if dtype.is_integer else None
        with np.errstate(over="ignore"):
            return cls(_Entries(array.astype(dtype.numpy).tobytes(), dtype, bounds), array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self[index[0]][index[1:]] if len(index) > 1 else self[index[0]]
        place, is_inside = place_in(self.shape[0], index)
        start = self._start + place * math.prod(self.shape[1:])
        part = replace(self, shape=self.shape[1:], _start=start, _is_inside=self._is_inside & is_inside)
        return part if part.shape else part._entry()

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def cursor(self) -> Items:
        return Items(self, convert(0, int32), unroll=False)

    def _entry(self) -> Value:
        entries = self._entries
        loaded = entries.load(convert(select(self._is_inside, self._start, 0), int64))
        value = select(self._is_inside, loaded, False)
        return bounded(value, entries.bounds.start, entries.bounds.stop - 1) if entries.bounds else value


def place_in(length: int, index: Any) -> tuple[Scalar, Scalar]:
    """Where Python's index points, and whether that is inside."""
    if not is_scalar(index) or is_float(index):
        raise TypeError(f"an index must be an integer, not {index!r}")
    if not isinstance(index, Value):
        return range(length)[index], True
    index = convert(index, int64 if index.dtype.bits == 64 or index.dtype.kind == "uint" else int32)
    place = select(index < 0, index + length, index)
    return convert(place, int32), convert(place, uint64 if place.dtype == int64 else place.dtype.unsigned) < length
