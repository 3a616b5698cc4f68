"""One argument of a call, as every framework's adapter presents it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkern.plan.layout import Layout
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device import Device
from nbkern.runtime.device_array import array_in
from nbkern.runtime.dtypes import element_type
from nbkern.runtime.geometry import alignment_of
from nbkern.runtime.streams import DEFAULT_STREAM

# By exact type: a quick look that gives a device array's address, and a signature of all else that its adapter reads.
# A call whose signatures were seen before skips the adapters. Raising any exception sends it through them.
GLANCES: dict[type, Callable[[Any], tuple[Hashable, int]]] = {}
# Likewise, from a signature: its form, which is all but the sizes, and then its shape and its strides in bytes.
FORMS: dict[type, Callable[[Any], tuple[Hashable, Sequence[int]]]] = {}

IN_ORDER = contextlib.nullcontext()  # for work that its stream alone orders


class NewArray(NamedTuple):
    """An array to allocate, without gaps and with what allocators would otherwise work out at each call."""

    layout: Layout
    steps: tuple[int, ...]  # the strides, in elements
    size: int  # bytes

    @classmethod
    def of(cls, layout: Layout) -> NewArray:
        steps = tuple(stride // layout.dtype.itemsize for stride in layout.strides)
        return cls(layout, steps, layout.size * layout.dtype.itemsize)


Allocator = Callable[[NewArray], tuple[Any, int]]  # it gives the array and its address


def plain_form(signature: tuple[Any, ...]) -> tuple[Hashable, tuple[int, ...]]:
    """For a signature that starts with the shape and the strides in bytes."""
    return (len(signature[0]), signature[2:]), signature[0] + signature[1]


def strided_layout(array: Any, name: str, address: int = 0) -> Layout:
    """The layout of an array with NumPy's `shape`, `strides` and `dtype`."""
    return _layout_of(tuple(array.shape), tuple(array.strides), array.dtype, alignment_of(address), name)


@functools.lru_cache(1024)
def _layout_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, alignment: int, name: str) -> Layout:
    shape, strides = (tuple(map(int, it)) for it in (shape, strides))  # NumPy's integers would make the same key
    return Layout(shape, strides, element_type(dtype, name), alignment, not dtype.isnative)


class Operand:
    name: str
    array: Any  # as the user gave it
    layout: Layout
    is_read_only = False

    @staticmethod
    def mark_written(array: Any) -> None:
        """Tells the framework that a call changes the array in place."""


class HostOperand(Operand):
    """A NumPy array, or whatever NumPy can make one of. Other host frameworks build on it."""

    is_literal = False  # a Python number or list, which a graph may freeze

    def __init__(self, array: Any, name: str, values: NDArray[Any]) -> None:
        self.array, self.name, self.values = array, name, values
        self.layout = strided_layout(values, name)
        self.is_read_only = not values.flags.writeable

    @classmethod
    def empty(cls, layout: Layout) -> HostOperand:
        values = np.empty(layout.shape, layout.dtype.numpy)
        if values.size and values.strides != layout.strides:
            values = np.ndarray(layout.shape, values.dtype, values.reshape(-1).view(np.uint8), 0, layout.strides)
        return cls(values, "the result", values)

    def lasting_values(self) -> NDArray[Any]:
        """`values`, safe to keep after the call."""
        return self.values

    def as_new_result(self) -> Any:
        return self.array if self.array.ndim else self.array[()]


class DeviceOperand(Operand):
    """An array on a GPU or the emulator. The defaults suit a framework with no allocator or streams of its own.

    The functions that the methods return outlive the call, so they must not refer to the array.
    """

    ordinal: int | None  # None for the emulator
    is_placed = True  # or its ordinal is a guess, since it has no memory to tell by
    address: int
    has_allocator = False  # of its own; otherwise results are DeviceArrays

    def memory_owner(self) -> object:
        """What keeps the array's memory where it is."""
        return self

    def stream_source(self) -> Callable[[], int]:
        """A function that gives the stream on which the framework would now queue work on this array."""
        return lambda: DEFAULT_STREAM

    def allocator(self, device: Device, stream: int) -> Allocator:
        def allocate(new: NewArray) -> tuple[Any, int]:
            allocation = Allocation(device, new.size, stream)
            return array_in(allocation, new.layout, allocation.address), allocation.address

        return allocate

    @staticmethod
    def scratch(device: Device, size: int, stream: int) -> AbstractContextManager[int]:
        return device.scratch(size, stream)

    def allocating_on(self, stream: int) -> AbstractContextManager[Any]:
        """Makes `stream` the framework's current one, so that its allocator hands out memory safe to use there."""
        return contextlib.nullcontext()

    def used_on(self, device: Device, stream: int, writes: bool) -> AbstractContextManager[None]:
        """Places the work that the block queues on `stream` in order with the framework's own."""
        own = self.stream_source()()
        return IN_ORDER if own == stream else _in_turn(device, own, stream)


@contextlib.contextmanager
def _in_turn(device: Device, own: int, stream: int) -> Iterator[None]:
    device.order(own, stream)
    try:
        yield
    finally:
        device.order(stream, own)  # the framework may change or free the array next
