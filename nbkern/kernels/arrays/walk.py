"""From a count of vectors to the elements of arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.arrays.plan import Operand
from nbkern.tile import convert, int32, int64, uint32
from nbkern.tile.experimental import (
    POINTER,
    Divisor,
    DType,
    Parameter,
    Scalar,
    Value,
    elements,
    register_dtype,
    unravel,
)


def cast(value: Value, dtype: DType) -> Value:
    """As `astype`, but in a register."""
    if register_dtype(dtype) != dtype:
        return elements.decode(elements.encode(value, dtype), dtype)
    if value.dtype.kind == "float" and dtype.is_integer and dtype.bits < 64 and dtype != int32:
        value = convert(value, int64 if dtype == uint32 else int32)  # so that it wraps, as on the host
    return convert(value, dtype)


@dataclass(frozen=True)
class Walk:
    """A kernel parameter."""

    lengths: tuple[Divisor, ...]  # innermost first; the outermost axis needs none
    count: Scalar = Parameter(int32)  # of whole vectors
    tail: Scalar = Parameter(int32)  # the elements after them, which only a walk of one axis can have

    @classmethod
    def describe(cls, axes: int) -> Walk:
        return cls((Divisor(),) * (axes - 1))

    def at(self, index: Scalar) -> tuple[Scalar, ...]:
        return unravel(index, self.lengths)


@dataclass(frozen=True)
class Array:
    """A kernel parameter. It stands at one vector, and has a stride for each axis that it has yet to move along."""

    plan: Operand
    vec: int
    strides: tuple[Scalar, ...]
    pointer: Scalar = Parameter(POINTER)
    step: Scalar = Parameter(int64)  # between a vector's elements

    @classmethod
    def describe(cls, plan: Operand, vec: int, axes: int) -> Array:
        return cls(plan, vec, (Parameter(int64),) * axes)

    def moved(self, place: tuple[Scalar, ...]) -> Array:
        """Along its next axes."""
        offset = sum(convert(index, uint32) * stride for index, stride in zip(place, self.strides, strict=False))
        return replace(self, pointer=self.pointer + offset, strides=self.strides[len(place) :])

    def element(self, index: Scalar) -> Array:
        """One of the vector's, as a vector of its own."""
        return replace(self, vec=1, pointer=self.pointer + index * self.step)

    def load(self, active: Scalar) -> tuple[elements.Words, ...]:
        """What each access brings. Nothing waits for it until it is unpacked."""
        if self.plan.access == "vector":
            return (elements.load_words(self.pointer, self.vec * self.plan.dtype.itemsize, active),)
        places = range(1 if self.plan.access == "same" else self.vec)
        return tuple(elements.load_words(self.element(at).pointer, self.plan.dtype.itemsize, active) for at in places)

    def unpack(self, loaded: tuple[elements.Words, ...]) -> tuple[Value, ...]:
        plan, count = self.plan, self.vec if self.plan.access == "vector" else 1
        values = [value for words in loaded for value in elements.unpack(words, plan.dtype, count)]
        seen = values if plan.seen_as == plan.dtype else [cast(value, plan.seen_as) for value in values]
        return tuple(seen) * (self.vec // len(seen))

    def store(self, values: tuple[Value, ...]) -> None:
        dtype = self.plan.dtype
        if self.plan.seen_as != dtype:
            values = tuple(cast(value, self.plan.seen_as) for value in values)
        if register_dtype(dtype) == dtype:  # narrower floats are rounded as they are packed
            values = tuple(cast(value, dtype) for value in values)
        if self.plan.access == "vector":
            elements.store(self.pointer, dtype, values)
            return
        for at, value in enumerate(values):
            elements.store(self.element(at).pointer, dtype, (value,))
