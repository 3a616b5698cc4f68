"""Which type an operation is done in.

As in NumPy 2, a Python number takes the type of what it meets, so `x * 0.01` stays in float32 and `i + 1` in 32 bits.
Unlike in NumPy, a float32 absorbs integers of up to 32 bits, and arithmetic on bools is done in int32.
"""

import functools
import math
import struct
from dataclasses import dataclass

from llvmlite import ir

from nbkern.plan import dtypes
from nbkern.plan.dtypes import DType, bool_, float32, float64, int32, int64, uint64

# A Python float that is known only at run time, such as `0.1 if test else 0.2`. It still yields to float32.
python_float = DType("float", 64, "float", "f64")


@dataclass(frozen=True, repr=False)
class Bounded(DType):
    """An integer type with the range that a value is known to lie in. To a kernel's rules it is its base type."""

    low: int = 0
    high: int = 0


def base_type(dtype: DType) -> DType:
    return dtypes.BY_NAME[dtype.name] if isinstance(dtype, Bounded) else dtype


class _RegisterTypes(dict[DType, ir.Type]):
    def __missing__(self, dtype: DType) -> ir.Type:
        if not isinstance(dtype, Bounded):
            raise TypeError(f"a register cannot hold {dtype}")
        return self[base_type(dtype)]


_INTEGERS = [dtype for dtype in dtypes.BY_NAME.values() if dtype.is_integer]
LLVM = _RegisterTypes({dtype: ir.IntType(dtype.bits) for dtype in _INTEGERS})
LLVM |= {bool_: ir.IntType(1), float32: ir.FloatType(), float64: ir.DoubleType(), python_float: ir.DoubleType()}

Number = bool | int | float


def bounds_of(x: DType | Number) -> tuple[int, int]:
    """The least and the largest value of an integer or a bool, or of such a type."""
    if not isinstance(x, DType):
        return int(x), int(x)
    if isinstance(x, Bounded):
        return x.low, x.high
    low = -(1 << x.bits - 1) if x.kind == "int" else 0
    return low, 1 if x == bool_ else low + (1 << x.bits) - 1


def fits(number: Number, dtype: DType) -> bool:
    """Whether a Python number is in the type's range. A float may round, but not overflow."""
    if dtype == bool_:
        return isinstance(number, bool)
    if dtype.is_integer:
        low, high = bounds_of(dtype)
        return not isinstance(number, float) and low <= number <= high
    if dtype == float32 and math.isfinite(number):
        try:
            struct.pack("<f", number)
        except OverflowError:
            return False
    return True


def holds(wide: DType, narrow: DType) -> bool:
    """Whether `narrow` converts to `wide` with no word from the author."""
    if narrow == python_float:
        return wide.kind == "float"
    if wide == python_float:  # which a float32 could narrow later
        return False
    if narrow == bool_ or wide == bool_:
        return narrow == bool_ and wide.kind != "float"
    if narrow.kind == "uint" and wide.kind == "int":
        return wide.bits > narrow.bits
    return wide.kind == narrow.kind and wide.bits >= narrow.bits


def common_type(*operands: DType | Number) -> DType:
    """The type in which run-time values (given as their types) and Python numbers are combined."""
    known = [base_type(x) for x in operands if isinstance(x, DType)]
    numbers = [x for x in operands if not isinstance(x, DType)]
    result = functools.reduce(_wider, known, bool_)
    if any(isinstance(x, float) for x in numbers):
        return _wider(result, python_float)
    if result == bool_ and not all(isinstance(x, bool) for x in numbers):
        return next((t for t in (int32, int64) if all(fits(x, t) for x in numbers)), uint64)
    return result


def _wider(a: DType, b: DType) -> DType:
    if holds(a, b):
        return a
    if holds(b, a):
        return b
    if "float" in (a.kind, b.kind):
        floating, other = (a, b) if a.kind == "float" else (b, a)
        return float64 if floating == float32 and other.bits == 64 else floating
    both = next((t for t in _INTEGERS if holds(t, a) and holds(t, b)), None)
    if both is None:
        raise TypeError(f"no integer type holds both {a} and {b}: convert one of them")
    return both
