"""nbkern's own array, for data that stays on the device between calls."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nbkern.plan.layout import Layout
from nbkern.runtime import dlpack
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.devices import place_name
from nbkern.runtime.dtypes import numpy_dtype
from nbkern.runtime.geometry import alignment_of, view_of
from nbkern.runtime.streams import LEGACY_STREAM, stream_handle

_DESCRIBING = (np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj)


def _refuse(array: DeviceArray, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "A DeviceArray is not on the host, and has no comparisons or arithmetic but @; download it with "
        "nbkern.to_host(array), or share it by DLPack, as with cupy.from_dlpack(array)."
    )


class DeviceArray:
    """An array on a GPU or the emulator, made by `nbkern.to_device` or returned by an operation.

    Views share its memory, which is freed when the last of them goes.
    """

    __slots__ = ("__weakref__", "_address", "_allocation", "_layout", "_signature")
    __array_ufunc__ = None  # makes `ndarray @ DeviceArray` come to __rmatmul__

    _allocation: Allocation
    _layout: Layout
    _address: int
    _signature: tuple[Any, ...]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A DeviceArray is made by nbkern.to_device(array).")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._layout)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def T(self) -> DeviceArray:
        return self._view(operator.attrgetter("T"))

    @property
    def mT(self) -> DeviceArray:
        if self.ndim < 2:
            raise ValueError(f"mT swaps the last two axes, and this array has shape {self.shape}.")
        return self._view(operator.methodcaller("swapaxes", -1, -2))

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view with another shape. Raises ValueError where NumPy would have to copy."""
        wanted = shape[0] if len(shape) == 1 else shape
        np.broadcast_to(np.False_, self.shape).reshape(wanted)  # a shape of the wrong size gets NumPy's own error
        try:
            return self._view(operator.methodcaller("reshape", wanted, copy=False))
        except ValueError:
            raise ValueError(
                f"No view of shape {wanted} exists for shape {self.shape} with strides {self.strides}, "
                "and a DeviceArray's reshape never copies."
            ) from None

    def __getitem__(self, index: Any) -> DeviceArray:
        parts = tuple(map(_basic_index, index if isinstance(index, tuple) else (index,)))
        # With an ellipsis, NumPy gives a view even of a single element.
        return self._view(operator.itemgetter(parts if Ellipsis in parts else (*parts, Ellipsis)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length.")
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __matmul__(self, other: Any) -> Any:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _matmul(other, self)

    def __repr__(self) -> str:
        where = place_name(self._allocation.device.ordinal)
        return f"DeviceArray(shape={self.shape}, dtype={self._layout.dtype}, on {where})"

    # Python's defaults would answer some of these by identity, whatever the values.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse
    __hash__ = None  # type: ignore[assignment]
    __array__ = __reduce__ = __bool__ = __int__ = __float__ = __complex__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Some of NumPy's functions, such as `array_equal`, would take the refusal of `__array__` for an answer."""
        if function not in _DESCRIBING:
            _refuse(self)
        return function(*map(_stand_in, args), **{name: _stand_in(value) for name, value in kwargs.items()})

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._allocation.device.ordinal is None:
            raise AttributeError("An array on the emulator has no CUDA Array Interface; use nbkern.to_host(array).")
        if self._layout.dtype.name in dlpack.ONLY_BY_DLPACK:  # an AttributeError, so that a consumer tries another way
            raise AttributeError(
                f"The CUDA Array Interface has no name for {self._layout.dtype}; share the array by DLPack, "
                "as with from_dlpack(array)."
            )
        self._allocation.export(None)
        self._allocation.bring_home()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self._address if self.size else 0, False),
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        if (ordinal := self._allocation.device.ordinal) is None:
            raise BufferError("An array on the emulator cannot be shared by DLPack; use nbkern.to_host(array).")
        return dlpack.CUDA, ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        here = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != here):
            raise BufferError("A DeviceArray is shared in place, never copied; nbkern.to_host(array) downloads it.")
        self._allocation.export(None if stream == dlpack.NO_ORDERING else stream_handle(stream or 0))
        return dlpack.export(self._layout, self._address, here[1], self._allocation, max_version)

    def _view(self, take_view: Callable[[Any], Any]) -> DeviceArray:
        shape, strides, offset = view_of(self._layout, take_view)
        address = self._address + offset
        layout = Layout(shape, strides, self._layout.dtype, alignment_of(address), self._layout.byte_swapped)
        return array_in(self._allocation, layout, address)


def array_in(allocation: Allocation, layout: Layout, address: int) -> DeviceArray:
    """The array whose element (0, ..., 0) is at `address`."""
    array = object.__new__(DeviceArray)
    array._allocation, array._layout, array._address = allocation, layout, address
    # Every call hashes this, and plain values hash several times faster than a Layout.
    ordinal = allocation.device.ordinal
    array._signature = (layout.shape, layout.strides, layout.dtype.name, layout.alignment, layout.byte_swapped, ordinal)
    return array


def _stand_in(value: Any) -> Any:
    """For a DeviceArray, a host array of its shape and dtype."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, DeviceArray) else value


def _basic_index(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, (int, np.integer)) and not isinstance(part, bool):
        return int(part)
    raise TypeError(f"A DeviceArray takes integers, slices, None and ... as indices, not {type(part).__name__}.")


def _matmul(a: Any, b: Any) -> Any:
    import nbkern  # the operations are built on this module, so they cannot be imported with it

    return nbkern.matmul(a, b)
