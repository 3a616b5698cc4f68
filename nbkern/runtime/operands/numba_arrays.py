"""Numba's device arrays. Each carries its own stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

from nbkern.runtime import driver
from nbkern.runtime.device import Device
from nbkern.runtime.operands.base import Allocator, DeviceOperand, NewArray, strided_layout
from nbkern.runtime.operands.foreign import gpu_holding
from nbkern.runtime.streams import stream_handle


class NumbaOperand(DeviceOperand):
    """Scratch comes from our own pool: Numba's allocator frees only by waiting for the whole GPU."""

    has_allocator = True

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name
        self.address = _address_of(array)
        self.layout = strided_layout(array, name, self.address)
        self.ordinal, self.is_placed = gpu_holding(self.address, self.layout, name), bool(self.layout.size)

    def stream_source(self) -> Callable[[], int]:
        handle = stream_handle(self.array.stream)
        return lambda: handle

    def allocator(self, device: Device, stream: int) -> Allocator:
        bound = self.array.stream if stream == self.stream_source()() else cuda.external_stream(stream)

        def allocate(new: NewArray) -> tuple[Any, int]:
            layout = new.layout
            try:
                with driver.outside_capture():
                    array = cuda.device_array(
                        layout.shape, layout.dtype.numpy, layout.strides if new.size else None, stream=bound
                    )
            except CudaAPIError as error:
                if error.code != driver.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                    raise
                raise MemoryError(f"{device} has no room for a result of shape {layout.shape}.") from None
            return array, _address_of(array)

        return allocate


def _address_of(array: Any) -> int:
    return int(array.device_ctypes_pointer.value or 0)
