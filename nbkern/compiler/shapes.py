"""Splits a Python object into its compile-time part, the shape, and its registers."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbkern.compiler.promotion import common_type, fits
from nbkern.compiler.storage import Parameter
from nbkern.compiler.values import Value, convert, is_scalar, widened
from nbkern.plan.dtypes import DType


class Shape:
    """A tree. Its leaves are registers (`detail` is the dtype) and constants (`detail` is the constant)."""

    __slots__ = ("_hash", "_key", "detail", "kind", "parts", "registers")

    def __init__(self, kind: str, detail: Any, parts: tuple[Shape, ...] = ()) -> None:
        self.kind, self.detail, self.parts = kind, detail, parts
        self.registers: tuple[DType, ...] = (
            (detail,) if kind == "register" else tuple(r for part in parts for r in part.registers)
        )
        # 1, True and 1.0 are equal, and so are 0.0 and -0.0; a NaN is not even equal to itself.
        self._key = (kind, type(detail), repr(detail) if isinstance(detail, float | complex) else detail, parts)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Shape) and self._hash == other._hash and self._key == other._key)

    def __str__(self) -> str:
        name = getattr(self.detail, "__name__", None)
        if self.kind in ("register", "constant"):
            return name or repr(self.detail)
        if self.kind == "method":
            return f"{self.parts[0]}.{name}"
        if self.kind == "record":
            return str(name)
        distinct = set(self.parts)
        if len(self.parts) > 2 and len(distinct) == 1:
            return f"({len(self.parts)} x {self.parts[0]})"
        return f"({', '.join(map(str, self.parts))})"

    @property
    def is_scalar(self) -> bool:
        return self.kind == "register" or (self.kind == "constant" and is_scalar(self.detail))

    def part_names(self) -> list[str]:
        if self.kind == "record":
            return [field.name for field in dataclasses.fields(self.detail)]
        return [str(index) for index in range(len(self.parts))]


class NumbaValue:
    """Something that only Numba understands, such as its arrays. It can only be handed on to a device function."""

    def __init__(self, kind: Any, llvm: Any) -> None:
        self.kind, self.llvm = kind, llvm

    def __repr__(self) -> str:
        return f"<Numba's {self.kind}>"


def is_record(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type | DType)


def _check_record(x: Any) -> None:
    kind = type(x)
    if not x.__dataclass_params__.frozen:
        raise TypeError(f"{kind.__name__} is used in a kernel, so it must be a frozen dataclass")
    for name in getattr(x, "__dict__", ()):  # a record is rebuilt from its fields alone
        if name not in x.__dataclass_fields__ and not isinstance(getattr(kind, name, None), functools.cached_property):
            raise TypeError(f"{kind.__name__} is used in a kernel, so its attribute {name} must be a field")


def flatten(x: Any, registers: list[Any]) -> Shape:
    """The shape of `x`. Its registers are appended to the list."""
    if isinstance(x, Value | Parameter):
        registers.append(x)
        return Shape("register", x.dtype)
    if isinstance(x, NumbaValue):
        raise TypeError(f"{x} cannot be kept or returned by compile-time Python")
    if isinstance(x, tuple):
        return Shape("tuple", type(x), tuple(flatten(item, registers) for item in x))
    if isinstance(x, types.MethodType):
        return Shape("method", x.__func__, (flatten(x.__self__, registers),))
    if is_record(x):
        _check_record(x)
        return Shape("record", type(x), tuple(flatten(getattr(x, f.name), registers) for f in dataclasses.fields(x)))
    if isinstance(x, np.integer | np.floating | np.bool_):
        x = x.item()
    try:
        return Shape("constant", x)
    except TypeError:
        raise TypeError(f"a {type(x).__name__} can change, so a kernel cannot hold one: use a tuple") from None


def rebuild(shape: Shape, register: Callable[[DType], Any]) -> Any:
    """The object again, with a new register for each of the shape's."""
    if shape.kind == "register":
        return register(shape.detail)
    if shape.kind == "constant":
        return shape.detail
    parts = [rebuild(part, register) for part in shape.parts]
    if shape.kind == "tuple":
        return tuple.__new__(shape.detail, parts)
    if shape.kind == "method":
        return types.MethodType(shape.detail, parts[0])
    record = object.__new__(shape.detail)  # not by calling the class: __post_init__ has run already
    for name, part in zip(shape.part_names(), parts, strict=True):
        object.__setattr__(record, name, part)
    return record


def _merged_type(*kinds: Any) -> DType:
    numbers, dtype = [kind for kind in kinds if not isinstance(kind, DType)], common_type(*kinds)
    return dtype if all(fits(number, dtype) for number in numbers) else common_type(dtype, common_type(*numbers))


def _stands_for_numbers(shape: Shape) -> bool:
    return shape.kind == "record" and hasattr(shape.detail, "standing_for")


def _standing_for(number: Any, record: Shape) -> Any:
    """A record with such a method can share a variable with a number."""
    return rebuild(record, lambda dtype: None).standing_for(number)


def _as_record(shape: Shape, other: Shape) -> Shape:
    if not (shape.is_scalar and _stands_for_numbers(other)):
        return shape
    record = flatten(_standing_for(0.0, other), [])
    return Shape("record", record.detail, (shape, *record.parts[1:]))  # the number is its first field


def merge(a: Shape, b: Shape, merged_type: Callable[..., DType] = _merged_type) -> Shape | None:
    """The shape of a variable that holds either. Numbers that differ become a register; nothing else may differ."""
    if a == b:
        return a
    a, b = _as_record(a, b), _as_record(b, a)
    if a.is_scalar and b.is_scalar:
        try:
            dtype = merged_type(a.detail, b.detail)
        except TypeError:
            return None
        numbers = [shape.detail for shape in (a, b) if shape.kind == "constant"]
        return Shape("register", dtype) if all(fits(number, dtype) for number in numbers) else None
    if not a.parts or (a.kind, a.detail, len(a.parts)) != (b.kind, b.detail, len(b.parts)):
        return None
    parts = tuple(merge(x, y, merged_type) for x, y in zip(a.parts, b.parts, strict=True))
    return None if None in parts else Shape(a.kind, a.detail, parts)  # type: ignore[arg-type]


def conform(x: Any, shape: Shape) -> Iterator[Any]:
    """The LLVM values of `x` for the registers of a shape that its own was merged into."""
    if shape.kind == "register":
        yield convert(x, shape.detail).llvm if isinstance(x, Value) else widened(x, shape.detail)
    elif shape.registers:
        if shape.kind == "record":
            x = _standing_for(x, shape) if is_scalar(x) and _stands_for_numbers(shape) else x
            parts = [getattr(x, name) for name in shape.part_names()]
        else:
            parts = list(x) if shape.kind == "tuple" else [x.__self__]
        for part, part_shape in zip(parts, shape.parts, strict=True):
            yield from conform(part, part_shape)


def register_names(shape: Shape, name: str) -> Iterator[str]:
    if shape.kind == "register":
        yield name
    for part_name, part in zip(shape.part_names(), shape.parts, strict=True):
        yield from register_names(part, f"{name}.{part_name}")
