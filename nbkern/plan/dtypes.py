"""Element types, named the same in every framework."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    bits: int
    kind: Literal["bool", "int", "uint", "float", "complex"]
    ptx: str = ""

    def __repr__(self) -> str:
        return self.name

    @property
    def itemsize(self) -> int:
        if self.bits < 8:
            raise TypeError(f"an element of {self} has no address of its own")
        return self.bits // 8

    def bytes_of(self, count: Any) -> Any:
        """Of so many elements, which fill whole bytes. It takes run-time values as well as numbers."""
        return count // (8 // self.bits) if self.bits < 8 else count * (self.bits // 8)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_fp8(self) -> bool:
        return self.kind == "float" and self.bits == 8

    @property
    def unsigned(self) -> DType:
        """The integer type that holds its bits."""
        return BY_NAME[f"uint{self.bits}"]

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes  # slow to import, so only for the types that need it

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)


#: A boolean, of one byte in memory.
bool_ = DType("bool", 8, "bool", "pred")
#: A signed integer of this many bits.
int8, int16, int32, int64 = (DType(f"int{n}", n, "int", f"s{n}") for n in (8, 16, 32, 64))
#: An unsigned integer of this many bits.
uint8, uint16, uint32, uint64 = (DType(f"uint{n}", n, "uint", f"u{n}") for n in (8, 16, 32, 64))
#: An IEEE float of this many bits. In registers, float16 is held as float32.
float16, float32, float64 = (DType(f"float{n}", n, "float", f"f{n}") for n in (16, 32, 64))
#: A 16-bit float with float32's range. In registers it is held as float32.
bfloat16 = DType("bfloat16", 16, "float", "bf16")
#: FP8 with 4 bits of exponent, no infinity, and a largest value of 448.
float8_e4m3fn = DType("float8_e4m3fn", 8, "float", "e4m3")
#: FP8 with 5 bits of exponent, and a largest value of 57,344.
float8_e5m2 = DType("float8_e5m2", 8, "float", "e5m2")
complex64, complex128 = (DType(f"complex{n}", n, "complex") for n in (64, 128))

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}

#: float32 that is rounded to 10 bits of mantissa on its way to the tensor cores. Tiles have this type, and no array.
#: A number that rounds to above 3.4012e38 becomes infinite.
tfloat32 = DType("tfloat32", 32, "float", "tf32")

BYTES = (int8, uint8, float8_e4m3fn, float8_e5m2)  # that the tensor cores take
LARGEST = {float8_e4m3fn: 448.0, float8_e5m2: 57344.0, int8: 127.0}  # of the types that come with scales


def stored_dtype(dtype: DType) -> DType:
    return float32 if dtype == tfloat32 else dtype


def sum_dtype(dtype: DType) -> DType:
    """What sums of products of `dtype` are kept in. Integers wrap alike whatever their sign."""
    wide, narrow = (float64, float32) if dtype.kind == "float" else (int64, int32)
    return wide if dtype.bits == 64 else narrow


def function_dtype(sums: DType) -> DType:
    """What a fused function computes in."""
    return float32 if sums.is_integer else sums
