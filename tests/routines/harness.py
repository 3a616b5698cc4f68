"""Kernels that call routines directly, and launches that are repeated on the emulator to compare their bits."""

from dataclasses import dataclass

import numpy as np
from support import direct
from support.arrays import Guarded, place_of
from support.kernels import spec_of

import nbkern
from nbkern.compiler import Kernel, Parameter, bind
from nbkern.plan.block import BlockPlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import uint8, uint32
from nbkern.plan.image import TENSOR_MAP
from nbkern.plan.tiles import Tile

MAP = Parameter(TENSOR_MAP)
memory, thread = bind("memory"), bind("thread")


@dataclass(frozen=True)
class Out:
    """An array that starts as poison."""

    shape: tuple
    dtype: object


@dataclass(frozen=True)
class Mapped:
    """A tensor map over an input or an `Out`, or over its first `columns`."""

    array: object
    box: tuple
    swizzle: int = 0
    columns: int | None = None
    walk: object = None


def kernel_of(function, *parameters, warps=1, kilobytes=0, **plan):
    """A kernel whose whole body is one compile-time function."""

    def routines(arguments):
        call(arguments)

    def call(arguments):
        function(*arguments)

    scratch = (ScratchPlan("shared", Tile(8, 128, uint8), kilobytes),) if kilobytes else ()
    return Kernel(routines, BlockPlan((RolePlan("worker", warps),), (), scratch, **plan), {"arguments": parameters})


def runs(device, kernel, *arguments, blocks=1, same_bits=True):
    """Yields the outputs of the device. After a GPU's, it yields the emulator's and compares the two."""
    first = _run(device, kernel, arguments, blocks)
    yield first
    if device == "gpu":
        with nbkern.options(device="emulator"):
            second = _run("emulator", kernel, arguments, blocks)
        yield second
        for place, pair in enumerate(zip(first, second, strict=True) if same_bits else ()):
            bits = [output.view(f"u{output.itemsize}") for output in pair]
            np.testing.assert_array_equal(*bits, f"output {place} of the GPU (actual) and the emulator (desired)")


def _run(device, kernel, arguments, blocks):
    given, outputs = {}, []
    for place, argument in enumerate(arguments):
        plain = argument.array if isinstance(argument, Mapped) else argument
        guarded = Guarded(plain.shape, plain.dtype) if isinstance(plain, Out) else Guarded.holding(plain)
        outputs += [guarded] * isinstance(plain, Out)
        assert place_of(guarded.array) == device
        if isinstance(argument, Mapped):
            part = guarded.array[..., : argument.columns]
            given[str(place)] = direct.TensorMapOf(part, argument.box, argument.swizzle, argument.walk)
        else:
            given[str(place)] = {"pointer": guarded.array}
    direct.launch(spec_of(kernel), blocks, arguments=given)
    return [output.read() for output in outputs]


def thread_index():
    return thread.special(register="tid.x")


def put_all(out, values):
    """As this thread's row of the output."""
    for place, value in enumerate(values):
        out.put(thread_index() * len(values) + place, value)


def copy_to_shared(address, source, count, threads=32):
    for first in range(0, count, 16 * threads):
        at = first + 16 * thread_index()
        memory.store_shared_vector(address + at, memory.load_global_4(source.pointer + at, True), type=uint32, count=4)


def copy_from_shared(pointer, address, count):
    for first in range(0, count, 4 * 32):
        at = first + 4 * thread_index()
        memory.store_global(pointer + at, memory.load_shared(address + at, type=uint32), True, type=uint32)


def random_words(seed, *shape):
    return np.random.default_rng(seed).integers(0, 2**32, shape, np.uint32)


def swizzled(plain, swizzle):
    """The bytes as they lie in shared memory: bits 4 and up of an offset are flipped by bits 7 and up."""
    data = np.ascontiguousarray(plain).view(np.uint8).reshape(-1)
    offsets = np.arange(data.size)
    return data[offsets ^ (offsets // 128 % max(swizzle // 16, 1) * 16)]
