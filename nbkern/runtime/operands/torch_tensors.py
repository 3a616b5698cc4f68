"""PyTorch tensors, on the host and on GPUs."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nbkern.plan import dtypes
from nbkern.plan.layout import Layout
from nbkern.runtime.device import Device
from nbkern.runtime.dtypes import element_type
from nbkern.runtime.geometry import alignment_of
from nbkern.runtime.operands.base import FORMS, GLANCES, Allocator, DeviceOperand, HostOperand, NewArray
from nbkern.runtime.streams import DEFAULT_STREAM

_is_grad_enabled = torch.is_grad_enabled
_increment_versions = torch._C._increment_version
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# What torch.compile's own code allocates with. It skips the dispatcher, but serves only the current device.
_quick_empty: Callable[..., torch.Tensor] | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_TYPES = {name: getattr(torch, name) for name in dtypes.BY_NAME if hasattr(torch, name)}
_COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})


def adopt_tensor(tensor: torch.Tensor, name: str) -> HostOperand | DeviceOperand:
    if hasattr(tensor, "device_mesh"):
        raise TypeError(f"{name} is a DTensor; use nbkern.torch, or pass this process's shard, {name}.to_local().")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires gradients, which this function does not compute; "
            f"use nbkern.torch, or pass {name}.detach(), or call it under torch.no_grad()."
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"{name} is a {kind} tensor; it must be a dense, strided one.")
    if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        raise ValueError(f"{name} is on PyTorch's {tensor.device} device; it must be on the CPU or an NVIDIA GPU.")
    if tensor.is_conj() or tensor.is_neg():
        resolve = "resolve_conj" if tensor.is_conj() else "resolve_neg"
        raise ValueError(f"{name} is a lazy view whose memory does not hold its values; pass {name}.{resolve}().")
    dtype = element_type(tensor.dtype, name)
    address = _address_of(tensor, name)
    if not tensor.is_cuda:
        return TorchHostOperand(tensor, name)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return TorchOperand(tensor, name, Layout(tuple(tensor.shape), strides, dtype, alignment_of(address)), address)


def _address_of(tensor: torch.Tensor, name: str) -> int:
    address = 0
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with contextlib.suppress(RuntimeError):
            address = tensor.data_ptr()
            _check_storage(tensor, name)
    if tensor.numel() and (not address or tensor._is_zerotensor()):  # whose slices lie a little above null
        raise TypeError(
            f"{name} is a {type(tensor).__name__} with no memory of its own, as under tracing or vmap; "
            "it must be an ordinary tensor."
        )
    return address


def _check_storage(tensor: torch.Tensor, name: str) -> None:
    """A tensor keeps its shape when its storage shrinks, and a view at an offset an address that is not null."""
    size, reach = tensor.untyped_storage().nbytes(), _reach(tensor.shape, tensor.stride())
    if reach and (needed := (tensor.storage_offset() + reach) * tensor.element_size()) > size:
        raise ValueError(
            f"{name} needs {needed:,} bytes of its storage, which has {size:,}: that was freed or shrunk, as FSDP "
            "does between uses. Pass the tensor while its memory is there."
        )


@functools.lru_cache(1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from the first to the last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def _mark_written(array: Any) -> None:
    """Autograd then notices an overwritten saved tensor. An inference tensor has no counter for it to notice by."""
    if array.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            "An output is an inference tensor, which PyTorch lets nothing write outside torch.inference_mode(); "
            "make the call in that mode, or pass a clone."
        )
    _increment_versions((array,))


def _view_of(tensor: torch.Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    """For the length of a call. After `tensor.numpy()`, its storage could never be resized again."""
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"V{dtype.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor.untyped_storage())).view(dtype)


class TorchHostOperand(HostOperand):
    mark_written = staticmethod(_mark_written)

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        super().__init__(tensor, name, _view_of(tensor, element_type(tensor.dtype, name).numpy))

    def lasting_values(self) -> NDArray[Any]:
        plain, dtype = self.array.detach().as_subclass(torch.Tensor), self.layout.dtype
        if dtype.name.startswith(("bfloat", "float8")):  # which PyTorch will not hand to NumPy
            plain = plain.view(getattr(torch, f"int{dtype.bits}"))
        return plain.numpy().view(dtype.numpy)

    @classmethod
    def empty(cls, layout: Layout) -> HostOperand:
        try:
            _, steps, size = NewArray.of(layout)
            return cls(
                _plain_empty(torch.device("cpu"), layout.shape, steps, _TYPES[layout.dtype.name], size), "the result"
            )
        except RuntimeError as error:
            raise MemoryError(f"The host has no room for a result of shape {layout.shape}.") from error

    def as_new_result(self) -> Any:
        return self.array


class TorchOperand(DeviceOperand):
    ordinal: int
    has_allocator = True
    mark_written = staticmethod(_mark_written)

    def __init__(self, tensor: torch.Tensor, name: str, layout: Layout, address: int) -> None:
        self.array, self.name, self.layout, self.address = tensor, name, layout, address
        self.ordinal = tensor.get_device()

    def memory_owner(self) -> object:
        return self.array.untyped_storage()  # the tensor may be given another

    def stream_source(self) -> Callable[[], int]:
        # The public way builds a Stream object, which takes longer than a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
        return functools.partial(raw, self.ordinal)

    def allocator(self, device: Device, stream: int) -> Allocator:
        return functools.partial(_allocate, self.ordinal)

    @staticmethod
    def scratch(device: Device, size: int, stream: int) -> AbstractContextManager[int]:
        return _Scratch(device.ordinal, size)

    def allocating_on(self, stream: int) -> AbstractContextManager[Any]:
        if stream == self.stream_source()():
            return contextlib.nullcontext()
        if stream == DEFAULT_STREAM:  # ExternalStream(0) would be a new stream
            return torch.cuda.stream(torch.cuda.default_stream(self.ordinal))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, device=self.ordinal))


class _Scratch:
    """A class, since a generator's context would cost more than the allocation."""

    __slots__ = ("_tensor",)

    def __init__(self, ordinal: Any, size: int) -> None:
        self._tensor = _empty(ordinal, (size,), (1,), torch.uint8, size)

    def __enter__(self) -> int:
        return self._tensor.data_ptr()

    def __exit__(self, *_: object) -> None:
        del self._tensor


def _allocate(ordinal: int, new: NewArray) -> tuple[Any, int]:
    layout, steps, size = new
    tensor = _empty(ordinal, layout.shape, steps, _TYPES[layout.dtype.name], size)
    return tensor, tensor.data_ptr()


def _empty(ordinal: int, shape: tuple[int, ...], steps: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
    try:
        if size and _quick_empty and _current_device() == ordinal:
            return _quick_empty(shape, steps, dtype)
        return _plain_empty(torch.device("cuda", ordinal), shape, steps, dtype, size)
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


def _plain_empty(
    device: torch.device, shape: tuple[int, ...], steps: tuple[int, ...], dtype: torch.dtype, size: int
) -> torch.Tensor:
    """One with no elements gets PyTorch's own strides."""
    if size:
        return torch.empty_strided(shape, steps, dtype=dtype, device=device)
    return torch.empty(size=shape, dtype=dtype, device=device)


def _glance(tensor: torch.Tensor) -> tuple[Hashable, int]:
    address, shape, strides, dtype = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    room = tensor.untyped_storage().nbytes()
    if offset := tensor.storage_offset():  # the slices of a tensor share a signature, as long as they fit
        size = dtype.itemsize
        room = -1 if (offset + _reach(shape, strides)) * size <= room and address != offset * size else -2
    return (
        shape,
        strides,
        dtype,
        room,
        tensor.device,
        address & 15 if address else None,
        tensor.requires_grad and _is_grad_enabled(),
        dtype in _COMPLEX and tensor.is_conj(),
        tensor.is_neg(),
    ), address


def _form(signature: tuple[Any, ...]) -> tuple[Hashable, Sequence[int]]:
    shape, strides, dtype, room, *others = signature
    size, reach, sizes = dtype.itemsize, 1, [*shape]
    for axis, stride in enumerate(strides):  # one loop, since this is a good part of a new shape's time
        reach += (shape[axis] - 1) * stride
        sizes.append(stride * size)
    if (reach * size > room != -1 or others[1] is None) and 0 not in shape:
        raise LookupError("the tensor's storage has shrunk, or its address is null")
    return (len(shape), dtype, *others), sizes


GLANCES[torch.Tensor] = GLANCES[torch.nn.Parameter] = _glance
FORMS[torch.Tensor] = FORMS[torch.nn.Parameter] = _form
