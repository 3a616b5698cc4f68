"""Carries Python objects into and out of Numba's types and values, and runs compile-time Python on them."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import lower_cast, models, register_model

from nbkern import sources
from nbkern.compiler.promotion import LLVM, fits, python_float
from nbkern.compiler.shapes import NumbaValue, Shape, conform, flatten, rebuild
from nbkern.compiler.tracing import builder, compilation, tracing
from nbkern.compiler.values import Value, as_single, undefined
from nbkern.errors import CompileError
from nbkern.plan.dtypes import DType, float32, int64

NUMBA_SCALARS = {
    dtype: getattr(types, dtype.name.replace("bool", "boolean")) for dtype in LLVM if dtype != python_float
}
_DTYPES = {kind: dtype for dtype, kind in NUMBA_SCALARS.items()}


class Staged(types.Type):
    """The Numba type of every object that Numba has none for. At run time only its registers exist."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        super().__init__(str(shape))

    @property
    def key(self) -> Shape:
        return self.shape


@register_model(Staged)
class _StagedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Staged) -> None:
        dtypes = [*kind.shape.registers, *[float32] * len(_python_floats(kind.shape))]
        super().__init__(manager, kind, ir.LiteralStructType([LLVM[dtype] for dtype in dtypes]))


def _python_floats(shape: Shape) -> list[int]:
    """Their places among the registers. After the last register, each travels as a float32 too: see `as_single`."""
    return [place for place, dtype in enumerate(shape.registers) if dtype is python_float]


def _pack(registers: list[ir.Value], shape: Shape) -> ir.Value:
    singles = [as_single(registers[place]) for place in _python_floats(shape)]
    packed = cgutils.make_anonymous_struct(builder(), registers + singles)
    packed.packed_from = registers  # spares the next call from unpacking them
    return packed


def _unpack(packed: ir.Value, shape: Shape) -> list[ir.Value]:
    if hasattr(packed, "packed_from"):
        return packed.packed_from
    registers = [builder().extract_value(packed, place) for place in range(len(shape.registers))]
    for extra, place in enumerate(_python_floats(shape), len(registers)):
        registers[place].single = builder().extract_value(packed, extra)
    return registers


def numba_type(dtype: DType) -> types.Type:
    """For Numba's own functions that take a dtype, such as `cuda.local.array`."""
    return NUMBA_SCALARS[dtype]


def shape_of(kind: types.Type) -> Shape | None:
    """None for what only Numba understands, such as its arrays."""
    if isinstance(kind, Staged):
        return kind.shape
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral | types.StringLiteral):
        return Shape("constant", kind.literal_value)
    if kind == types.none:
        return Shape("constant", None)
    if isinstance(kind, types.BaseAnonymousTuple):
        parts = tuple(map(shape_of, kind))
        return None if None in parts else Shape("tuple", tuple, parts)  # type: ignore[arg-type]
    return Shape("register", _DTYPES[kind]) if kind in _DTYPES else None


def type_of(shape: Shape) -> types.Type:
    """Numbers and plain tuples get Numba's own types, so that all of Numba can use them."""
    if shape.kind == "register" and shape.detail in NUMBA_SCALARS:
        return NUMBA_SCALARS[shape.detail]
    if shape.kind == "tuple" and shape.detail is tuple:
        return types.Tuple([type_of(part) for part in shape.parts])
    if shape.kind == "constant":
        if shape.detail is None:
            return types.none
        if type(shape.detail) in (bool, int) and fits(shape.detail, int64):
            return types.literal(shape.detail)
    return Staged(shape)


def from_numba(kind: types.Type, value: ir.Value | None) -> Any:
    """The Python object for a Numba value; in a dry run there is none, and its registers are undefined."""
    shape = shape_of(kind)
    if isinstance(kind, types.Function) and isinstance(kind.typing_key, BuiltinFunctionType):
        return kind.typing_key
    if shape is None:
        return NumbaValue(kind, value)
    if value is None or not shape.registers:
        return rebuild(shape, undefined)
    if isinstance(kind, types.BaseTuple):
        return tuple(from_numba(part, builder().extract_value(value, index)) for index, part in enumerate(kind))
    if not isinstance(kind, Staged):
        return Value(shape.detail, value)
    registers = iter(_unpack(value, shape))
    return rebuild(shape, lambda dtype: Value(dtype, next(registers)))


def to_numba(context: Any, x: Any, kind: types.Type) -> ir.Value:
    if isinstance(x, NumbaValue):
        return x.llvm
    if isinstance(kind, Staged):
        return _pack(list(conform(x, kind.shape)), kind.shape)
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder(), kind, [to_numba(context, *pair) for pair in zip(x, kind, strict=True)])
    if kind == types.none:
        return context.get_dummy_value()
    if isinstance(kind, types.Literal):
        return context.get_constant(kind.literal_type, kind.literal_value)
    return next(conform(x, Shape("register", _DTYPES[kind])))


def _cast(context: Any, code: ir.IRBuilder, source: types.Type, target: types.Type, value: ir.Value) -> ir.Value:
    with tracing(SimpleNamespace(builder=code)):
        return to_numba(context, from_numba(source, value), target)


for _pair in [(Staged, Staged), (Staged, types.Number), (types.Number, Staged), (types.Boolean, Staged)]:
    lower_cast(*_pair)(_cast)
for _literal in (types.IntegerLiteral, types.BooleanLiteral):
    lower_cast(_literal, Staged)(_cast)


def explain_failure(error: Exception) -> TypingError:
    """Numba adds the kernel's line to a TypingError, and tries again once the types have settled."""
    frames = list(traceback.extract_tb(error.__traceback__))
    hidden = [Path(__file__).parent, Path(traceback.__file__).parent]  # the compiler's files, and Python's own
    if frames and (frames[-1].line or "").startswith("raise "):  # a refusal says why, so the way to it is only noise
        hidden += [sources.PACKAGE / "tile", sources.PACKAGE / "plan"]
    frames = [f for f in frames if Path(f.filename).parent not in hidden]
    trail = "".join(f"\n  through {f.filename}:{f.lineno} in {f.name}: {f.line}" for f in frames)
    return TypingError(f"{error if isinstance(error, CompileError) else f'{type(error).__name__}: {error}'}{trail}")


def _result_shape(result: Any) -> Shape:
    registers: list[Value] = []
    shape = flatten(result, registers)
    for register in registers:
        _ = register.llvm  # refuses one that has outlived its scope
    return shape


def dry_run(function: Callable[..., Any], kinds: Sequence[types.Type]) -> tuple[Shape, list[str]]:
    runs, key = compilation().dry_runs, (function, tuple(kinds))
    if key not in runs:
        with tracing() as state:
            try:
                runs[key] = _result_shape(function(*(from_numba(kind, None) for kind in kinds))), state.log
            except Exception as error:
                raise explain_failure(error) from error
    return runs[key]


def emit(
    lowering: Any, function: Callable[..., Any], kinds: Sequence[types.Type], values: Sequence[Any], target: types.Type
) -> ir.Value:
    """Run `function` for real, and give its result as a Numba value of type `target`."""
    expected = dry_run(function, kinds)
    with tracing(lowering) as state:
        try:
            result = function(*map(from_numba, kinds, values))
            if (_result_shape(result), state.log) != expected:
                raise TypeError("it ran differently the second time: compile-time Python must keep no state")
        except Exception as error:
            raise explain_failure(error) from error
        return to_numba(lowering.context, result, target)
