"""Run-time scalars, as compile-time Python sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.cuda import cgutils

from nbkern.compiler.promotion import LLVM, Number, common_type, fits, holds, python_float
from nbkern.compiler.tracing import builder, trace
from nbkern.plan.dtypes import DType, bool_, float32, int32

Scalar: TypeAlias = Any  # a Value, or a Python number where it is known at compile time
Operator: TypeAlias = Callable[[Any, Any], Any]


def _both_ways(function: Operator) -> tuple[Operator, Operator]:
    def forward(self: Value, other: Any) -> Any:
        return function(self, other) if is_scalar(other) else NotImplemented

    def reflected(self: Value, other: Any) -> Any:
        return function(other, self) if is_scalar(other) else NotImplemented

    return forward, reflected


def _arithmetic(on_integers: str, on_floats: str) -> tuple[Operator, Operator]:
    def apply(a: Scalar, b: Scalar) -> Value:
        dtype, (x, y) = _promoted(a, b, least=int32)
        return Value(dtype, getattr(builder(), on_floats if dtype.kind == "float" else on_integers)(x, y))

    return _both_ways(apply)


def _bitwise(instruction: str) -> tuple[Operator, Operator]:
    def apply(a: Scalar, b: Scalar) -> Value:
        dtype, (x, y) = _integers(a, b, least=bool_)
        return Value(dtype, getattr(builder(), instruction)(x, y))

    return _both_ways(apply)


def _shift(signed: str, unsigned: str) -> tuple[Operator, Operator]:
    """As in NumPy, a run-time count beyond the width shifts every bit out. LLVM leaves that undefined."""

    def apply(a: Scalar, b: Scalar) -> Value:
        dtype, (x, y) = _integers(a, b, least=int32)
        code, instruction = builder(), signed if dtype.kind == "int" else unsigned
        shifted = getattr(code, instruction)(x, y)
        if isinstance(b, Value):
            last = y.type(dtype.bits - 1)
            emptied = code.ashr(x, last) if instruction == "ashr" else x.type(0)
            return Value(dtype, code.select(code.icmp_unsigned("<=", y, last), shifted, emptied))
        if not 0 <= b < dtype.bits:
            raise OverflowError(f"{dtype} cannot be shifted by {b}")
        return Value(dtype, shifted)

    return _both_ways(apply)


def _comparison(symbol: str) -> Operator:
    def apply(a: Scalar, b: Scalar) -> Value:
        dtype, (x, y) = _promoted(a, b)
        code = builder()
        if dtype.kind == "float":
            compare = code.fcmp_unordered if symbol == "!=" else code.fcmp_ordered
        else:
            compare = code.icmp_signed if dtype.kind == "int" else code.icmp_unsigned
        return Value(bool_, compare(symbol, x, y))

    return _both_ways(apply)[0]


def _divide(a: Scalar, b: Scalar) -> Value:
    dtype, (x, y, _) = _promoted(a, b, 1.0)  # with a float, so that two integers give one
    return Value(dtype, builder().fdiv(x, y))


def _floor_divmod(a: Scalar, b: Scalar) -> tuple[Value, Value]:
    """Rounds down, as Python does."""
    dtype, (x, y) = _integers(a, b, least=int32)
    code = builder()
    if not isinstance(b, Value):
        if b == 0:
            raise ZeroDivisionError("integer division by zero")
        if b > 0 and b & (b - 1) == 0:
            return Value(dtype, x) >> (b.bit_length() - 1), Value(dtype, x) & (b - 1)
    if dtype.kind == "uint":
        return Value(dtype, code.udiv(x, y)), Value(dtype, code.urem(x, y))
    quotient, rest, divisor = Value(dtype, code.sdiv(x, y)), Value(dtype, code.srem(x, y)), Value(dtype, y)
    overshot = (rest != 0) & ((rest ^ divisor) < 0)
    return quotient - overshot, select(overshot, rest + divisor, rest)


class Value:
    """One register."""

    __slots__ = ("_llvm", "_scope", "dtype")

    def __init__(self, dtype: DType, llvm: ir.Value) -> None:
        self.dtype, self._llvm, self._scope = dtype, llvm, trace().scope

    @property
    def llvm(self) -> ir.Value:
        if not self._scope.is_open:
            raise TypeError(
                "a run-time value outlived the call or `when` block that made it (a cache? a global?): "
                "return it in a record, or keep it in a Cell"
            )
        return self._llvm

    def __repr__(self) -> str:
        return f"<run-time {self.dtype}>"

    def __bool__(self) -> bool:
        raise TypeError(
            "a run-time value has no truth value at compile time (if, and, or, not, min, max, in): "
            "use select, &, |, ~, minimum, maximum or when, or make this a device_function"
        )

    def __index__(self) -> int:
        raise TypeError("a run-time value cannot be an index or a count at compile time")

    def __float__(self) -> float:
        raise TypeError("`float` and `math` cannot take a run-time value at compile time: make this a device_function")

    __add__, __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: _floor_divmod(a, b)[0])
    __mod__, __rmod__ = _both_ways(lambda a, b: _floor_divmod(a, b)[1])
    __divmod__, __rdivmod__ = _both_ways(_floor_divmod)
    __and__, __rand__ = _bitwise("and_")
    __or__, __ror__ = _bitwise("or_")
    __xor__, __rxor__ = _bitwise("xor")
    __lshift__, __rlshift__ = _shift("shl", "shl")
    __rshift__, __rrshift__ = _shift("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return (-0.0 if self.dtype.kind == "float" else 0) - self

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        if self.dtype.kind == "float":
            return libdevice("fabs", self)  # NVVM does not take llvm.fabs
        return select(self < 0, -self, self) if self.dtype.kind == "int" else self

    def __pow__(self, exponent: Any) -> Value:
        if not is_count(exponent):
            raise TypeError(f"`**` takes a constant integer of 0 or more here, not {exponent!r}")
        if exponent < 2:
            return self if exponent else convert(True, self.dtype)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __invert__(self) -> Value:
        dtype, (x,) = _integers(self, least=bool_)
        return Value(dtype, builder().not_(x))


def is_scalar(x: Any) -> bool:
    return isinstance(x, Value | bool | int | float)


def is_count(x: Any) -> bool:
    return isinstance(x, int) and x >= 0


def libdevice(name: str, *operands: Value) -> Value:
    """One of NVIDIA's functions, by its name in C. It gives a float of the first operand's type."""
    kind = operands[0].llvm.type
    is_single = kind == ir.FloatType()
    name = "df"[is_single] + name if name.endswith("_rn") else name + "f" * is_single
    function = cgutils.get_or_insert_function(
        builder().module, ir.FunctionType(kind, [x.llvm.type for x in operands]), f"__nv_{name}"
    )
    return Value(operands[0].dtype, builder().call(function, [x.llvm for x in operands]))


def _constant(number: Number, dtype: DType) -> ir.Constant:
    if not fits(number, dtype):
        error = TypeError if isinstance(number, float) and dtype.kind != "float" else OverflowError
        raise error(f"{number!r} does not fit {dtype}")
    trace().log.append(repr(number))
    return LLVM[dtype](float(number) if dtype.kind == "float" else int(number))


def _promoted(*operands: Scalar, least: DType = bool_) -> tuple[DType, list[ir.Value]]:
    dtype = common_type(*(x.dtype if isinstance(x, Value) else x for x in operands))
    dtype = least if dtype == bool_ else dtype
    return dtype, [convert(x, dtype).llvm if isinstance(x, Value) else _constant(x, dtype) for x in operands]


def _integers(*operands: Scalar, least: DType) -> tuple[DType, list[ir.Value]]:
    dtype, values = _promoted(*operands, least=least)
    if dtype.kind == "float":
        raise TypeError(f"this operator takes integers, not {dtype}")
    return dtype, values


def widened(x: Scalar, dtype: DType) -> ir.Value:
    """`x` where `dtype` is needed. Whatever could lose or reinterpret bits is refused."""
    if not is_scalar(x):
        raise TypeError(f"{x!r} is not a number")
    if not isinstance(x, Value):
        return _constant(x, dtype)
    if not holds(dtype, x.dtype):
        raise TypeError(f"{x.dtype} where {dtype} is needed: if that is meant, say convert(value, {dtype})")
    return convert(x, dtype).llvm


def convert(x: Scalar, dtype: DType) -> Value:
    """Converts a number to `dtype` as C does: integers wrap, and floats round or drop their fraction.

    In a kernel's own statements, `tile.int64(x)` means the same as `convert(x, tile.int64)`.
    """
    target = LLVM[dtype]
    if not isinstance(x, Value):
        return Value(dtype, _constant(x, dtype))
    source, code = x.dtype, builder()
    if LLVM[source] == target:
        return Value(dtype, x.llvm)
    if dtype == bool_:
        return x != 0
    if source == python_float and dtype == float32:
        return Value(dtype, as_single(x.llvm))
    if source.kind == "float" == dtype.kind:
        cast = code.fpext if dtype.bits > source.bits else code.fptrunc
    elif source.kind == "float":
        cast = code.fptosi if dtype.kind == "int" else code.fptoui
    elif dtype.kind == "float":
        cast = code.sitofp if source.kind == "int" else code.uitofp
    elif dtype.bits < source.bits:
        cast = code.trunc
    else:
        cast = code.sext if source.kind == "int" else code.zext
    return Value(dtype, cast(x.llvm, target))


def as_single(double: ir.Value) -> ir.Value:
    """A choice among Python floats is made in float32 too, so that float32 code needs no float64 instruction."""
    return getattr(double, "single", None) or builder().fptrunc(double, LLVM[float32])


def reinterpret(x: Value, dtype: DType) -> Value:
    """The same bits as another type."""
    if x.dtype.bits != dtype.bits or {x.dtype, dtype} & {bool_, python_float}:
        raise TypeError(f"{x.dtype} cannot be reinterpreted as {dtype}")
    return Value(dtype, builder().bitcast(x.llvm, LLVM[dtype]))


def undefined(dtype: DType) -> Value:
    """A register that will be written before it is read."""
    return Value(dtype, LLVM[dtype](ir.Undefined))


def select(test: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """`if_true if test else if_false` for numbers, with no branch."""
    if not isinstance(test, Value):
        if not isinstance(test, bool):  # Python's own ~True is -2, which is true
            raise TypeError(f"select's test must be a bool, not {test!r}")
        return if_true if test else if_false
    for x in (if_true, if_false):
        if hasattr(x, "selected"):  # a record that stands for a number
            return x.selected(test, if_true, if_false)
    dtype, (x, y) = _promoted(if_true, if_false)
    chosen = builder().select(widened(test, bool_), x, y)
    if dtype == python_float:
        chosen.single = builder().select(test.llvm, as_single(x), as_single(y))
    return Value(dtype, chosen)


def pick(values: tuple[Scalar, ...], index: Scalar) -> Scalar:
    """`values[index]` for a run-time index. One that is out of range gives the first."""
    chosen = values[0]
    for place, value in enumerate(values[1:], 1):
        chosen = select(index == place, value, chosen)
    return chosen


def by_squaring(base: Value, exponent: Value, bits: int) -> Value:
    """`base` to the power of the exponent's lowest bits, with no branch."""
    result = convert(1, base.dtype)
    for bit in range(bits):
        result, base = select(exponent >> bit & 1 != 0, result * base, result), base * base
    return result


def minimum(first: Scalar, *others: Scalar) -> Scalar:
    """Python's `min`, with no branch. The first is kept unless another is smaller, so a NaN in it propagates."""
    for other in others:
        first = select(other < first, other, first)
    return first


def maximum(first: Scalar, *others: Scalar) -> Scalar:
    """Python's `max`, with no branch. The first is kept unless another is larger, so a NaN in it propagates."""
    for other in others:
        first = select(other > first, other, first)
    return first
