"""CuPy arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import cupy

from nbkern.runtime.device import Device
from nbkern.runtime.gpu_graph import StreamCapture
from nbkern.runtime.operands.base import FORMS, GLANCES, Allocator, DeviceOperand, NewArray, plain_form, strided_layout
from nbkern.runtime.streams import DEFAULT_STREAM, LEGACY_STREAM


class CupyOperand(DeviceOperand):
    """CuPy allocates on the GPU whose context is current, and its OutOfMemoryError is a MemoryError."""

    ordinal: int
    has_allocator = True

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name
        self.address, self.ordinal = array.data.ptr, array.data.device_id
        self.layout = strided_layout(array, name, self.address)

    def stream_source(self) -> Callable[[], int]:
        current, ordinal = cupy.cuda.get_current_stream, self.ordinal

        def handle() -> int:
            pointer: int = current(ordinal).ptr
            return DEFAULT_STREAM if pointer == LEGACY_STREAM else pointer

        return handle

    def allocator(self, device: Device, stream: int) -> Allocator:
        return _allocate

    @staticmethod
    @contextlib.contextmanager
    def scratch(device: Device, size: int, stream: int) -> Iterator[int]:
        if device.is_capturing(stream):  # CuPy's pool would lend the memory out again while the graph still uses it
            with device.scratch(size, stream) as address:
                yield address
        else:
            memory = cupy.cuda.alloc(size)
            yield memory.ptr

    def allocating_on(self, stream: int) -> AbstractContextManager[Any]:
        chosen: AbstractContextManager[Any]
        if stream == self.stream_source()():
            chosen = contextlib.nullcontext()
        elif stream == DEFAULT_STREAM:
            chosen = cupy.cuda.Stream.null
        elif hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream
            chosen = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        else:
            chosen = cupy.cuda.ExternalStream(stream, self.ordinal)
        return chosen


@contextlib.contextmanager
def refusing_kernels() -> Iterator[None]:
    """CuPy has no hook for its operations, so they go to a stream that is captured, and are counted afterwards."""
    with cupy.cuda.Stream(non_blocking=True) as stream, StreamCapture(stream.ptr) as captured:
        yield
    if captured.count_nodes():
        raise ValueError(
            "The captured function runs CuPy's own operations, which no replay would repeat; "
            "use nbkern's in their place, or capture the step with CuPy's Stream.begin_capture."
        )


def _allocate(new: NewArray) -> tuple[Any, int]:
    shape, dtype = new.layout.shape, new.layout.dtype
    array = (_empty_fp8 if dtype.is_fp8 else cupy.ndarray)(shape, dtype.numpy)
    if array.strides != new.layout.strides and new.size:
        array = cupy.ndarray(shape, dtype.numpy, array.data, new.layout.strides)
    return array, array.data.ptr


def _empty_fp8(shape: tuple[int, ...], dtype: Any) -> Any:
    """CuPy creates no FP8 arrays, but most releases can view bytes as one."""
    raw = cupy.ndarray(shape, cupy.uint8)
    try:
        return raw.view(dtype)
    except (TypeError, ValueError):
        raise TypeError(
            f"CuPy {cupy.__version__} cannot hold a result of dtype {dtype}; "
            "pass nbkern.to_device(array) in place of each CuPy array, to get a DeviceArray."
        ) from None


def _glance(array: Any) -> tuple[Hashable, int]:
    memory = array.data
    address = memory.ptr
    return (array.shape, array.strides, array.dtype, memory.device_id, address & 15), address


GLANCES[cupy.ndarray], FORMS[cupy.ndarray] = _glance, plain_form
