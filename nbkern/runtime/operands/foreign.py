"""Any other array on a GPU, read in place through DLPack or the CUDA Array Interface. JAX's are such."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbkern.plan.layout import Layout
from nbkern.runtime import dlpack
from nbkern.runtime.device import Device
from nbkern.runtime.devices import require_gpu
from nbkern.runtime.dtypes import element_type
from nbkern.runtime.geometry import alignment_of
from nbkern.runtime.operands.base import DeviceOperand
from nbkern.runtime.streams import DEFAULT_STREAM, LEGACY_STREAM, stream_handle

_UNNAMED = ("V2", "V1", "f1")  # what frameworks put in a typestr for bfloat16 and FP8


class ForeignOperand(DeviceOperand):
    def __init__(self, array: Any, name: str, layout: Layout, address: int, stream: int, owner: object) -> None:
        self.array, self.name, self.layout, self.address = array, name, layout, address
        self.ordinal, self.is_placed = gpu_holding(address, layout, name), bool(layout.size)
        self._stream, self._owner = stream, owner

    def stream_source(self) -> Callable[[], int]:
        stream = self._stream
        return lambda: stream

    @contextlib.contextmanager
    def used_on(self, device: Device, stream: int, writes: bool) -> Iterator[None]:
        try:
            with super().used_on(device, stream, writes):
                yield
        finally:
            device.hold(self._owner, stream)  # its allocator knows nothing of our work, and would reuse the memory


def adopt_foreign(array: Any, name: str) -> ForeignOperand | None:
    """None for an array that is on the host, or has neither protocol."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        with _naming(name):
            kind = int(array.__dlpack_device__()[0])
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            return None
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise ValueError(f"{name} is on a device of DLPack type {kind}; it must be on the CPU or an NVIDIA GPU.")
        return _from_dlpack(array, name)
    interface = getattr(array, "__cuda_array_interface__", None)
    return None if interface is None else _from_interface(array, name, interface)


def gpu_holding(address: int, layout: Layout, name: str) -> int:
    from nbkern.runtime import driver

    require_gpu()
    ordinal = driver.ordinal_at(address) if layout.size else driver.current_ordinal()
    if ordinal is None:
        raise ValueError(f"{name} claims to be on a GPU, but no GPU holds its address, {address:#x}.")
    return ordinal


def _from_dlpack(array: Any, name: str) -> ForeignOperand:
    with _naming(name):
        view, dtype = dlpack.consume(array, LEGACY_STREAM)  # the producer puts that stream behind its work
    strides = view.strides and tuple(stride * dtype.itemsize for stride in view.strides)
    operand = ForeignOperand(
        array, name, _layout(view.shape, strides, dtype, view.ptr, name), view.ptr, DEFAULT_STREAM, view
    )
    # JAX's arrays are immutable, but its capsules do not say so.
    operand.is_read_only = view.readonly or type(array).__module__.startswith("jax")
    return operand


def _from_interface(array: Any, name: str, interface: dict[str, Any]) -> ForeignOperand:
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, and its mask would be ignored; fill it first.")
    if str(interface.get("typestr"))[1:] in _UNNAMED:
        raise TypeError(
            f"{name}'s CUDA Array Interface has typestr {interface['typestr']!r}, which does not say what its elements "
            "are; pass an array that has DLPack, which can name bfloat16 and FP8."
        )
    with _naming(name):
        (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
        address = int(address)  # a NumPy integer could wrap
    layout = _layout(interface["shape"], interface.get("strides"), dtype, address, name)
    operand = ForeignOperand(
        array, name, layout, address, stream_handle(interface.get("stream") or DEFAULT_STREAM), array
    )
    operand.is_read_only = bool(is_read_only)
    return operand


def _layout(shape: Any, strides: Any, dtype: np.dtype[Any], address: int, name: str) -> Layout:
    """Both protocols leave out the strides of a C-contiguous array."""
    contiguous = Layout.contiguous(tuple(map(int, shape)), element_type(dtype, name))
    strides = tuple(map(int, strides)) if strides else contiguous.strides
    return dataclasses.replace(
        contiguous, strides=strides, alignment=alignment_of(address), byte_swapped=not dtype.isnative
    )


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} could not be read in place: {error}") from error
